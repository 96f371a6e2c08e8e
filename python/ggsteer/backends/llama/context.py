"""A llama.cpp context with the tap in it. It evaluates one pass of rows at a time."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import llama_cpp
import numpy as np

from ggsteer_convert import Array

from ...core.errors import Error
from . import _tap
from .batch import Batch, Rows
from .native import Quiet, ggml
from .placement import PASS_ROWS
from .weights import Weights

_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

type Link = tuple[int, int, float]  # row, target, weight


@dataclass(frozen=True)
class Collection:
    """Sums of rows for the tap to take; see cpp/core/tap.h."""

    layers: list[int]
    sums: Array
    reads: list[Link]
    feedback: list[Link] = field(default_factory=list)


class Context:
    def __init__(self, weights: Weights, cells: int, sequences: int, threads: int, for_capture: bool = False) -> None:
        """A context `for_capture` has no logits, and keeps every row up to the last block."""
        self.weights = weights
        self.cells = cells
        self.sequences = sequences
        self.tap = _tap.Tap(ggml(), weights.info.blocks, weights.info.width)
        self.rows_evaluated = 0
        self._logits: dict[int, Array] = {}
        params = weights.placement.context_params(cells, sequences)
        params.n_threads = params.n_threads_batch = threads
        params.cb_eval = ctypes.cast(self.tap.callback, llama_cpp.ggml_backend_sched_eval_callback)
        params.cb_eval_user_data = self.tap.address
        params.swa_full = for_capture  # so that the prefixes that texts share survive
        # Where its embeddings are not one row wide, llama.cpp may read past their end.
        if for_capture and llama_cpp.llama_model_n_embd_out(weights.pointer) == weights.info.width:
            params.embeddings = True
            params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_LAST  # a pooled context skips the unembedding
        with Quiet() as log:
            self.pointer = llama_cpp.llama_init_from_model(weights.pointer, params)
        if not self.pointer:
            raise Error(f"llama.cpp cannot make a context of {cells:,} tokens: {log.reason}. Try a smaller -c.")
        self.address: int = ctypes.cast(self.pointer, ctypes.c_void_p).value or 0
        self._free = weakref.finalize(self, _free, self.pointer, self.tap, weights)
        self._memory = llama_cpp.llama_get_memory(self.pointer)
        if not self._memory or llama_cpp.llama_model_has_encoder(weights.pointer):
            raise self.unsupported("it is not a decoder-only language model")
        # Skipped blocks leave garbage, which experts on another device would take for their numbers.
        self._may_stop_early = not (weights.on_device and weights.field("{}.expert_count"))
        self._batch = Batch(PASS_ROWS)
        weights.adapters.apply(self.pointer)
        self._inspect_graph()
        if for_capture:
            self.tap.add_in_graph = False  # the rows come to the host anyway
        elif weights.on_device:
            self._try_adding_in_graph()

    def close(self) -> None:
        self._free()
        del self.tap  # its operands hold device memory

    def unsupported(self, reason: object) -> Error:
        return Error(f"The {self.weights.info.architecture!r} architecture cannot be steered or read so: {reason}.")

    def evaluate(self, rows: Rows, collection: Collection | None = None) -> bool:
        """False if the cache has no room. Where `regroups` is set, the rows must be equally many of each sequence,
        in order, with no gap between the sequences' numbers."""
        if not self._selects_outputs:
            rows = replace(rows, outputs=[True] * len(rows.tokens))
        self.tap.begin(rows.terms, rows.projections, rows.outputs)
        if collection:
            self.tap.collect(
                collection.layers, collection.sums, collection.reads, collection.feedback, self._may_stop_early
            )
        if not self._batch.decode(self.pointer, rows):
            return False
        try:
            self.tap.end()
        except RuntimeError as fault:
            raise self.unsupported(fault) from fault
        self.rows_evaluated += len(rows.tokens)
        return True

    @contextmanager
    def aborting_if(self, condition: Callable[[], bool]) -> Iterator[None]:
        """Only the CPU asks, after each node."""
        callback = llama_cpp.ggml_abort_callback(lambda user: condition())
        llama_cpp.llama_set_abort_callback(self.pointer, callback, None)
        try:
            yield
        finally:
            llama_cpp.llama_set_abort_callback(self.pointer, llama_cpp.ggml_abort_callback(), None)

    def logits(self, row: int) -> Array:
        """Valid until the next pass."""
        start = ctypes.addressof(llama_cpp.llama_get_logits_ith(self.pointer, row).contents)
        if start not in self._logits:  # llama.cpp uses the same few buffers again and again
            values = (ctypes.c_float * self.weights.vocabulary_size).from_address(start)
            self._logits[start] = np.frombuffer(memoryview(values), np.float32)
        return self._logits[start]

    def clear(self, wipe: bool = False) -> None:
        """`wipe` also overwrites the values, since a NaN spreads even from a masked cell."""
        llama_cpp.llama_memory_clear(self._memory, wipe)

    def truncate(self, sequence: int, length: int) -> bool:
        return llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def can_resume(self, sequence: int, length: int) -> bool:
        """llama.cpp reuses the cells that have left a sliding window, which a shorter prefix would need."""
        window = self.weights.window
        return not window or llama_cpp.llama_memory_seq_pos_min(self._memory, sequence) <= max(0, length - window)

    def checkpoint(self, sequence: int) -> Any:
        """The part of a sequence's cache that cannot be cut short: a recurrent state, or a sliding window."""
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size_ext(self.pointer, sequence, _PARTIAL))()
        llama_cpp.llama_state_seq_get_data_ext(self.pointer, state, len(state), sequence, _PARTIAL)
        return state

    def restore(self, sequence: int, state: Any, length: int) -> bool:
        """Takes a sequence back to a checkpoint of its first `length` tokens."""
        with Quiet():
            read = llama_cpp.llama_state_seq_set_data_ext(self.pointer, state, len(state), sequence, _PARTIAL)
        return read == len(state) and self.truncate(sequence, length)

    def share(self, source: int, destination: int, length: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, destination, 0, length)

    def keep_only(self, sequence: int) -> None:
        llama_cpp.llama_memory_seq_keep(self._memory, sequence)

    def _inspect_graph(self) -> None:
        """Looks at where the graph shows each block, and at whether it keeps unequal sequences in one pass."""
        marks = np.zeros((self.weights.info.blocks, self.weights.info.width), np.float32)
        marks[:, 0], marks[:, 1] = _tap.MARK, _tap.MARK * np.arange(len(marks))
        set_native_vector(self.pointer, marks)
        unequal, alone = Rows().add([0, 0], 0, 0).add([0], 0, 1), Rows().add([0, 0, 0], 0, 0)
        for rows in [alone] if self.weights.is_recurrent else [unequal, alone]:
            self.tap.begin_inspection()
            self._batch.decode(self.pointer, rows)
            self.clear()
            if (layout := self.tap.layout).keeps_rows:
                break
        self.regroups = rows is alone
        self.native_layers = [block for block, seen in enumerate(layout.blocks) if seen.adds_vector]
        self._selects_outputs = layout.selects_outputs

    def _try_adding_in_graph(self) -> None:
        """A device's kernels might ignore the operand that the tap swaps in. Then edit copies of the rows instead."""
        info = self.weights.info
        direction = np.random.default_rng(0).standard_normal(info.width, np.float32)
        edits = dict.fromkeys(self.native_layers, (direction, 0.0, 0.0))
        term = _tap.Term(_tap.Operator.add, edits, False, None)
        rows = Rows().add([0], 0, 0, ((term, 10.0),)).add([0], 0, 1, ((term, -10.0),))
        results = []
        for self.tap.add_in_graph in (False, True):
            try:
                self.evaluate(rows)
            except Error:
                self.tap.add_in_graph = True  # the rows cannot be copied, so this is the only way
                return
            finally:
                self.clear(wipe=True)
            results.append(np.stack([self.logits(0), self.logits(1)]))
        copied, added = results
        self.tap.add_in_graph = bool(np.linalg.norm(added - copied) <= 0.1 * np.linalg.norm(copied[0] - copied[1]))


def set_native_vector(context: Any, directions: Array | None) -> None:
    """llama.cpp's own control vector, from [blocks, width]. It cannot steer block 0."""
    if directions is None:
        llama_cpp.llama_set_adapter_cvec(context, None, 0, 0, -1, -1)
        return
    blocks, width = directions.shape
    values = directions[1:].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    with Quiet() as log:
        failed = llama_cpp.llama_set_adapter_cvec(context, values, (blocks - 1) * width, width, 1, blocks - 1)
    if failed:
        raise Error(f"llama.cpp refused the control vector: {log.reason}.")


def _free(pointer: Any, *still_needed: object) -> None:
    with Quiet():
        llama_cpp.llama_free(pointer)
