"""Quantized rows to floats, by ggml's own code and on all of the cores."""

import ctypes
import threading
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

from ..native import function
from ..tensors import F32, type_traits
from .parsing import GgmlTensor

_CONTEXT_BYTES = 4096 + 2**20  # for a graph of one node, and the threads' scratch rows
_CACHED_VALUES = 2**19  # stay in the processor's cache until they are rounded
_this_thread = threading.local()


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def unpack(rows: Tensor, kind: int, dtype: torch.dtype) -> Tensor:
    """[rows, bytes] to [rows, values], valid until this thread's next call: fresh memory would cost page faults."""
    traits = type_traits(kind)
    width = rows.shape[1] // traits.block_bytes * traits.block_values
    result = _buffer("result", len(rows), width, dtype)
    if dtype == torch.float32:
        return _to_float(rows, kind, result)
    count = max(1, _CACHED_VALUES // width)
    for packed, unpacked in zip(rows.split(count), result.split(count), strict=True):
        unpacked.copy_(_to_float(packed, kind, _buffer("scratch", len(packed), width, torch.float32)))
    return result


def _buffer(name: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
    size, buffers = rows * width * dtype.itemsize, vars(_this_thread)
    if len(buffers.get(name, ())) < size:
        with torch.inference_mode(False):  # or it could not be written outside that mode
            buffers[name] = torch.empty(size, dtype=torch.uint8)
    return buffers[name][:size].view(dtype).view(rows, width)


def _to_float(rows: Tensor, kind: int, values: Tensor) -> Tensor:
    """ggml's threads are OpenMP's, as PyTorch's are, so the two do not compete."""
    ggml, rows = _ggml(), rows.contiguous()
    context = ggml.init(_InitParams(_CONTEXT_BYTES, None, True))
    try:
        packed, unpacked = (ggml.tensor(context, each, values.shape[1], len(values)) for each in (kind, F32))
        GgmlTensor.from_address(packed).data = rows.data_ptr()
        GgmlTensor.from_address(unpacked).data = values.data_ptr()
        graph = ggml.graph(context, 4, False)
        ggml.expand(graph, ggml.copy(context, packed, unpacked))
        ggml.compute(context, graph, torch.get_num_threads())
    finally:
        ggml.free(context)
    return values


@cache
def _ggml() -> SimpleNamespace:
    return SimpleNamespace(
        init=function("ggml_init", c_void_p, _InitParams),
        free=function("ggml_free", None, c_void_p),
        tensor=function("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64),
        copy=function("ggml_cpy", c_void_p, c_void_p, c_void_p, c_void_p),
        graph=function("ggml_new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool),
        expand=function("ggml_build_forward_expand", None, c_void_p, c_void_p),
        compute=function("ggml_graph_compute_with_ctx", c_int, c_void_p, c_void_p, c_int),
    )
