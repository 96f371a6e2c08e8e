"""Where a model's weights and cache go. What the user leaves open, llama.cpp fits to the devices' memory."""

import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_float, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llama_cpp

from ...core.errors import Error, finite
from . import devices
from .native import Quiet, bridge

PASS_ROWS = 512
CACHE_TYPES = {"f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q4_0": 2, "q4_1": 3, "iq4_nl": 20, "q5_0": 6, "q5_1": 7}
_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_MOST_FITTED = 32_768  # tokens; more would take the memory that reading and training need
_FITTED_SEQUENCES = 8  # as many as a model runs whose cache grows with them
_FITTING = threading.Lock()  # it swaps llama.cpp's logger


class _Override(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))


@dataclass(frozen=True)
class Placement:
    """The names are those of llama.cpp's options."""

    context: int | None = None
    gpu_layers: int = -1
    rpc: Sequence[str] = ()
    tensor_split: Sequence[float] = ()  # each device's share of the layers
    override_tensor: Mapping[str, str] = field(default_factory=dict)  # from a pattern of names to a buffer type
    n_cpu_moe: int = 0  # the first blocks, whose experts stay on the CPU
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    flash_attn: str = "auto"
    fit_target: int = 1024  # MiB to leave free on each device
    fit_ctx: int = 4096  # the least context that fitting may choose, and the one without a device

    def __post_init__(self) -> None:
        for name, known in {
            "cache_type_k": CACHE_TYPES,
            "cache_type_v": CACHE_TYPES,
            "flash_attn": _FLASH_ATTENTION,
        }.items():
            if getattr(self, name) not in known:
                raise Error(f"{name} is one of {', '.join(known)}, not {getattr(self, name)!r}.")
        for name, low, high in [
            ("context", 0, 2**24),
            ("n_cpu_moe", 0, 1024),
            ("fit_target", 0, 2**30),
            ("fit_ctx", 1, 2**24),
        ]:
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and low <= value <= high):
                raise Error(f"{name} must be from {low} to {high:,}, not {value}.")
        shares = [finite(share, "A share of tensor_split") for share in self.tensor_split]
        if shares and (min(shares) < 0 or not any(shares)):
            raise Error(f"tensor_split takes a share for each device, none below 0 and one above, not {shares}.")

    def context_params(self, cells: int, sequences: int) -> Any:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = cells and max(cells, PASS_ROWS)  # llama.cpp would shrink the batch to a smaller context
        params.n_batch = params.n_ubatch = PASS_ROWS
        params.n_seq_max = max(sequences, 2)  # inspecting the graph takes two
        params.kv_unified = True  # several streams would reorder the rows
        params.swa_full = False
        params.type_k, params.type_v = CACHE_TYPES[self.cache_type_k], CACHE_TYPES[self.cache_type_v]
        params.flash_attn_type = _FLASH_ATTENTION[self.flash_attn]
        params.no_perf = True
        return params


class Fitted:
    """llama.cpp's `params` for loading a model, the `context` that goes with them, and the arrays they point to."""

    def __init__(self, wanted: Placement, shards: Sequence[Path], on_cpu: bool = False) -> None:
        self.devices = [] if on_cpu else devices.remote(wanted.rpc) + devices.local_gpus()
        if len(wanted.tensor_split) > len(self.devices):
            raise Error(f"tensor_split has {len(wanted.tensor_split)} shares, for {len(self.devices)} devices.")
        overrides = [
            (pattern, devices.buffer_type(name, self.devices)) for pattern, name in wanted.override_tensor.items()
        ]
        overrides += [(bridge().experts_pattern(n), devices.buffer_type("CPU", [])) for n in range(wanted.n_cpu_moe)]
        self._devices = (c_void_p * (len(self.devices) + 1))(*self.devices)
        self._split = (c_float * llama_cpp.llama_max_devices())(*wanted.tensor_split)
        self._overrides = (_Override * (llama_cpp.llama_max_tensor_buft_overrides() + len(overrides)))(
            *(_Override(pattern.encode(), place) for pattern, place in overrides)
        )
        self.params = params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = max(-1, wanted.gpu_layers)
        params.tensor_split = self._split if wanted.tensor_split else None
        params.tensor_buft_overrides = ctypes.addressof(self._overrides) if overrides else None
        params.devices = ctypes.addressof(self._devices) if wanted.rpc or on_cpu else None
        self.context = wanted.fit_ctx if wanted.context is None else wanted.context
        if self.devices and wanted.gpu_layers:
            self._fit(wanted, shards)

    def _fit(self, wanted: Placement, shards: Sequence[Path]) -> None:
        """llama.cpp shortens the context first, and then moves layers or their experts to the CPU."""
        context = wanted.context_params(wanted.context or 0, _FITTED_SEQUENCES)
        least = 2**32 - 1 if wanted.context == 0 else wanted.fit_ctx  # the first forbids shortening it
        arrays = map(ctypes.addressof, (self.params, context, self._split, self._overrides))
        with _FITTING, Quiet():
            bridge().fit(list(map(os.fspath, shards)), *arrays, wanted.fit_target << 20, least)
        if wanted.context is None:
            self.context = min(context.n_ctx or _MOST_FITTED, max(_MOST_FITTED, wanted.fit_ctx))
