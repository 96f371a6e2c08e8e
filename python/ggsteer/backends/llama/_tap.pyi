"""The C++ tap. Its contract is in cpp/core/tap.h."""

import enum
from collections.abc import Callable, Mapping, Sequence

from ggsteer_convert import Array

MARK: float

def install_log(address: Callable[[str], int]) -> None: ...
def hold_log() -> None: ...
def release_log() -> bytes: ...
def sample_head(apply: int, sampler: int, logits: Array, top_k: int) -> int: ...

class Ggml:
    def __init__(self, address: Callable[[str], int]) -> None: ...

class Projection:
    def __init__(self, block: int, direction: Array, bias: float) -> None: ...

class Operator(enum.Enum):
    add = 0
    piecewise = 1
    confine = 2

class Term:
    def __init__(
        self,
        operator: Operator,
        edits: Mapping[int, tuple[Array, float, float]],
        keep_norm: bool,
        gate: Projection | None,
    ) -> None: ...

class Block:
    adds_vector: bool

class Layout:
    blocks: list[Block]
    keeps_rows: bool
    selects_outputs: bool

class Tap:
    callback: int
    address: int
    layout: Layout
    add_in_graph: bool
    bytes_fetched: int
    def __init__(self, ggml: Ggml, blocks: int, width: int) -> None: ...
    def begin_inspection(self) -> None: ...
    def begin(
        self,
        terms: Sequence[Sequence[tuple[Term, float]]],
        projections: Sequence[Sequence[Projection]],
        outputs: Sequence[bool],
    ) -> None: ...
    def collect(
        self,
        blocks: Sequence[int],
        sums: Array,
        reads: Sequence[tuple[int, int, float]],
        feedback: Sequence[tuple[int, int, float]],
        stop_early: bool,
    ) -> None: ...
    def end(self) -> None: ...
    def readings(self, row: int) -> list[float]: ...
    def open_gates(self, row: int) -> list[bool]: ...
