"""Reading activations through the tap, in a context of its own so that chats keep their cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np

from ggsteer_convert import Array

from ..backend import Links
from ..errors import Error
from ..prefix_tree import PrefixTree, Wave
from ..tokenizer import Tokens
from .batch import MOST_SEQUENCES, Doses, Rows
from .context import PASS_ROWS, Collection, Context, Link
from .weights import Weights


class Capturer:
    def __init__(self, weights: Weights, threads: int) -> None:
        self._weights = weights
        self._threads = threads
        self.context: Context | None = None

    def close(self) -> None:
        if self.context:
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
            for start in range(0, len(wave.tokens), PASS_ROWS):
                rows = Rows.of(wave, slice(start, start + PASS_ROWS))
                reads = _as_list(links.within(wave.first_row + start, len(rows.tokens)))
                _evaluate(context, rows, Collection(layers, sums, reads))
                advance(len(rows.tokens))

    def trace(self, tokens: Tokens, doses: list[Doses], layers: list[int]) -> Iterator[Array]:
        """Every token's activations, [tokens, layers, width], a pass at a time."""
        context = self._empty_context(len(tokens))
        for start in range(0, len(tokens), PASS_ROWS):
            rows = Rows().add(tokens[start : start + PASS_ROWS], start, 0)
            rows.doses = doses[start : start + PASS_ROWS]
            hidden = np.zeros((len(rows.tokens), len(layers), self._weights.shape.width), np.float32)
            _evaluate(context, rows, Collection(layers, hidden, [(row, row, 1.0) for row in range(len(hidden))]))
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
        _evaluate(context, Rows.of(wave), Collection(layers, sums, reads, feedback))
        return sums[0]

    def contrast(self, positive: Tokens, negative: Tokens, last: int, strength: float, layers: list[int]) -> Array:
        """RepE's contrast vectors for the `last` positions, [last, layers, width]; both sides are steered by them."""
        cells = len(positive) + len(negative)
        if not self.regroups:
            return _contrast(self._empty_context(cells), positive, negative, last, strength, layers)
        # A capture context would give each recurrent sequence a pass of its own.
        with closing(Context(self._weights, cells, 2, self._threads)) as context:
            return _contrast(context, positive, negative, last, strength, layers)

    def _empty_context(self, cells: int) -> Context:
        if self.context is None or self.context.cells < cells:
            self.close()
            sequences = 2 if self._weights.is_recurrent else MOST_SEQUENCES
            rounded = max(2, -(-cells // PASS_ROWS)) * PASS_ROWS
            self.context = Context(self._weights, rounded, sequences, self._threads, for_capture=True)
        else:
            self.context.clear(wipe=True)
        return self.context


def _contrast(
    context: Context, positive: Tokens, negative: Tokens, last: int, strength: float, layers: list[int]
) -> Array:
    tails = Rows()
    for sequence, tokens in enumerate([positive, negative]):
        split = len(tokens) - last
        for start in range(0, split, PASS_ROWS):
            _evaluate(context, Rows().add(tokens[start : min(start + PASS_ROWS, split)], start, sequence))
        tails.add(tokens[split:], split, sequence)
    sums = np.zeros((last, len(layers), context.weights.shape.width), np.float32)
    reads = [(row, row % last, strength if row < last else -strength) for row in range(2 * last)]
    _evaluate(context, tails, Collection(layers, sums, reads, [(row, row % last, 1.0) for row in range(2 * last)]))
    return sums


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


def _evaluate(context: Context, rows: Rows, collection: Collection | None = None) -> None:
    if not context.evaluate(rows, collection):
        raise Error(f"llama.cpp found no room for the texts in {context.cells:,} cells.")
