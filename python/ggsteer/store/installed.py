"""The GGUF models that Ollama, LM Studio and llama.cpp keep on this machine. Their folders are only ever read."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
lazy from huggingface_hub import constants

from .gguf_names import first_parts, stem

_OLLAMA_DEFAULTS = "registry.ollama.ai/", "library/"  # which its names leave out
_OLLAMA_WEIGHTS = "application/vnd.ollama.image.model"


@dataclass(frozen=True)
class Installed:
    name: str
    program: str
    path: Path


def models() -> Iterator[Installed]:
    yield from _of_ollama()
    old_cache = os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir(
        "llama.cpp", appauthor=False, opinion=False
    )
    places = [("LM Studio", folder, "*/*/**/*.gguf") for folder in _lm_studio_folders()]
    places += [("llama.cpp", Path(old_cache), "**/*.gguf")]
    places += [("Hugging Face", Path(constants.HF_HUB_CACHE), "models--*/snapshots/*/**/*.gguf")]  # llama.cpp's too
    for program, folder, pattern in places:
        for file in map(Path, first_parts(map(str, folder.glob(pattern)))):
            if file.is_file():
                yield Installed(stem(file.name), program, file)


def find(name: str) -> Path | None:
    """In any letter case. As in Ollama, the tag `latest` may be left out."""
    wanted = {name.casefold(), f"{name.casefold()}:latest"}
    candidates = _of_ollama() if "/" in name else models()  # the others go by their files' names
    return next((model.path for model in candidates if model.name.casefold() in wanted), None)


def _of_ollama() -> Iterator[Installed]:
    folders = [os.environ.get("OLLAMA_MODELS"), Path.home() / ".ollama/models", "/usr/share/ollama/.ollama/models"]
    for folder in dict.fromkeys(map(Path, filter(None, folders))):
        for manifest in sorted(folder.glob("manifests/*/*/*/*")):
            name = manifest.parent.relative_to(folder / "manifests").as_posix()
            for default in _OLLAMA_DEFAULTS:
                name = name.removeprefix(default)
            with suppress(OSError, ValueError, LookupError, TypeError):  # not a manifest, or one with no GGUF
                layers = json.loads(manifest.read_bytes())["layers"]
                (digest,) = (layer["digest"] for layer in layers if layer["mediaType"] == _OLLAMA_WEIGHTS)
                if (blob := folder / "blobs" / digest.replace(":", "-")).is_file():
                    yield Installed(f"{name}:{manifest.name}", "Ollama", blob)


def _lm_studio_folders() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text("utf-8").strip()))
    folders = [home / "models" for home in homes]
    for home in homes:
        with suppress(OSError, ValueError, LookupError, TypeError):
            folders.append(Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
    return list(dict.fromkeys(folders))
