"""Each feature through each interface, on a small and a large input, beside its peer or its limit."""

import compileall
import json
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np

import ggsteer
import ggsteer_convert
from common import SMALL, in_turns, print_row
from ggsteer.contrast.examples import Examples
from ggsteer.core.prefix_tree import PrefixTree
from ggsteer.interpret.unembedding import Unembedding
from ggsteer.training.material import material
from ggsteer.training.text_checks import words
from server import post, running, write_vector

BARE = (
    "import sys, llama_cpp\nllm = llama_cpp.Llama(sys.argv[1], n_ctx=4096, flash_attn=True, verbose=False, "
    "n_threads={0}, n_threads_batch={0})\nllm.create_chat_completion([dict(role='user', content='Hi')], max_tokens=1)"
)
WORDS = sorted(set(words(str(material()["questions"]))))


def python(*arguments: object) -> object:
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True, input=b"")


def compare(title: str, actions: dict[str, object], rounds: int) -> None:
    """The first is the peer or the limit."""
    times = in_turns(actions, rounds)
    (name, first), *rest = times.items()
    ratios = (f"{each} {np.median(values / first):.2f}×" for each, values in rest)
    print_row(title, f"{name} {np.median(first):.3f} s", *ratios)


def starting(model: ggsteer.Model, vector: Path) -> None:
    for package in (ggsteer, ggsteer_convert):  # as pip does on installing
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    light = {command: python("-m", "ggsteer", *command.split()) for command in ("--help", "list")}
    compare(
        "start",
        {"importing numpy": python("-c", "import numpy"), **light, "info": python("-m", "ggsteer", "info", vector)},
        9,
    )
    ours = python("-m", "ggsteer", "run", "-m", model.weights.path, "-p", "Hi", "-n", 1, "--steer", vector)
    compare(
        "first token",
        {"llama-cpp-python": python("-c", BARE.format(model.backend.threads), model.weights.path), "run": ours},
        9 if model.weights.parameters < 1e9 else 5,
    )


def context(model: ggsteer.Model, vector: Path, probe: ggsteer.Probe, port: int, length: int) -> None:
    random, steer = np.random.default_rng(length), ggsteer.Vector.load(vector)
    llm = llama_cpp.Llama(
        str(model.weights.path), n_ctx=4096, n_threads_batch=model.backend.threads, flash_attn=True, verbose=False
    )

    def text() -> str:
        """New each time, so that no cache holds it."""
        return model.tokenizer.decode(model.tokenizer.encode(" ".join(random.choice(WORDS, length)))[:length])

    run = ["-m", "ggsteer", "run", "-m", model.weights.path, "--raw", "-n", 1, "--steer", vector]
    unembedding = Unembedding.of(model)
    actions = {
        "llama_cpp.Llama": lambda: llm.create_completion(text(), max_tokens=1),
        "complete": lambda: model.complete(text(), steer, max_tokens=1),
        "server": lambda: json.loads(post(port, {"prompt": text(), "steer": "v", "max_tokens": 1})[1])["usage"],
        "run, with its start": lambda: python(*run, "-p", text())(),
        "scan": lambda: ggsteer.scan(model, probe, text()),
        "lens, last 8": lambda: ggsteer.look(model, text(), last=8, unembedding=unembedding),
    }
    compare(f"{length} tokens", actions, 1 if length > 200 else 5)


def training(model: ggsteer.Model, folder: Path, count: int) -> None:
    stems = [" ".join(each) for each in np.random.default_rng(0).choice(WORDS, (count, 2))]
    pairs = Examples(*([f"I am {mood}. {stem}" for stem in stems] for mood in ("glad", "sad")))
    (data := folder / "pairs.json").write_text(json.dumps(list(zip(pairs.positive, pairs.negative, strict=True))))
    distinct = PrefixTree(model.tokenizer.encode_many(pairs.both)).size
    llm = llama_cpp.Llama(
        str(model.weights.path), n_ctx=512, n_threads_batch=model.backend.threads, flash_attn=True, verbose=False
    )
    command = ["train", "-m", model.weights.path, "--data", data, "--raw", "--no-calibrate", "-o", folder / "out.gguf"]
    actions = {
        f"reading its {distinct:,} distinct tokens": lambda: [
            (llm.reset(), llm.eval(range(min(512, left)))) for left in range(distinct, 0, -512)
        ],
        "train": partial(ggsteer.train, model, pairs, raw=True, calibrate=False),
        "command": python("-m", "ggsteer", *command),
    }
    compare(f"{count:,} pairs", actions, 1 if count > 100 else 5)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--pairs", type=int, default=10_000, help="in the large data set")
    parser.add_argument("--tokens", type=int, default=4000, help="in the long context")
    arguments = parser.parse_args()
    model = ggsteer.load(arguments.model)
    probe = ggsteer.train_probe(model, [[f"Yes, {n}.", f"No, {n}."] for n in range(20)], role="raw").at(
        model.info.blocks - 1
    )
    with tempfile.TemporaryDirectory() as folder:
        vector = write_vector(model, Path(folder, "v.gguf"))
        starting(model, vector)
        serve = [sys.executable, "-m", "ggsteer", "serve", "-m", model.weights.path, "--vector", vector]
        with running(*serve) as (port, _):
            for length in (20, arguments.tokens):
                context(model, vector, probe, port, length)
        for count in (10, arguments.pairs):
            training(model, Path(folder), count)


if __name__ == "__main__":
    main()
