"""llama.cpp's LoRA adapter GGUF."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import Array
from .files import check_spares_models, user_path
from .gguf_file import write_document


@dataclass(frozen=True)
class Adapter:
    """Adds `alpha / rank * up @ down` to some of a GGUF model's weights."""

    architecture: str
    alpha: float
    matrices: Mapping[str, tuple[Array, Array]]  # by the weight's name: down [rank, in], up [out, rank]
    metadata: Mapping[str, Any]

    def save(self, path: str | os.PathLike[str]) -> None:
        tensors = {
            f"{weight}.lora_{side}": values
            for weight, pair in self.matrices.items()
            for side, values in zip("ab", pair, strict=True)
        }
        fields = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(self.alpha)}
        check_spares_models(user_path(path))
        write_document(user_path(path), self.architecture, self.metadata, tensors, fields)
