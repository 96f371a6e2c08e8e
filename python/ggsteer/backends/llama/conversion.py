"""Making the GGUF file that was asked for, from a checkpoint or from another quantization: once, into the cache."""

import ctypes
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import llama_cpp
lazy from tokenizers import Tokenizer

lazy from ggsteer_convert import checkpoint
lazy from ggsteer_convert.checkpoint import read_config
lazy from ggsteer_convert.vocabulary import ELSEWHERE

from ...core.errors import Error
from ...core.files import file_errors, replacing
from ...core.progress import note
from ...store import cache, hub
from ...store.cache import stamp
from ...store.models import Checkpoint, locate
from . import devices
from .native import Quiet, ggml
from .tensors import Tensors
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


def find(source: str | os.PathLike[str] | None, file: str | None = None, revision: str | None = None) -> Source:
    found, quantization = locate(source, file, revision)
    if isinstance(found, Checkpoint):
        return Source(_converted(found, quantization or "Q4_0"), found.origin)
    return Source(quantized(found, quantization) if quantization else found)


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


def _converted(source: Checkpoint, quantization: str) -> Path:
    _check_quantization(quantization)
    original, path = (source.converted / f"{kind}.gguf" for kind in ("F16", quantization))

    @file_errors()
    def convert() -> None:
        if not Path(source.origin).is_dir():
            read_config(
                hub.download(source.origin, "config.json", source.revision)
            )  # refuses before gigabytes are fetched
        folder = hub.checkpoint_folder(source.origin, source.revision)
        note(f"Converting {source.name} to GGUF, once.")
        checkpoint.convert(folder, original, source.name, lambda model: _check_token_ids(model, folder))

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
