"""A tuned lens as GGUF, and the tuned-lens package's folders."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import Array, FileError, pickles
from .files import MIB, check_spares_models, first_bytes
from .gguf_file import read_document, write_document

SIZE_LIMIT = 32 * 1024 * MIB
Translators = Mapping[int, tuple[Array, Array]]  # by layer: weight [out, in], bias


def read(path: Path) -> tuple[Translators, dict[str, Any]]:
    if path.is_dir() or path.suffix.lower() == ".pt":
        return _read_package(path / "params.pt" if path.is_dir() else path)
    document = read_document(path, "a lens", SIZE_LIMIT)
    if document.architecture != "lens":
        raise FileError(f"{path} is a {document.architecture!r} file, not a lens. `ggsteer lens fit` makes one.")
    return _translators(path, document.tensors, r"blk\.(\d{1,4})\.(?:weight|bias)"), document.own_fields


def write(path: Path, translators: Translators, metadata: Mapping[str, Any]) -> None:
    tensors = {
        f"blk.{layer}.{name}": values
        for layer, pair in translators.items()
        for name, values in zip(("weight", "bias"), pair, strict=True)
    }
    check_spares_models(path)
    write_document(path, "lens", metadata, tensors)


def _read_package(params: Path) -> tuple[Translators, dict[str, Any]]:
    start, settings = first_bytes(params, "a lens", SIZE_LIMIT), params.with_name("config.json")
    try:
        tensors = {key: value.float().numpy() for key, value in pickles.load(params, start, SIZE_LIMIT).items()}
        name = json.loads(settings.read_bytes()).get("base_model_name_or_path") if settings.exists() else None
    except (AttributeError, ValueError) as fault:
        raise FileError(f"Cannot use {params} as a lens. {fault}") from fault
    by_input = _translators(params, tensors, r"(\d{1,4})\.(?:weight|bias)")
    # It numbers a translator by the block that the state enters, so its first is for the embeddings.
    translators = {block - 1: pair for block, pair in by_input.items() if block}
    return translators, {"model": name, "model_blocks": max(by_input) + 1, "method": "tuned lens"}


def _translators(path: Path, tensors: Mapping[str, Array], pattern: str) -> Translators:
    translators = {}
    for name, weight in tensors.items():
        match = re.fullmatch(pattern, str(name), re.ASCII)
        if not match:
            raise FileError(f"{path} is not a lens: it holds {name!r}.")
        if name.endswith(".weight"):
            bias = tensors.get(name.removesuffix("weight") + "bias", np.zeros(weight.shape[:1], np.float32))
            if bias.ndim != 1 or weight.shape != bias.shape * 2 or not np.isfinite(weight.sum() + bias.sum()):
                raise FileError(f"{path} is damaged: {name!r} is not a finite square matrix with a bias to match.")
            translators[int(match[1])] = weight, bias
    if not translators:
        raise FileError(f"{path} holds no translators.")
    return translators
