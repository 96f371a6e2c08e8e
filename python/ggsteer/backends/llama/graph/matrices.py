"""A model's weights as PyTorch operands. They stay quantized in the mapped file, and are unpacked a slab at a time."""

import ctypes
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
lazy from transformers.integrations.gguf import dequant

from ggsteer_convert import Array

from ...torch_devices import fastest_dtype, free_memory
from ..tensors import BF16, F16, F32, INTEGERS, as_numbers, type_traits
from .nodes import Stored
from .unpacking import unpack

_FLOATS = {F32: torch.float32, F16: torch.float16, BF16: torch.bfloat16}
_HOST_SLAB = 2**23  # values
_DEVICE_SLAB = 2**26
_MOST_KEPT_ON_HOST = 1.4 * 2**30  # bytes
_MOST_KEPT_WHOLE = 2**20  # values of a weight that is no matrix


class Matrices:
    """Where all of `weights` fit unpacked, they are kept so. Else a GPU keeps as many as it can of them packed."""

    def __init__(self, weights: Sequence[Stored], device: torch.device, mapping: object) -> None:
        self._mapping = mapping  # of the file, which a backward pass needs after all else has been let go
        self._device = device
        self._fastest = fastest_dtype(device)
        self._slab = _HOST_SLAB if device.type == "cpu" else _DEVICE_SLAB
        free = free_memory(device)
        self._room = min(_MOST_KEPT_ON_HOST, free / 3) if device.type == "cpu" else max(free / 2, free - 4 * 2**30)
        unpacked = sum(math.prod(each.shape) * self.dtype(each).itemsize for each in set(weights))
        self.keeps_unpacked = unpacked <= self._room
        self.rounds = any(self.dtype(each) == torch.bfloat16 for each in weights)
        self._kept: dict[Stored, list[Tensor]] = {}
        self._packed: dict[Stored, Tensor] = {}
        self._whole: dict[Stored, Tensor] = {}

    def dtype(self, weight: Stored) -> torch.dtype:
        return torch.float32 if weight.is_exact else self._fastest

    def times(self, matrix: Stored, x: Tensor) -> Tensor:
        """x @ matrix.T, in the matrix's `dtype`."""
        x = x.to(self.dtype(matrix))
        parts = [torch.nn.functional.linear(x, slab) for slab in self._slabs(matrix)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def transposed_times(self, matrix: Stored, x: Tensor) -> Tensor:
        """x @ matrix, in float32."""
        total, start, x = None, 0, x.to(self.dtype(matrix))
        for slab in self._slabs(matrix):
            part = x[:, start : start + len(slab)] @ slab
            total = part.float() if total is None else total.add_(part)
            start += len(slab)
        assert total is not None
        return total

    def rows(self, table: Stored, indices: Tensor) -> Tensor:
        return self._on_device(_bytes(table)[0, 0][indices.cpu().numpy()], table.kind)

    def whole(self, weight: Stored) -> Tensor:
        if weight in self._whole:
            return self._whole[weight]
        values = self._on_device(_bytes(weight), weight.kind)
        if values.numel() <= _MOST_KEPT_WHOLE:
            self._whole[weight] = values
        return values

    def _on_device(self, rows: Array, kind: int) -> Tensor:
        numbers = as_numbers(rows.flatten(), kind).reshape(*rows.shape[:-1], -1)
        return torch.from_numpy(numbers).to(self._device, torch.int64 if kind in INTEGERS else torch.float32)

    def _slabs(self, matrix: Stored) -> Iterable[Tensor]:
        if not self.keeps_unpacked:
            return self._unpacked(matrix)
        if matrix not in self._kept:
            self._kept[matrix] = [slab if matrix.kind in _FLOATS else slab.clone() for slab in self._unpacked(matrix)]
        return self._kept[matrix]

    def _unpacked(self, matrix: Stored) -> Iterator[Tensor]:
        rows, dtype = self._packed_rows(matrix), self.dtype(matrix)
        for slab in rows.tensor_split(math.ceil(math.prod(matrix.shape) / self._slab)):
            if matrix.kind in _FLOATS:
                yield slab.view(_FLOATS[matrix.kind]).to(self._device, dtype)
            elif self._unpacks_on_device(matrix):
                yield dequant.dequantize(slab.to(self._device), matrix.kind, dtype).reshape(len(slab), -1)
            else:
                yield unpack(slab, matrix.kind, dtype).to(self._device)

    def _unpacks_on_device(self, matrix: Stored) -> bool:
        return self._device.type != "cpu" and (matrix.kind in _FLOATS or matrix.kind in dequant.GGML_BLOCK)

    def _packed_rows(self, matrix: Stored) -> Tensor:
        if matrix in self._packed:
            return self._packed[matrix]
        rows = torch.from_numpy(_bytes(matrix)[0, 0])
        if not self.keeps_unpacked and self._unpacks_on_device(matrix) and rows.numel() <= self._room:
            self._room -= rows.numel()
            rows = self._packed[matrix] = rows.to(self._device)
        return rows


def matrix_of(stack: Stored, index: int) -> Stored:
    """One of the matrices along the two outer axes, such as one expert's."""
    outer, inner = divmod(index, stack.shape[1])
    address = stack.address + outer * stack.strides[0] + inner * stack.strides[1]
    return replace(stack, address=address, shape=(1, 1, *stack.shape[2:]))


def _bytes(weight: Stored) -> Array:
    """A view of the mapped file, with the bytes of each row along its last axis."""
    traits = type_traits(weight.kind)
    shape = (*weight.shape[:3], weight.shape[3] // traits.block_values * traits.block_bytes)
    strides = (*weight.strides, 1)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, np.uint8, (ctypes.c_uint8 * span).from_address(weight.address), 0, strides)
