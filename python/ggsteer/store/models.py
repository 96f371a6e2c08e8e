"""From a path, a repository or nothing, to a model on disk: a GGUF file, or a checkpoint to convert."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ggsteer_convert.files import user_path

from ..core.errors import Error
from . import cache, hub

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


@dataclass(frozen=True)
class Checkpoint:
    origin: str  # a repository or a folder
    name: str
    converted: Path  # the folder in the cache for its GGUF files


def locate(source: str | os.PathLike[str] | None) -> tuple[Path | Checkpoint, str | None]:
    """The model, and the quantization that has still to be made of it, if one was asked for."""
    text = hub.DEFAULT_MODEL if source is None else os.fspath(source)
    name, quantization = split_quantization(text)
    path = user_path(name)
    if path.is_dir():
        found = _in_folder(path, quantization)
    elif path.exists() or not isinstance(source, str | None) or not hub.is_repository(name):
        return path, quantization
    else:
        found = _in_repository(name, quantization)
    return found, quantization if isinstance(found, Checkpoint) else None


def split_quantization(text: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(.{2,}):([\w-]+)", text)
    return (match[1], match[2].upper()) if match and not Path(text).exists() else (text, None)


def choose_gguf(names: list[str], quantization: str | None, place: str) -> list[str]:
    """The file, or the parts of the split file, that holds the wanted quantization."""
    models = sorted({shard_names(name)[0] for name in names if _is_model(name)})
    for wanted in [quantization] if quantization else ["Q4_K_M", "Q4_0", "Q8_0"]:
        pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
        if matches := [name for name in models if pattern.search(name)]:
            return shard_names(min(matches, key=len))
    if quantization is None and len(models) == 1:
        return shard_names(models[0])
    raise Error(f"{place} has no {quantization or 'Q4_K_M'} file. Name one of its quantizations: {', '.join(models)}.")


def shard_names(name: str) -> list[str]:
    """All the parts of a split model, given any one."""
    match = _SHARD.search(name)
    if not match:
        return [name]
    return [f"{name[: match.start()]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def shards_of(model: Path) -> list[Path]:
    return list(map(Path, shard_names(str(model))))


def _is_model(name: str) -> bool:
    return name.endswith(".gguf") and not re.search("mmproj|imatrix", name, re.IGNORECASE)


def _in_folder(folder: Path, quantization: str | None) -> Path | Checkpoint:
    names = [path.name for path in folder.iterdir()]
    if not any(name.endswith(".safetensors") for name in names):
        if not any(map(_is_model, names)):
            raise Error(f"{folder} holds neither a GGUF model nor a safetensors checkpoint.")
        return folder / choose_gguf(names, quantization, str(folder))[0]
    folder = folder.resolve()
    stamp = cache.stamp(sorted(path for path in folder.iterdir() if path.suffix in hub.CHECKPOINT_SUFFIXES))
    return Checkpoint(str(folder), folder.name, cache.path("models", f"{folder.name}-{stamp}"))


def _in_repository(repository: str, quantization: str | None) -> Path | Checkpoint:
    checkpoint = Checkpoint(repository, repository, cache.path("models", repository.lower().replace("/", "--")))
    if (checkpoint.converted / "F16.gguf").exists():
        return checkpoint
    local = hub.cached_files(repository)
    with suppress(Error):
        parts = choose_gguf(list(local), quantization or "Q4_K_M", repository)
        if all(part in local for part in parts):
            return local[parts[0]]
    names = hub.list_files(repository)
    if any(map(_is_model, names)):
        paths = [hub.download(repository, part) for part in choose_gguf(names, quantization, repository)]
        return paths[0]
    if "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
        raise Error(f"{repository} holds neither a GGUF model nor a safetensors checkpoint.")
    return checkpoint
