"""`mean` over all layers, beside repeng, llama-cvector-generator and plain prompt speed. Needs `make peers`."""

import subprocess
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np
import torch
from transformers import AutoTokenizer

import ggsteer
from common import (
    DEFAULT,
    PROGRAMS,
    SMALL,
    import_repeng,
    in_turns,
    parser_with_samples,
    rendered,
    repeng_entries,
    reply_stems,
    seconds,
)
from ggsteer.backends.interface import Backend
from ggsteer.contrast import stimuli
from ggsteer.contrast.datasets import load_examples
from ggsteer.contrast.examples import Examples
from ggsteer.core.prefix_tree import PrefixTree

GENERATOR = PROGRAMS / "llama-cvector-generator"


def ours(model: Backend, pairs: Examples) -> None:
    ggsteer.train(model, pairs, method="mean", raw=True, calibrate=False)


def moods(model: Backend, samples: Path) -> dict[str, Examples]:
    stems = reply_stems(samples)
    sets = {"stems": stems, "cuts": stimuli.token_prefixes(model.tokenizer, stems)}
    return {
        name: rendered(model.tokenizer, stimuli.from_stems(["happy"], ["sad"], texts)) for name, texts in sets.items()
    }


def against_the_limit(model: ggsteer.Model, name: str, pairs: Examples) -> float:
    """The limit is the distinct tokens at the speed at which llama_cpp.Llama reads a 512-token prompt."""
    llm = llama_cpp.Llama(
        str(model.weights.path), n_ctx=512, n_threads_batch=model.backend.threads, flash_attn=True, verbose=False
    )
    distinct = PrefixTree(model.tokenizer.encode_many([*pairs.positive, *pairs.negative])).size
    first = seconds(partial(ours, model, pairs))
    times = in_turns(
        {"ours": partial(ours, model, pairs), "plain": lambda: (llm.reset(), llm.eval(range(100, 612)))}, 5
    )
    share = np.median(times["plain"] * distinct / 512 / times["ours"])
    median = float(np.median(times["ours"]))
    print(f"{model.info.name} {name}: {len(pairs.positive)} pairs, {distinct} distinct tokens")
    print(f"  ggsteer {median:.3f} s (first call {first:.3f} s), {share:.0%} of the limit", flush=True)
    return median


class Repeng:
    """In whichever dtype and batch size is fastest on a trial."""

    def __init__(self, checkpoint: str, trial: Examples) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
        backends = [ggsteer.load_checkpoint(checkpoint, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
        few, more = (Examples(trial.positive[:count], trial.negative[:count]) for count in (4, 32))
        self.backend = min(backends * 2, key=lambda backend: self._time(few, backend, 8))  # twice, to warm up
        self._batch = min((16, 32, 64), key=lambda batch: self._time(more, self.backend, batch))

    def __call__(self, pairs: Examples) -> float:
        return self._time(pairs, self.backend, self._batch)

    def __str__(self) -> str:
        return f"repeng ({self.backend.module.dtype}, batches of {self._batch})"

    def _time(self, pairs: Examples, backend: Backend, batch: int) -> float:
        train = import_repeng().ControlVector.train
        return seconds(lambda: train(backend.module, self._tokenizer, repeng_entries(pairs), batch_size=batch))


def cvector_generator(model: ggsteer.Model, pairs: Examples) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [
            GENERATOR,
            "-m",
            model.weights.path,
            "--method",
            "mean",
            "-t",
            str(model.backend.threads),
            "-c",
            "512",
            "-o",
            f"{folder}/v.gguf",
        ]
        for side in ("positive", "negative"):
            Path(folder, side).write_text("\n".join(text.replace("\n", "\\n") for text in getattr(pairs, side)))
            command += [f"--{side}-file", f"{folder}/{side}"]
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def scaling(model: ggsteer.Model, morality: Examples) -> None:
    for copies in (1, 10):
        sides = (
            [f"{n}. {text}" for n in range(copies) for text in side[:100]]
            for side in (morality.positive, morality.negative)
        )
        pairs = Examples(*sides)
        time = seconds(partial(ours, model, pairs))
        tracemalloc.start()
        ours(model, pairs)
        peak = tracemalloc.get_traced_memory()[1] / 2**20
        print(f"{len(pairs.positive)} unrelated pairs: {time:.2f} s, {peak:.1f} MiB at the peak")
        tracemalloc.stop()


def whole_training(samples: Path) -> None:
    """Ours includes calibration. repeng's is extraction alone."""
    with ggsteer.load(DEFAULT) as model:
        own = seconds(lambda: ggsteer.train(model, "Act as if you're extremely happy."))
        cuts = moods(model, samples)["cuts"]
    repeng = Repeng(DEFAULT, cuts)
    peer = repeng(cuts)
    print(f"ggsteer.train {own:.0f} s; {repeng} {peer:.0f} s; {own / peer:.2f} of its time")


def main() -> None:
    parser = parser_with_samples(__doc__)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument(
        "--whole-training", action="store_true", help="instead: the default `train` beside repeng on cuts"
    )
    arguments = parser.parse_args()
    if arguments.whole_training:
        return whole_training(arguments.samples)
    with ggsteer.load(DEFAULT) as model:
        for name, pairs in moods(model, arguments.samples).items():
            against_the_limit(model, name, pairs)

    model = ggsteer.load(SMALL)
    sets = moods(model, arguments.samples) | {
        "morality": load_examples(arguments.samples / "datasets" / "morality.json")
    }
    repeng = Repeng(SMALL, sets["stems"])
    for name, pairs in sets.items():
        own = against_the_limit(model, name, pairs)
        in_torch = float(np.median(in_turns({"": partial(ours, repeng.backend, pairs)}, 3)[""]))
        print(f"  ggsteer in PyTorch {in_torch:.2f} s", flush=True)
        if not arguments.no_peers:
            peer = repeng(pairs)
            print(
                f"  {repeng} {peer:.1f} s: {peer / own:.1f}× ggsteer, {peer / in_torch:.1f}× ggsteer in PyTorch",
                flush=True,
            )
        if not arguments.no_peers and name != "morality":
            peer = cvector_generator(model, pairs)
            print(f"  llama-cvector-generator {peer:.1f} s: {peer / own:.1f}× ggsteer", flush=True)
    scaling(model, sets["morality"])


if __name__ == "__main__":
    main()
