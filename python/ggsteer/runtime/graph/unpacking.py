"""Quantized rows to float32, by ggml's own code and on all of the cores."""

import ctypes
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

import torch
from torch import Tensor

from ..native import function
from ..tensors import F32, type_traits
from .parsing import GgmlTensor

_CONTEXT_BYTES = 4096 + 2**20  # for a graph of one node, and the threads' scratch rows


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def unpack(rows: Tensor, kind: int) -> Tensor:
    """[rows, bytes] to [rows, values]. ggml's threads are OpenMP's, as PyTorch's are, so the two never compete."""
    ggml, traits, rows = _ggml(), type_traits(kind), rows.contiguous()
    values = torch.empty(len(rows), rows.shape[1] // traits.block_bytes * traits.block_values)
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
