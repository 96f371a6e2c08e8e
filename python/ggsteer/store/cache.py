"""The folder for what ggsteer makes once: converted models, trained recipes, benchmark results."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
lazy from filelock import FileLock

from ..core.errors import Error
from ..core.files import replacing
from ..core.progress import note

_KINDS = "models", "trained", "bench"


def path(*parts: str) -> Path:
    return Path(os.environ.get("GGSTEER_CACHE") or platformdirs.user_cache_dir("ggsteer"), *parts)


def sizes() -> dict[str, int]:
    """In bytes: of each converted model, and of each other kind of entry."""
    found: Counter[str] = Counter()
    for kind in _KINDS:
        for file in sorted(path(kind).rglob("*")):
            if file.is_file() and (size := file.stat().st_size):
                found[file.relative_to(path()).as_posix() if kind == "models" else kind] += size
    return dict(found)


def clear() -> None:
    """Only our own folders, since GGSTEER_CACHE may name one that holds other things too."""
    for folder in filter(Path.is_dir, map(path, _KINDS)):
        shutil.rmtree(folder)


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

    return loaded(file, make, lambda made: json.loads(made.read_bytes()))


def loaded[T](file: Path, make: Callable[[], object], load: Callable[[Path], T]) -> T:
    """Like `made`, but a file that is damaged is made again."""
    if file.exists():
        try:
            return load(file)
        except Error, ValueError:
            discard(file)
    return load(made(file, make))


def discard(file: Path) -> None:
    note(f"{file} is damaged, so it will be made again.")
    file.unlink(missing_ok=True)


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
            make()
    return file
