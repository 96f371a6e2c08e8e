"""Letting llama.cpp build its graph for a batch, and noting it down in place of computing it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from typing import Any

import llama_cpp
import numpy as np

from ....core.errors import Error
from ..batch import Batch, Rows
from ..context import set_native_vector
from ..native import Quiet
from ..weights import Weights
from .nodes import Graph
from .parsing import PLACEHOLDER, GgmlTensor, parse

_COMPUTE = 16  # GGML_TENSOR_FLAG_COMPUTE. A node without it is a branch not taken, which every back end skips.


def record(weights: Weights, rows: Rows) -> Graph | None:
    """None if llama.cpp does not keep these rows in one graph. The weights must be loaded `as_stored`."""
    # In the main thread, Ctrl-C would be raised inside the callback, where ctypes swallows it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_record, weights, rows).result()


def _record(weights: Weights, rows: Rows) -> Graph | None:
    addresses: list[int] = []

    def note(address: int, asking: bool, user: c_void_p) -> bool:
        tensor = GgmlTensor.from_address(address)
        if tensor.flags & _COMPUTE:
            tensor.flags &= ~_COMPUTE  # with nothing computed, the inputs stay as they were set
            addresses.append(address)
        return False

    callback = llama_cpp.ggml_backend_sched_eval_callback(note)
    context = _context(weights, rows, callback)
    try:
        weights.adapters.apply(context)
        placeholders = np.full((weights.info.blocks, weights.info.width), PLACEHOLDER)
        placeholders[:, 1] = np.arange(len(placeholders))
        set_native_vector(context, placeholders)
        is_whole = Batch(len(rows.tokens)).decode(context, rows) and _is_one_graph(context, addresses)
        return parse(addresses) if is_whole else None
    finally:
        with Quiet():
            llama_cpp.llama_free(context)


def _is_one_graph(context: Any, addresses: Sequence[int]) -> bool:
    """A second graph is the first used again, or is built in its memory."""
    return not llama_cpp.llama_perf_context(context).n_reused and len(set(addresses)) == len(addresses)


def _context(weights: Weights, rows: Rows, callback: Any) -> Any:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = max(len(rows.tokens), 32)
    params.n_seq_max = max(rows.sequence) + 1
    params.n_outputs_max = max(sum(rows.outputs), params.n_seq_max)
    params.n_threads = params.n_threads_batch = 1
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    params.kv_unified = params.swa_full = True
    params.op_offload = params.offload_kqv = False
    params.cb_eval = callback
    with Quiet() as log:
        context = llama_cpp.llama_init_from_model(weights.pointer, params)
    if not context:
        raise Error(f"llama.cpp cannot build its graph for {len(rows.tokens):,} tokens: {log.reason}.")
    return context
