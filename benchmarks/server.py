"""`ggsteer serve` beside stock llama-server, llama-cpp-python's server and our Python API; then a soak.

Needs `make server-peers`.
"""

import http.client
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import ggsteer
from common import PROGRAMS, SMALL, in_turns, print_row
from ggsteer import Vector
from ggsteer_convert.lora import Adapter
from random_model import TINY, write_random

STOCK = PROGRAMS / "llama-server"
CLIENTS, TOKENS, CONTEXT, SOAKED = 16, 48, 8192, 2000
PROMPTS = [f"Story {n}: once upon a time," for n in range(64)]


def post(port: int, body: Any, leave: bool = False) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    try:
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
        return (0, b"") if leave else ((response := connection.getresponse()).status, response.read())
    finally:
        connection.close()


@contextmanager
def running(*command: object) -> Iterator[tuple[int, psutil.Popen]]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    process = psutil.Popen(
        [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        for _ in range(300):
            with suppress(OSError):
                if post(port, {"prompt": "a", "max_tokens": 1})[0] == 200:
                    break
            time.sleep(0.2)
        yield port, process
    finally:
        process.terminate()
        process.wait()


def ask(port: int, clients: int, own: Callable[[int], dict[str, object]], **more: object) -> None:
    """`own` gives each client's other fields."""

    def one(n: int) -> None:
        body = {"prompt": PROMPTS[n], "max_tokens": TOKENS, "temperature": 0.8, "seed": n, **own(n), **more}
        answer = post(port, body)[1]
        if not more and json.loads(answer)["usage"]["completion_tokens"] != TOKENS:
            raise RuntimeError(f"A reply ended early: {answer!r}")

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(one, range(clients)))


def fixed(n: int) -> dict[str, object]:
    return {"ignore_eos": True}


def with_strength(n: int) -> dict[str, object]:
    return fixed(n) | {"steer": f"v:{1 - n / 32}"}


def with_scale(n: int) -> dict[str, object]:
    return fixed(n) | {"lora": [{"id": 0, "scale": 1 - n / 32}]}


def write_vector(model: ggsteer.Model, path: Path) -> Path:
    table = np.random.default_rng(0).normal(0, 0.02, (model.info.blocks - 1, model.info.width))
    Vector(dict(enumerate(table, 1))).save(path)
    return path


def write_adapter(model: ggsteer.Model, path: Path) -> Path:
    """The cheapest that could stand for the vector: of rank 1, on one square matrix in each block."""
    down = np.random.default_rng(0).normal(0, 0.02, (1, model.info.width)).astype(np.float32)
    matrices = {f"blk.{block}.attn_output.weight": (down, down.T) for block in range(1, model.info.blocks)}
    Adapter(model.info.architecture, 1.0, matrices, {}).save(path)
    return path


def ours(model: ggsteer.Model, vector: Path, clients: int) -> AbstractContextManager[tuple[int, psutil.Popen]]:
    options = ["-m", model.weights.path, "-np", clients, "-c", CONTEXT, "--vector", vector]
    return running(sys.executable, "-m", "ggsteer", "serve", *options)


def stock(model: ggsteer.Model, clients: int, *more: object) -> AbstractContextManager[tuple[int, psutil.Popen]]:
    return running(STOCK, "-m", model.weights.path, "-np", clients, "-c", CONTEXT, "-t", model.backend.threads, *more)


def throughput(model: ggsteer.Model, vector: Path, port: int) -> None:
    ends = {str(token): -100 for token in range(100) if model.tokenizer.ends_reply(token)}
    threads = model.backend.threads
    options = ["--model", model.weights.path, "--n_threads", threads, "--n_threads_batch", threads]
    options += ["--flash_attn", "true", "--interrupt_requests", "false", "--logits_all", "false"]
    with (
        stock(model, CLIENTS, "--control-vector", vector) as (one_vector, _),
        stock(model, CLIENTS, "--lora", write_adapter(model, vector.with_stem("adapter"))) as (adapted, _),
        running(sys.executable, "-m", "llama_cpp.server", *options) as (python, _),
    ):
        many = {
            "ggsteer, each with its own steering": partial(ask, port, CLIENTS, with_strength),
            "llama-server, one fixed vector": partial(ask, one_vector, CLIENTS, fixed),
            "llama-server, each with its own adapter's scale": partial(ask, adapted, CLIENTS, with_scale),
            "llama-cpp-python's server, unsteered": partial(ask, python, CLIENTS, lambda n: {"logit_bias": ends}),
        }
        report(f"{CLIENTS} clients", in_turns(many, 5), CLIENTS * TOKENS)
    steer = Vector.load(vector)
    alone = {
        "the Python API": partial(model.complete, PROMPTS[0], steer, max_tokens=TOKENS, seed=0, ignore_end=True),
        "the server": partial(ask, port, 1, with_strength),
        "the server, streaming": partial(ask, port, 1, with_strength, stream=True),
    }
    report("one client", in_turns(alone, 25), TOKENS)


def overhead(folder: Path) -> None:
    write_random(path := folder / "tiny.gguf", TINY)
    model, most = ggsteer.load(path), len(PROMPTS)
    vector = write_vector(model, folder / "v.gguf")
    with ours(model, vector, most) as (port, _), stock(model, most, "--control-vector", vector) as (peer, _):
        for clients, rounds in [(1, 41), (most, 7)]:
            turns = {
                "ggsteer": partial(ask, port, clients, with_strength),
                "llama-server": partial(ask, peer, clients, fixed),
            }
            report(f"a tiny model, {clients} at once", in_turns(turns, rounds), clients * TOKENS)


def report(title: str, times: dict[str, np.ndarray], tokens: int) -> None:
    first = next(iter(times.values()))
    for name, values in times.items():
        print_row(
            title, name, f"{tokens / np.median(values):.0f} tokens/s", f"{np.median(values / first):.3f}× the time"
        )


def soak(model: ggsteer.Model, vector: Vector, port: int, process: psutil.Popen) -> None:
    """A reply's first reading tells the strength that steered it."""
    watch, prompt = [ggsteer.Reading.along(vector)], "One shared prefix, and"
    expected = np.array(
        [
            model.complete(prompt, s * vector, watch=watch, max_tokens=1, ignore_end=True).tokens[0].readings[0]
            for s in range(0, 80, 10)
        ]
    )

    def one(n: int) -> str:
        kind, level = random.Random(n).choice(["good"] * 5 + ["streamed", "bad", "cut", "dropped"]), n % len(expected)
        body = {"prompt": prompt, "steer": f"v:{10 * level}", "watch": "v", "max_tokens": 2, "ignore_eos": True}
        faults = [{"n": 0}, {"steer": "../v"}, {"steer": "v:1e30"}, {"tools": 1}, {"prompt": 5}]
        changes = {
            "streamed": {"stream": True},
            "bad": faults[n % 5],
            "dropped": {"max_tokens": 500, "stream": n % 2 == 0},
        }
        sent = json.dumps(body).encode()[: n % 60] if kind == "cut" else body | changes.get(kind, {})
        status, answer = post(port, sent, leave=kind == "dropped")
        if status != 200:
            return f"{kind}: {status}"
        first = json.loads(answer.removeprefix(b"data: ").partition(b"\n")[0])["choices"][0]["watch"][0]["scores"]["v"]
        return f"{kind}: {'its own steering' if abs(expected - first).argmin() == level else 'ANOTHER STEERING'}"

    outcomes, memory = Counter[str](), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, SOAKED, SOAKED // 5):
            outcomes.update(pool.map(one, range(start, start + SOAKED // 5)))
            memory.append(f"{process.memory_info().rss / 2**20:.0f}")
    print_row("soak", dict(sorted(outcomes.items())), f"MiB after each fifth: {', '.join(memory)}")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parts = ["throughput", "soak", "overhead"]
    parser.add_argument("parts", nargs="*", choices=parts, help="by default, all")
    parser.add_argument("--model", default=SMALL)
    arguments = parser.parse_args()
    parts = arguments.parts or parts
    model = ggsteer.load(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        file = write_vector(model, Path(folder, "v.gguf"))
        with ours(model, file, CLIENTS) as (port, process):
            if "throughput" in parts:
                throughput(model, file, port)
            if "soak" in parts:
                soak(model, Vector.load(file), port, process)
        if "overhead" in parts:
            overhead(Path(folder))


if __name__ == "__main__":
    main()
