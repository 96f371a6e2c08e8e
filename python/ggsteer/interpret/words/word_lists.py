"""The bundled concepts of `words`."""

import tomllib
from functools import cache
from pathlib import Path

Pair = tuple[str, str]  # base, target


@cache
def bundled_pairs() -> dict[str, list[Pair]]:
    lists = tomllib.loads(Path(__file__).with_name("word_pairs.toml").read_text("utf-8"))
    return {name: [(pair.split()[0], pair.split()[1]) for pair in text.split(",")] for name, text in lists.items()}
