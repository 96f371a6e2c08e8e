"""Single tensors of a model's file, read by ggml itself: gguf-py takes seconds just to open one."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import numpy as np

from ggsteer_convert import Array

from ...core.errors import Error
from .native import Quiet, function

F32, F16, BF16 = 0, 1, 30  # ggml's types
INTEGERS = {24: np.int8, 25: np.int16, 26: np.int32, 27: np.int64}


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_values", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class Tensors:
    def __init__(self, shards: Sequence[Path]) -> None:
        self._places: dict[str, tuple[Path, int, int, int]] = {}
        for shard in shards:
            with Quiet() as log:
                file = function("gguf_init_from_file", c_void_p, c_char_p, _InitParams)(
                    os.fsencode(shard), _InitParams(True)
                )
            if not file:
                raise Error(f"Cannot read {shard}: {log.reason}.")
            start = function("gguf_get_data_offset", c_size_t, c_void_p)(file)
            columns = {"name": c_char_p, "offset": c_size_t, "size": c_size_t, "type": c_int}
            getters = [
                function(f"gguf_get_tensor_{name}", result, c_void_p, c_int64) for name, result in columns.items()
            ]
            for index in range(function("gguf_get_n_tensors", c_int64, c_void_p)(file)):
                name, offset, size, kind = (get(file, index) for get in getters)
                self._places[name.decode(errors="replace")] = shard, start + offset, size, kind
            function("gguf_free", None, c_void_p)(file)

    @property
    def are_whole(self) -> bool:
        return all(offset + size <= shard.stat().st_size for shard, offset, size, _ in self._places.values())

    def final_norm(self) -> Array | None:
        name = "output_norm.weight" if "output_norm.weight" in self._places else "token_embd_norm.weight"  # as in LFM2
        return self.read(name)

    def read(self, name: str) -> Array | None:
        """As flat float32, or None if the model has no such tensor."""
        if name not in self._places:
            return None
        shard, offset, size, kind = self._places[name]
        return as_numbers(np.fromfile(shard, np.uint8, size, offset=offset), kind)


@cache
def type_traits(kind: int) -> _TypeTraits:
    return function("ggml_get_type_traits", ctypes.POINTER(_TypeTraits), c_int)(kind).contents


def as_numbers(raw: Array, kind: int) -> Array:
    """A new flat array of float32 or of integers, from the bytes of one of ggml's types."""
    if kind == F32 or kind in INTEGERS:
        return raw.view(INTEGERS.get(kind, np.float32)).copy()
    traits = type_traits(kind)
    values = np.empty(len(raw) // traits.block_bytes * traits.block_values, np.float32)
    traits.to_float(raw.ctypes.data, values.ctypes.data, len(values))
    return values


def as_bytes(matrix: Array, kind: int) -> Array:
    """The reverse of `as_numbers`, for a contiguous float32 matrix."""
    traits = type_traits(kind)
    if function("ggml_quantize_requires_imatrix", c_bool, c_int)(kind):
        raise Error(f"A {traits.name.decode()} matrix cannot be written again. Use a model of 3 bits or more.")
    raw = np.empty(matrix.size // traits.block_values * traits.block_bytes, np.uint8)
    quantize = function("ggml_quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
    quantize(kind, matrix.ctypes.data, raw.ctypes.data, 0, *matrix.shape, None)
    return raw
