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
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import ggsteer
from common import PROGRAMS, SMALL, in_turns, print_row
from ggsteer import Vector

STOCK = PROGRAMS / "llama-server"
CLIENTS, TOKENS, SOAKED = 16, 48, 2000
PROMPTS = [f"Story {n}: once upon a time," for n in range(CLIENTS)]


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


def ask(port: int, ends: dict[str, int], clients: int, steered: bool = False, **more: object) -> None:
    def one(n: int) -> None:
        steer = {"steer": f"v:{1 - n / 8}"} if steered else {}
        body = {"prompt": PROMPTS[n], "max_tokens": TOKENS, "temperature": 0.8, "seed": n, **steer, **more}
        answer = post(port, body | ({"ignore_eos": True} if steered else {"logit_bias": ends}))[1]
        if not more and json.loads(answer)["usage"]["completion_tokens"] != TOKENS:
            raise RuntimeError(f"A reply ended early: {answer!r}")

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(one, range(clients)))


def throughput(model: ggsteer.Model, vector: Path, ours: int) -> None:
    ends = {str(token): -100 for token in range(100) if model.tokenizer.ends_reply(token)}
    path, threads = model.weights.path, model.backend.threads
    with ExitStack() as stack:
        stock, _ = stack.enter_context(
            running(STOCK, "-m", path, "-np", CLIENTS, "-c", 8192, "-t", threads, "--control-vector", vector)
        )
        options = ["--model", path, "--n_threads", threads, "--n_threads_batch", threads, "--flash_attn", "true"]
        python, _ = stack.enter_context(
            running(
                sys.executable,
                "-m",
                "llama_cpp.server",
                *options,
                "--interrupt_requests",
                "false",
                "--logits_all",
                "false",
            )
        )
        many = {
            "ggsteer, each with its own steering": partial(ask, ours, ends, CLIENTS, True),
            "llama-server, one fixed vector": partial(ask, stock, ends, CLIENTS),
            "llama-cpp-python's server, unsteered": partial(ask, python, ends, CLIENTS),
        }
        report(f"{CLIENTS} clients", in_turns(many, 5), CLIENTS * TOKENS)
    steer = Vector.load(vector)
    alone = {
        "the Python API": partial(model.complete, PROMPTS[0], steer, max_tokens=TOKENS, seed=0, ignore_end=True),
        "the server": partial(ask, ours, ends, 1, True),
        "the server, streaming": partial(ask, ours, ends, 1, True, stream=True),
    }
    report("one client", in_turns(alone, 25), TOKENS)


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
    model = ggsteer.load(SMALL)
    vector = Vector(dict(enumerate(np.random.default_rng(0).normal(0, 0.02, (29, model.info.width)), 1)))
    with tempfile.TemporaryDirectory() as folder:
        vector.save(file := Path(folder, "v.gguf"))
        with running(sys.executable, "-m", "ggsteer", "serve", "-hf", SMALL, "--vector", file) as (port, process):
            throughput(model, file, port)
            soak(model, vector, port, process)


if __name__ == "__main__":
    main()
