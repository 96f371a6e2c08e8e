"""The LoRA adapters of one model. llama.cpp frees them with it."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp

from ggsteer_convert.files import user_path

from ...core.errors import Error, finite
from ...core.files import check_gguf_magic
from ...store.cache import stamp
from .native import Quiet

type _File = str | os.PathLike[str]
type Lora = _File | Sequence[_File | tuple[_File, float]]


class Adapters:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._loaded: dict[str, Any] = {}
        self.scales: dict[str, float] = {}  # by the stamp of the file
        self.chosen: list[tuple[Path, float]] = []

    def choose(self, lora: Lora) -> bool:
        """True if that is a change, which each context must then `apply`."""
        entries = [lora] if isinstance(lora, str | os.PathLike) else lora
        pairs = [entry if isinstance(entry, tuple) else (entry, 1.0) for entry in entries]
        chosen = [(user_path(file).absolute(), finite(scale, "An adapter's scale")) for file, scale in pairs]
        scales: dict[str, float] = {}
        for path, scale in chosen:
            key = self._load(path)
            scales[key] = scales.get(key, 0) + scale
        changed = scales != self.scales
        self.chosen, self.scales = chosen, scales
        return changed

    def apply(self, context: Any) -> None:
        count = len(self.scales)
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*(self._loaded[key] for key in self.scales))
        with Quiet():
            llama_cpp.llama_set_adapters_lora(context, adapters, count, (ctypes.c_float * count)(*self.scales.values()))

    def _load(self, path: Path) -> str:
        check_gguf_magic(path, "a LoRA adapter")
        key = stamp([path])
        if key not in self._loaded:
            with Quiet() as log:
                adapter = llama_cpp.llama_adapter_lora_init(self._model, os.fsencode(path))
            if not adapter:
                raise Error(f"llama.cpp cannot use {path} as this model's LoRA adapter: {log.reason}.")
            self._loaded[key] = adapter
        return key
