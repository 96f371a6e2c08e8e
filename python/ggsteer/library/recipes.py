"""The library's recipes, which are in vectors/ with their vectors for the bundled models."""

import importlib.util
from pathlib import Path

from ..core.errors import Error
from ..training.recipe import Recipe


def folder() -> Path:
    spec = importlib.util.find_spec("ggsteer_vectors")
    if spec is None or not spec.submodule_search_locations:
        raise Error("ggsteer's library of vectors is missing. Install ggsteer again.")
    return Path(next(iter(spec.submodule_search_locations)))


def files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder().glob("*.toml"))}


def bundled(name: str) -> list[Path]:
    """A recipe's trained vectors, each in a folder named after its model."""
    return sorted(folder().glob(f"*/{name}.gguf"))


def load(name_or_path: str | Path) -> Recipe:
    path = files().get(str(name_or_path).casefold(), Path(name_or_path))
    if not path.suffix and not path.exists():
        raise Error(f"There is no recipe {name_or_path!r}. The library has {', '.join(files())}.")
    return Recipe.read(path)
