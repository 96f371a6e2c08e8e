"""From a path, a repository or nothing, to a model on disk: a GGUF file, or a checkpoint to convert."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ggsteer_convert.files import user_path

from ..core.errors import Error
from ..core.files import replacing
from . import cache, hub, installed, user_dials
from .gguf_names import choose_gguf, first_parts, shard_names


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # a repository or a folder
    name: str
    converted: Path  # the folder in the cache for its GGUF files
    revision: str | None = None


def default() -> str:
    """The model to use when none is named."""
    file = _default_file()
    return (file.read_text("utf-8").strip() if file.exists() else "") or hub.DEFAULT_MODEL


def set_default(source: str | None) -> None:
    """None goes back to ggsteer's own."""
    if source is None:
        _default_file().unlink(missing_ok=True)
        return
    name, quantization = split_quantization(source)
    if name and user_path(name).exists():
        source = str(user_path(name).absolute()) + (f":{quantization}" if quantization else "")
    elif not installed.find(source) and not hub.is_repository(name):
        raise _not_found(source)
    _default_file().parent.mkdir(parents=True, exist_ok=True)
    with replacing(_default_file()) as partial:
        partial.write_text(source, "utf-8")


def locate(
    source: str | os.PathLike[str] | None, file: str | None = None, revision: str | None = None
) -> tuple[Path | Checkpoint, str | None]:
    """The model, and the quantization that has still to be made of it, if one was asked for."""
    text = default() if source is None else os.fspath(source)
    name, quantization = split_quantization(text)
    path = user_path(name)
    is_remote = not path.exists() and isinstance(source, str | None) and hub.is_repository(name)
    if (file or revision) and not is_remote:
        raise Error(f"A file and a revision choose within a repository, which {text} is not.")
    if (
        not path.exists()
        and (not is_remote or quantization)
        and not (file or revision)
        and (kept := installed.find(text))
    ):
        return kept, None
    if path.is_dir():
        found = _in_folder(path, quantization)
    elif is_remote:
        found = _in_repository(name, quantization, revision) if file is None else _file_in(name, file, revision)
    elif path.exists() or path.suffix.lower() == ".gguf":
        return path, quantization
    else:
        raise _not_found(text)
    return found, quantization if isinstance(found, Checkpoint) else None


def _default_file() -> Path:
    return user_dials.root().with_name("default-model.txt")


def _not_found(source: str) -> Error:
    return Error(f"{source} does not exist as a file, and is not among the models that `ggsteer models` lists.")


def _file_in(repository: str, file: str, revision: str | None) -> Path:
    if file not in hub.cached_files(repository, revision) and file not in (
        names := hub.list_files(repository, revision)
    ):
        raise Error(f"{repository} has no file {file}. Its models are: {', '.join(first_parts(names)) or 'none'}.")
    return _fetched(repository, shard_names(file), revision)


def _fetched(repository: str, parts: list[str], revision: str | None) -> Path:
    paths = [hub.download(repository, part, revision) for part in parts]
    return paths[0]


def split_quantization(text: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(.{2,}):([\w-]+)", text)
    return (match[1], match[2].upper()) if match and not Path(text).exists() else (text, None)


def _in_folder(folder: Path, quantization: str | None) -> Path | Checkpoint:
    names = [path.name for path in folder.iterdir()]
    if not any(name.endswith(".safetensors") for name in names):
        if not first_parts(names):
            raise Error(f"{folder} holds neither a GGUF model nor a safetensors checkpoint.")
        return folder / choose_gguf(names, quantization, str(folder))[0]
    folder = folder.resolve()
    stamp = cache.stamp(sorted(path for path in folder.iterdir() if path.suffix in hub.CHECKPOINT_SUFFIXES))
    return Checkpoint(str(folder), folder.name, cache.path("models", f"{folder.name}-{stamp}"))


def _in_repository(repository: str, quantization: str | None, revision: str | None) -> Path | Checkpoint:
    folder = repository.lower().replace("/", "--") + (f"--{cache.digest(revision)[:12]}" if revision else "")
    checkpoint = Checkpoint(repository, repository, cache.path("models", folder), revision)
    if (checkpoint.converted / "F16.gguf").exists():
        return checkpoint
    local = hub.cached_files(repository, revision)
    with suppress(Error):
        parts = choose_gguf(list(local), quantization or "Q4_K_M", repository)
        if all(part in local for part in parts):
            return local[parts[0]]
    names = hub.list_files(repository, revision)
    if first_parts(names):
        return _fetched(repository, choose_gguf(names, quantization, repository), revision)
    if "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
        raise Error(f"{repository} holds neither a GGUF model nor a safetensors checkpoint.")
    return checkpoint
