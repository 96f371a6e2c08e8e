"""The folder for what ggsteer makes once: converted models, trained recipes, benchmark results."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
lazy from filelock import FileLock

from ggsteer_convert.files import replacing

from .errors import Error


def path(*parts: str) -> Path:
    return Path(os.environ.get("GGSTEER_CACHE") or platformdirs.user_cache_dir("ggsteer"), *parts)


def digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def stamp(files: list[Path]) -> str:
    """Changes when one of the files does."""
    return digest([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files])[:12]


def remembered(key: object, measure: Callable[[], Any]) -> Any:
    """JSON data, measured once for each key."""
    file = path("bench", f"{digest(key)}.json")

    def make() -> None:
        result = json.dumps(measure())
        with replacing(file) as partial:
            partial.write_text(result)

    return json.loads(made(file, make).read_bytes())


def made(file: Path, make: Callable[[], object]) -> Path:
    """`file`, after `make` has written it atomically if it was missing. Another process that needs it waits."""
    if file.exists():
        return file
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(file.with_name(f".{file.name}.lock")).acquire()
    except OSError as fault:
        raise Error(f"Cannot write to {file.parent}: {fault.strerror}. Set GGSTEER_CACHE to another folder.") from fault
    with lock:
        if not file.exists():
            for abandoned in file.parent.iterdir():
                if abandoned.name.startswith(f".{file.name}.") and abandoned.suffix == ".partial":
                    abandoned.unlink()
            make()
    return file
