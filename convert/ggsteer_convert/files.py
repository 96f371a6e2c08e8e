"""Checks before a file is read, and writes that happen whole or not at all."""

import glob
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import FileError

MIB = 2**20
OPEN_FILES = Path("/proc/self/fd")  # on Linux, a path to each file that this process has open
_ABANDONED_AFTER = 3600  # seconds without a write
BAKED = "ggsteer.baked"
_KINDS = ("controlvector", "steeringvector", "probe", "lens", "adapter", BAKED)


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib raises on a file named ~v.gguf)


def first_bytes(path: Path, kind: str, limit: int | None = None) -> bytes:
    """The start of a file that should hold `kind`, once it is known to be there and within `limit` bytes."""
    if path.is_dir():
        raise FileError(f"{path} is a folder, not {kind}.")
    if not path.exists():
        raise FileError(f"{path} does not exist.")
    size = path.stat().st_size
    if size == 0:
        raise FileError(f"{path} is empty.")
    if limit is not None and size > limit:
        raise FileError(f"{path} is {size / MIB:,.0f} MiB, and {kind} may be {limit // MIB:,} MiB at most.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not {kind}. Fetch the real file with `git lfs pull`.")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise FileError(f"{path} is a web page, not {kind}. Download the raw file.")
    return start


def check_gguf_magic(path: Path, kind: str, limit: int | None = None) -> None:
    if not first_bytes(path, kind, limit).startswith(b"GGUF"):
        raise FileError(f"{path} is not a GGUF file, so it cannot be {kind}.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place and the permissions of `path` only if the block succeeds."""
    check_writable(path)
    path = path.resolve()
    partial = path.with_name(f".{secrets.token_hex(4)}.ggsteer.partial")
    written = partial
    try:
        _remove_abandoned(path)
        old = path.stat() if path.exists() else None
        with _new_file(partial, 0o600 if old else 0o666) as written:
            yield written
            with written.open("r+b") as file:
                os.fsync(file.fileno())
            if written != partial:
                os.link(written, partial, follow_symlinks=True)
        if old:
            with suppress(OSError, AttributeError):  # only root gives files away, and Windows has no owners
                os.chown(partial, old.st_uid, old.st_gid)
            partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(path)
    except OSError as fault:
        if fault.filename not in (None, str(partial), str(written)):  # about a file that is being read
            raise
        raise FileError(f"Cannot write {path}: {fault.strerror or fault}. Is the disk full?") from fault
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _new_file(named: Path, mode: int) -> Iterator[Path]:
    """Where the system allows it, one without a name, of which even a kill leaves nothing."""
    descriptor = None
    if sys.platform == "linux" and OPEN_FILES.is_dir():
        with suppress(OSError):  # not every file system has them
            descriptor = os.open(named.parent, os.O_TMPFILE | os.O_RDWR, mode)
    if descriptor is None:
        named.touch(mode, exist_ok=False)
        yield named
        return
    try:
        yield OPEN_FILES / str(descriptor)
    finally:
        os.close(descriptor)


def _remove_abandoned(path: Path) -> None:
    patterns = [".*.ggsteer.partial", f".{glob.escape(path.name)}.????????.partial"]  # the second is version 0.1's
    for partial in (found for pattern in patterns for found in path.parent.glob(pattern)):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()


def check_writable(path: Path) -> None:
    """Lets a long job fail before it starts."""
    if path.exists() and not path.is_file():
        raise FileError(f"Cannot write {path}: it is a folder or a device, not a file.")
    if not path.parent.is_dir():
        raise FileError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise FileError(f"Cannot write {path}: the folder {path.parent} is read-only.")


def gguf_kind(path: Path) -> str | None:
    """One of `_KINDS`, or "model"; None if it is no GGUF file. They name themselves in their first two keys."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(160)
    named = (kind for kind in _KINDS if len(kind).to_bytes(8, "little") + kind.encode() in start)
    return next(named, "model") if start.startswith(b"GGUF") else None


def check_spares_models(path: Path, baking: bool = False) -> None:
    """A slip of the hand must not cost a model. Only `baking` may replace one, and only one that was baked."""
    is_checkpoint = path.suffix == ".safetensors" and path.is_file() and path.stat().st_size > 64 * MIB
    if is_checkpoint or gguf_kind(path) in ("model", "model" if baking else BAKED):
        raise FileError(f"{path} is a model, and would be lost. Write to another file, or delete it first.")
