"""The dials that users trained in the chat or through the server: in their data folder, apart for each model."""

import os
from pathlib import Path

import platformdirs

from ..core.errors import Error
from ..core.progress import note
from ..core.vector import Metadata, Vector
from . import cache
from .names import numbered, slug


def root() -> Path:
    return Path(os.environ.get("GGSTEER_DATA") or platformdirs.user_data_dir("ggsteer"), "dials")


def files(model: Metadata) -> dict[str, Path]:
    """By name. All quantizations of a model share them."""
    _move_from_cache()
    return {file.stem: file for file in sorted(_folder(model).glob("*.gguf"))}


def all_files() -> list[Path]:
    _move_from_cache()
    return sorted(root().glob("*/*.gguf"))


def save(vector: Vector, name: str) -> Path:
    """Under `name`, or if another dial has that, under one like it."""
    folder = _folder(vector.metadata)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as fault:
        raise Error(f"Cannot write to {folder}: {fault.strerror}. Set GGSTEER_DATA to another folder.") from fault
    free = next(each for each in numbered(name) if not (folder / f"{each}.gguf").exists())
    vector.save(file := folder / f"{free}.gguf")
    return file


def rename(file: Path, name: str) -> Path:
    if (renamed := file.with_name(f"{name}.gguf")) != file and renamed.exists():
        raise Error(f"There is a dial {name!r} already.")
    try:
        return file.rename(renamed)
    except OSError as fault:
        raise Error(f"Cannot rename the dial {file.stem}: {fault.strerror}.") from fault


def delete(file: Path) -> None:
    try:
        file.unlink(missing_ok=True)
    except OSError as fault:
        raise Error(f"Cannot delete the dial {file.stem}: {fault.strerror}.") from fault


def readable(file: Path) -> Vector | None:
    """One damaged dial must not keep anyone from the others."""
    try:
        return Vector.load(file)
    except (Error, OSError) as fault:
        note(f"Skipping the dial {file.stem}: {fault}")
        return None


def _folder(model: Metadata) -> Path:
    return root() / slug(model.model_id or model.model or "unnamed").strip(".")


def _move_from_cache() -> None:
    """Version 0.1 kept them there."""
    for file in sorted(cache.path("dials").glob("*/*.gguf")):
        if vector := readable(file):
            moved = _folder(vector.metadata) / file.name
            try:
                if not (moved.exists() and moved.read_bytes() == file.read_bytes()):
                    save(vector, file.stem)
                file.unlink(missing_ok=True)
                note(f"Moved the dial {file.stem} from the cache to {root()}.")
            except (Error, OSError) as fault:
                note(f"The dial {file} stays in the cache for now. {fault}")
