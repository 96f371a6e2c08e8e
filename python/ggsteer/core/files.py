"""The border with ggsteer_convert, where its `FileError` becomes our `Error`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ggsteer_convert import NEEDS_TORCH, FileError, files

from .errors import Error
from .extras import install_command


@contextmanager
def file_errors() -> Iterator[None]:
    """Around each use of ggsteer_convert that can fail. It also serves as a decorator."""
    try:
        yield
    except FileError as fault:
        remedy = f" Run: {install_command('train')}" if NEEDS_TORCH in str(fault) else ""
        raise Error(f"{fault}{remedy}") from fault


first_bytes = file_errors()(files.first_bytes)
check_gguf_magic = file_errors()(files.check_gguf_magic)
check_writable = file_errors()(files.check_writable)
check_spares_models = file_errors()(files.check_spares_models)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` only if the block succeeds."""
    with file_errors(), files.replacing(path) as partial:
        yield partial
