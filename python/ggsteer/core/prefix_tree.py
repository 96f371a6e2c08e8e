"""Token sequences laid out so that each distinct prefix is one row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count, pairwise, starmap
from operator import ne
from typing import Any

import numpy as np

from ggsteer_convert import Array

from .prompts import Tokens


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return next(compress(count(), map(ne, first, second, strict=False)), min(len(first), len(second)))


@dataclass(frozen=True)
class TreeBatch:
    """Neighbouring paths of a tree, and the rows that they add. Every row comes after its ancestors."""

    first_row: int
    kept: list[int]  # for each path, how many tokens it shares with the last path of the batch before
    tokens: list[int]
    positions: list[int]
    first_path: list[int]  # for each row, the range of this batch's paths that run through it
    path_count: list[int]


class PrefixTree:
    def __init__(self, texts: Sequence[Tokens], share: bool = True) -> None:
        self.shares = share
        # Texts that repeat are usually one object, which spares hashing each of them.
        distinct = {id(tokens): tokens for tokens in texts}
        keys = {key: tuple(tokens) for key, tokens in distinct.items()}
        self.paths = sorted(set(keys.values()))
        place = {path: index for index, path in enumerate(self.paths)}
        place_of_object = {key: place[path] for key, path in keys.items()}
        self.path_of_text = np.array([place_of_object[id(tokens)] for tokens in texts], np.intp)
        self.shared = [0, *starmap(common_length, pairwise(self.paths))] if share else [0] * len(self.paths)
        self.starts = [0, *accumulate(len(path) - shared for path, shared in zip(self.paths, self.shared, strict=True))]
        self.size = self.starts[-1]

    def rows(self, texts: Array, positions: Array) -> Array:
        """The row of each (text, position)."""
        shared = np.array(self.shared)
        branches_from = np.zeros(len(self.paths), np.intp)
        open_paths: list[int] = []
        for path, depth in enumerate(self.shared):
            while open_paths and self.shared[open_paths[-1]] >= depth:
                open_paths.pop()
            branches_from[path] = open_paths[-1] if open_paths else 0
            open_paths.append(path)
        owners = self.path_of_text[texts]
        while (inherited := positions < shared[owners]).any():
            owners = np.where(inherited, branches_from[owners], owners)
        return np.array(self.starts)[owners] + positions - shared[owners]

    def batches(self, most_rows: int, most_paths: int) -> Iterator[TreeBatch]:
        """A batch has more than `most_rows` only when one path needs them."""
        start = 0
        while start < len(self.paths):
            stop = start + 1
            limit = min(len(self.paths), start + most_paths)
            while stop < limit and self.starts[stop + 1] - self.starts[start] <= most_rows:
                stop += 1
            yield self._batch(start, stop)
            start = stop

    def _batch(self, start: int, stop: int) -> TreeBatch:
        batch = TreeBatch(self.starts[start], list(accumulate(self.shared[start:stop], min)), [], [], [], [])
        open_rows: list[int] = []
        for index in range(stop - start):
            path, shared = self.paths[start + index], self.shared[start + index]
            while open_rows and batch.positions[open_rows[-1]] >= shared:
                row = open_rows.pop()
                batch.path_count[row] = index - batch.first_path[row]
            added = len(path) - shared
            open_rows.extend(range(len(batch.tokens), len(batch.tokens) + added))
            batch.tokens.extend(path[shared:])
            batch.positions.extend(range(shared, len(path)))
            batch.first_path.extend([index] * added)
            batch.path_count.extend([stop - start - index] * added)
        return batch
