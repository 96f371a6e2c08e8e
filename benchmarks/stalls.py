"""How long a client waits for its first token while `ggsteer serve` works on someone's heavy request."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from typing import Any

import numpy as np

from common import SMALL, print_row, seconds
from server import post, running

_TREE = {"type": "array", "items": {"$ref": "#"}}
_WORDS = np.random.default_rng(0).choice(["the", "cat", "sat", "down", "by", "a", "red", "door"], (3, 7000))


def _text(number: int, tokens: int) -> str:
    return " ".join(_WORDS[number, :tokens])


def _under(schema: Any) -> dict[str, Any]:
    answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"prompt": "Answer in JSON:", "max_tokens": 200, "seed": 0, "response_format": answer}


_CONTRAST = {"prompt": "Hello", "max_tokens": 1, "steer": {"positive": _text(1, 3000), "negative": _text(2, 3000)}}
_ENUM = {"type": "array", "minItems": 20, "items": {"enum": list(map(str, range(1024)))}}
HEAVY = {  # each with the seconds between the other client's requests
    "a prompt of 7,000 tokens": ({"prompt": _text(0, 7000), "max_tokens": 1}, 0.25),
    "the same, with a request each 15 s": ({"prompt": _text(1, 7000), "max_tokens": 1}, 15),
    "two contrast texts of 3,000": (_CONTRAST, 0.25),
    "a recursive anyOf": (_under({"anyOf": [_TREE, {**_TREE, "minItems": 1}, {**_TREE, "maxItems": 9}]}), 0.25),
    "an enum at the limit": (_under(_ENUM), 0.25),
}


def main() -> None:
    numbers = count()
    with running(sys.executable, "-m", "ggsteer", "serve", "-hf", SMALL) as (port, _), ThreadPoolExecutor(1) as pool:

        def first_token() -> float:
            return seconds(lambda: post(port, {"prompt": f"Story {next(numbers)}: once upon a time,", "max_tokens": 1}))

        print_row("beside", "its status", "its time", "median wait", "longest wait")
        print_row("nothing", "", "", f"{np.median([first_token() for _ in range(9)]):.2f} s", "")
        for name, (body, pause) in HEAVY.items():
            start, heavy, waits = time.perf_counter(), pool.submit(post, port, body), []
            while not (waits and heavy.done()):
                wait([heavy], pause)
                waits.append(first_token())
            times = (f"{each:.2f} s" for each in (time.perf_counter() - start, np.median(waits), max(waits)))
            print_row(name, heavy.result()[0], *times)


if __name__ == "__main__":
    main()
