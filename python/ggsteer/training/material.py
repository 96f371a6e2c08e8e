"""The texts that the trainers use, which are the same for every sentence."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any


@cache
def material() -> dict[str, Any]:
    files = (Path(__file__).with_name(name) for name in ("questions.toml", "demonstrations.toml"))
    return {key: value for file in files for key, value in tomllib.loads(file.read_text("utf-8")).items()}
