"""llama.cpp's LoRA adapter GGUF, from matrices in transformers' layout."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import Array, Error
from .checkpoint import interleave_rotary_rows
from .files import check_spares_models, user_path
from .gguf_file import write_document

_INTERLEAVED = ("llama", "granite")  # llama.cpp's converter reorders these models' query and key rows
_AS_STORED = ("qwen2", "qwen3", "gemma", "gemma2", "gemma3")


def check_architecture(architecture: str) -> None:
    if architecture not in _INTERLEAVED + _AS_STORED:
        known = ", ".join(_INTERLEAVED + _AS_STORED)
        raise Error(f"Adapters are written for the architectures {known}, not {architecture!r}.")


@dataclass(frozen=True)
class Adapter:
    """Adds `alpha / rank * up @ down` to attention's query ("q") and value ("v") weights."""

    architecture: str
    alpha: float
    heads: int
    matrices: Mapping[tuple[int, str], tuple[Array, Array]]  # by block and weight: down [rank, in], up [out, rank]
    facts: Mapping[str, Any]

    def save(self, path: str | os.PathLike[str]) -> None:
        check_architecture(self.architecture)
        tensors = {}
        for (block, weight), (down, up) in self.matrices.items():
            is_interleaved = weight == "q" and self.architecture in _INTERLEAVED
            tensors[f"blk.{block}.attn_{weight}.weight.lora_a"] = down
            tensors[f"blk.{block}.attn_{weight}.weight.lora_b"] = (
                interleave_rotary_rows(up, self.heads) if is_interleaved else up
            )
        fields = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(self.alpha)}
        check_spares_models(user_path(path))
        write_document(user_path(path), self.architecture, self.facts, tensors, fields)
