"""Rows of tokens, and the llama.cpp batch that carries them."""

import ctypes
from collections.abc import Iterable
from ctypes import c_int8, c_int32, c_void_p
from dataclasses import dataclass, field
from typing import Any

import llama_cpp
import numpy as np

from ...core.errors import Error
from ...core.prefix_tree import TreeBatch
from . import _tap
from .native import Quiet

MOST_SEQUENCES = 256  # llama.cpp's limit
_NO_ROOM, _ABORTED = 1, 2

type ScaledTerms = tuple[tuple[_tap.Term, float], ...]


class Aborted(Exception):
    """The pass was broken off, and llama.cpp has taken its rows out of the cache again."""


@dataclass
class Rows:
    """One entry in each list for each row. A row belongs to `sequence_count` sequences, from `sequence` up."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    sequence: list[int] = field(default_factory=list)
    sequence_count: list[int] = field(default_factory=list)
    outputs: list[bool] = field(default_factory=list)
    terms: list[ScaledTerms] = field(default_factory=list)
    projections: list[list[_tap.Projection]] = field(default_factory=list)

    @classmethod
    def of(cls, batch: TreeBatch, part: slice = slice(None)) -> Rows:
        """Rows of a prefix tree, all outputs and unsteered."""
        tokens = batch.tokens[part]
        count = len(tokens)
        paths = batch.first_path[part], batch.path_count[part]
        return cls(tokens, batch.positions[part], *paths, [True] * count, [()] * count, [[]] * count)

    def add(self, tokens: Iterable[int], start: int, sequence: int, terms: ScaledTerms = ()) -> Rows:
        """Consecutive tokens of one sequence, all outputs."""
        for position, token in enumerate(tokens, start):
            self.tokens.append(token)
            self.positions.append(position)
            self.sequence.append(sequence)
            self.sequence_count.append(1)
            self.outputs.append(True)
            self.terms.append(terms)
            self.projections.append([])
        return self


class Batch:
    def __init__(self, most_rows: int) -> None:
        self._sequence_ids = np.arange(MOST_SEQUENCES, dtype=np.int32)
        self._first_id = self._sequence_ids.ctypes.data
        self._batch = llama_cpp.llama_batch()
        types: dict[str, Any] = {
            "token": c_int32,
            "pos": c_int32,
            "n_seq_id": c_int32,
            "seq_id": c_void_p,
            "logits": c_int8,
        }
        self._columns: dict[str, Any] = {name: (kind * most_rows)() for name, kind in types.items()}
        for name, column in self._columns.items():
            setattr(self._batch, name, ctypes.cast(column, type(getattr(self._batch, name))))

    def decode(self, context: Any, rows: Rows) -> bool:
        """False if the cache has no room."""
        count = self._batch.n_tokens = len(rows.tokens)
        self._columns["token"][:count] = rows.tokens
        self._columns["pos"][:count] = rows.positions
        self._columns["n_seq_id"][:count] = rows.sequence_count
        self._columns["seq_id"][:count] = [self._first_id + 4 * sequence for sequence in rows.sequence]
        self._columns["logits"][:count] = rows.outputs
        with Quiet() as log:
            status = llama_cpp.llama_decode(context, self._batch)
        if status == _ABORTED:
            raise Aborted
        if status not in (0, _NO_ROOM):
            raise Error(f"llama.cpp failed to evaluate a batch: {log.reason}.")
        return bool(status == 0)
