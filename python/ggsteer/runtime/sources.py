"""From a path, a repository or nothing, to a GGUF file on disk. What has to be made is made once, into the cache."""

import ctypes
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
lazy from tokenizers import Tokenizer

from ggsteer_convert.files import replacing, user_path
lazy from ggsteer_convert import checkpoint
lazy from ggsteer_convert.checkpoint import read_config
lazy from ggsteer_convert.vocabulary import ELSEWHERE

from .. import cache, hub
from ..cache import stamp
from ..errors import Error
from ..progress import note
from . import devices
from .native import Quiet, ggml
from .tensors import Tensors, shard_names
from .weights import Vocabulary, Weights

UNQUANTIZED = ("F32", "F16", "BF16")
QUANTIZATIONS = ("F16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_0", "Q3_K_M", "Q2_K")
_TOKENIZER_SAMPLES = (
    "The quick brown fox isn't lazy: it's 12,345.67% FASTER (really)!",
    "def f(x):\n\treturn  x ** 2    # squared\n\n\n",
    "Élodie está aquí. Привет, мир! 你好，世界 🙂",
)


@dataclass(frozen=True)
class Source:
    path: Path
    checkpoint: str | None = None  # the repository or folder that it was converted from


def find(source: str | os.PathLike[str] | None) -> Source:
    text = hub.DEFAULT_MODEL if source is None else os.fspath(source)
    name, quantization = split_quantization(text)
    path = user_path(name)
    if path.is_dir():
        return _from_folder(path, quantization)
    if path.exists() or not isinstance(source, str | None) or not hub.is_repository(name):
        return Source(quantized(path, quantization) if quantization else path)
    return _from_repository(name, quantization)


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


def quantized(original: Path, quantization: str) -> Path:
    """A copy of a GGUF model in another quantization."""
    _check_quantization(quantization)
    weights = Weights.load(original, vocabulary_only=True)
    if weights.quantization == quantization:
        return original
    if weights.quantization not in UNQUANTIZED:
        raise Error(f"{original} is already quantized. Make {quantization} from the F16 model or from its checkpoint.")
    path = cache.path("models", f"{original.stem}-{stamp([original])}", f"{quantization}.gguf")
    return cache.made(path, lambda: _quantize(weights.path, path, quantization))


def discard_if_damaged(model: Path) -> bool:
    """Only a file that the cache holds, and so can make again."""
    if not model.is_relative_to(cache.path("models")) or not model.is_file():
        return False
    with suppress(Error):
        if Tensors([model]).are_whole:
            return False
    cache.discard(model)
    return True


def _is_model(name: str) -> bool:
    return name.endswith(".gguf") and not re.search("mmproj|imatrix", name, re.IGNORECASE)


def _from_folder(folder: Path, quantization: str | None) -> Source:
    names = [path.name for path in folder.iterdir()]
    if not any(name.endswith(".safetensors") for name in names):
        if not any(map(_is_model, names)):
            raise Error(f"{folder} holds neither a GGUF model nor a safetensors checkpoint.")
        return Source(folder / choose_gguf(names, quantization, str(folder))[0])
    folder = folder.resolve()
    key = f"{folder.name}-{stamp(sorted(path for path in folder.iterdir() if path.suffix in hub.CHECKPOINT_SUFFIXES))}"
    return Source(_converted(key, quantization, folder.name, lambda: folder), str(folder))


def _from_repository(repository: str, quantization: str | None) -> Source:
    key = repository.lower().replace("/", "--")
    if not cache.path("models", key, "F16.gguf").exists():
        local = hub.cached_files(repository)
        with suppress(Error):
            parts = choose_gguf(list(local), quantization or "Q4_K_M", repository)
            if all(part in local for part in parts):
                return Source(local[parts[0]])
        names = hub.list_files(repository)
        if any(map(_is_model, names)):
            paths = [hub.download(repository, part) for part in choose_gguf(names, quantization, repository)]
            return Source(paths[0])
        if "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
            raise Error(f"{repository} holds neither a GGUF model nor a safetensors checkpoint.")

    def fetch() -> Path:
        read_config(hub.download(repository, "config.json"))  # refuses before gigabytes are fetched
        return hub.checkpoint_folder(repository)

    return Source(_converted(key, quantization, repository, fetch), repository)


def _converted(key: str, quantization: str | None, name: str, fetch: Callable[[], Path]) -> Path:
    quantization = quantization or "Q4_0"
    _check_quantization(quantization)
    original, path = (cache.path("models", key, f"{kind}.gguf") for kind in ("F16", quantization))

    def convert() -> None:
        folder = fetch()
        note(f"Converting {name} to GGUF, once.")
        checkpoint.convert(folder, original, name, lambda model: _check_token_ids(model, folder))

    if not path.exists():
        discard_if_damaged(original)
        cache.made(original, convert)
    return cache.made(path, lambda: _quantize(original, path, quantization))


def _check_token_ids(model: Path, folder: Path) -> None:
    source = Tokenizer.from_file(str(folder / "tokenizer.json"))
    weights = Weights.load(model, vocabulary_only=True)
    try:
        for text in _TOKENIZER_SAMPLES:
            if Vocabulary(weights).encode(text) != source.encode(text).ids:
                raise Error(f"After conversion, llama.cpp splits {text!r} unlike the source tokenizer. {ELSEWHERE}")
    finally:
        weights.close()


def _check_quantization(quantization: str) -> None:
    if quantization not in QUANTIZATIONS:
        raise Error(f"ggsteer does not make {quantization}; it makes {', '.join(QUANTIZATIONS)}.")


def _quantize(original: Path, output: Path, quantization: str) -> None:
    note(f"Quantizing to {quantization}, once.")
    ggml()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    params.nthread = devices.default_threads()
    with replacing(output) as partial:
        with Quiet() as log:
            failed = llama_cpp.llama_model_quantize(os.fsencode(original), os.fsencode(partial), ctypes.byref(params))
        if failed:
            raise Error(f"llama.cpp cannot write the {quantization} model to {output.parent}: {log.reason}.")
