"""Reading activations through the tap, in a context of its own so that chats keep their cache."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ggsteer_convert import Array

from ..backend import Links
from ..errors import Error
from ..prefix_tree import PrefixTree, Wave
from ..tokenizer import Tokens
from .batch import MOST_SEQUENCES, Doses, Rows
from .context import PASS_ROWS, Collection, Context, Link
from .turns import Turns
from .weights import Weights


class Capturer:
    """Does one capture at a time, which its caller sees to, and takes a turn on the model for each pass."""

    def __init__(self, weights: Weights, threads: int, turns: Turns) -> None:
        self._turns = turns
        self._weights = weights
        self._threads = threads
        self.context: Context | None = None

    def close(self) -> None:
        if self.context:
            with self._turns:
                self.context.close()
        self.context = None

    @property
    def regroups(self) -> bool:
        return (self.context or self._empty_context(0)).regroups

    def collect(
        self, tree: PrefixTree, links: Links, layers: list[int], sums: Array, advance: Callable[[int], object]
    ) -> None:
        context = self._empty_context(max(map(len, tree.paths)) + PASS_ROWS)
        last_path = 0
        for wave in tree.waves(PASS_ROWS, 1 if context.regroups else context.sequences - 1):
            _carry_over(context, wave, last_path)
            last_path = len(wave.kept) - 1
            for part in self._slices(len(wave.tokens)):
                rows = Rows.of(wave, part)
                reads = _as_list(links.within(wave.first_row + part.start, len(rows.tokens)))
                self._evaluate(context, rows, Collection(layers, sums, reads))
                advance(len(rows.tokens))

    def trace(self, tokens: Tokens, doses: list[Doses], layers: list[int]) -> Iterator[Array]:
        """Every token's activations, [tokens, layers, width], a pass at a time."""
        context = self._empty_context(len(tokens))
        for part in self._slices(len(tokens)):
            rows = Rows().add(tokens[part], part.start, 0)
            rows.doses = doses[part]
            hidden = np.zeros((len(rows.tokens), len(layers), self._weights.shape.width), np.float32)
            self._evaluate(context, rows, Collection(layers, hidden, [(row, row, 1.0) for row in range(len(hidden))]))
            if not np.isfinite(hidden.sum()):
                raise Error("The model's activations overflowed or became NaN. If it is steered, lower the strength.")
            yield hidden

    def residual_shift(self, texts: Sequence[Tokens], starts: Sequence[int], goal: Array, layers: list[int]) -> Array:
        """The vector [layers, width] that moves the texts' mean activation, from `starts` on, to `goal`.

        Each layer's part is added before the next block runs, so deeper layers fit only what is left over.
        The texts must fit one pass.
        """
        context = self._empty_context(PASS_ROWS)
        tree = PrefixTree(texts, not context.regroups)
        (wave,) = tree.waves(PASS_ROWS, context.sequences)
        read = np.concatenate(
            [tree.rows(np.array(text), np.arange(start, len(texts[text]))) for text, start in enumerate(starts)]
        )
        sums = np.array(goal[None], np.float32)
        reads = [(row, 0, -1 / len(read)) for row in read.tolist()]
        feedback = [(row, 0, 1.0) for row in range(tree.size)]
        self._evaluate(context, Rows.of(wave), Collection(layers, sums, reads, feedback))
        return sums[0]

    def contrast(self, positive: Tokens, negative: Tokens, last: int, strength: float, layers: list[int]) -> Array:
        """RepE's contrast vectors for the `last` positions, [last, layers, width]; both sides are steered by them."""
        cells = len(positive) + len(negative)
        if not self.regroups:
            return self._contrast(self._empty_context(cells), positive, negative, last, strength, layers)
        with self._turns:  # a capture context would give each recurrent sequence a pass of its own
            context = Context(self._weights, cells, 2, self._threads)
        try:
            return self._contrast(context, positive, negative, last, strength, layers)
        finally:
            with self._turns:
                context.close()

    def _contrast(
        self, context: Context, positive: Tokens, negative: Tokens, last: int, strength: float, layers: list[int]
    ) -> Array:
        tails = Rows()
        for sequence, tokens in enumerate([positive, negative]):
            split = len(tokens) - last
            for part in self._slices(split):
                self._evaluate(context, Rows().add(tokens[part], part.start, sequence))
            tails.add(tokens[split:], split, sequence)
        sums = np.zeros((last, len(layers), context.weights.shape.width), np.float32)
        reads = [(row, row % last, strength if row < last else -strength) for row in range(2 * last)]
        feedback = [(row, row % last, 1.0) for row in range(2 * last)]
        self._evaluate(context, tails, Collection(layers, sums, reads, feedback))
        return sums

    def _slices(self, length: int) -> Iterator[slice]:
        start = 0
        while start < length:
            stop = min(length, start + self._turns.slice_rows)
            yield slice(start, stop)
            start = stop

    def _evaluate(self, context: Context, rows: Rows, collection: Collection | None = None) -> None:
        with self._turns:
            start = time.perf_counter()
            if not context.evaluate(rows, collection):
                raise Error(f"llama.cpp found no room for the texts in {context.cells:,} cells.")
            self._turns.took(len(rows.tokens), time.perf_counter() - start)

    def _empty_context(self, cells: int) -> Context:
        with self._turns:
            if self.context is None or self.context.cells < cells:
                self.close()
                sequences = 2 if self._weights.is_recurrent else MOST_SEQUENCES
                rounded = max(2, -(-cells // PASS_ROWS)) * PASS_ROWS
                self.context = Context(self._weights, rounded, sequences, self._threads, for_capture=True)
            else:
                self.context.clear(wipe=True)
        return self.context


def _carry_over(context: Context, wave: Wave, last_path: int) -> None:
    """Leaves in the cache only the prefix that the wave shares with the one before."""
    if not wave.kept[0]:
        context.clear()
        return
    spare = context.sequences - 1
    context.truncate(spare, 0)
    context.share(last_path, spare, wave.kept[0])
    context.keep_only(spare)
    for path, kept in enumerate(wave.kept):
        if kept:
            context.share(spare, path, kept)


def _as_list(links: Links) -> list[Link]:
    return list(zip(links.row.tolist(), links.target.tolist(), links.weight.tolist(), strict=True))
