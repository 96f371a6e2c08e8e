"""A recorded graph, in which no value is ever overwritten.

Shapes and strides always have four entries and run from the outermost axis, so they are ggml's `ne` and `nb` reversed.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ggsteer_convert import Array

from ..tensors import F16, F32


@dataclass(frozen=True)
class Window:
    """Where a view lies in its contiguous source, in elements."""

    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Stored:
    """A weight where llama.cpp mapped it. Each row is contiguous, and `strides` are the other axes', in bytes."""

    name: str
    kind: int  # ggml's type
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def is_exact(self) -> bool:
        """Whether bfloat16 would round its products by more than the file's own type has."""
        return self.kind in (F32, F16)


@dataclass(eq=False, slots=True)
class Node:
    """One of ggml's operations, or one of these, each with its `detail`:

    WEIGHT     Stored
    CONSTANT   an array, or None for zeros
    PARAMETER  what the caller supplies: an adapter's tensor, by name, or a direction, by its block's number
    VIEW       the Window of the source that it shows
    WRITE      the Window of the first source that the second replaces
    BLOCK      nothing. It is a block's output: the first source, plus the direction if there is one
    """

    op: str
    shape: tuple[int, ...]
    sources: list[Node | None] = field(default_factory=list)
    detail: Any = None
    is_integer: bool = False
    op_params: bytes = b""

    @property
    def ints(self) -> list[int]:
        return np.frombuffer(self.op_params, np.int32).tolist()

    @property
    def floats(self) -> list[float]:
        values: Array = np.frombuffer(self.op_params, np.float32)
        return values.tolist()


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]  # each after its sources
    logits: Node
    blocks: dict[int, Node]  # their outputs

    def needed_for(self, results: Iterable[Node], known: Collection[Node] = ()) -> list[Node]:
        """Without those whose values are `known`, and what only they need."""
        needed: set[Node | None] = set(results)
        for node in reversed(self.nodes):
            if node in needed and node not in known:
                needed.update(node.sources)
        return [node for node in self.nodes if node in needed and node not in known]
