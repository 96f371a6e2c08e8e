"""Reading activations through the tap, in a context of its own so that chats keep their cache."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ggsteer_convert import Array

from ...core import progress
from ...core.errors import Error
from ...core.prefix_tree import TreeBatch
from ...core.prompts import Tokens
from ..capture import Capture, Links, Reads, Receiver
from .batch import MOST_SEQUENCES, Rows
from .context import Collection, Context, Link
from .placement import PASS_ROWS
from .plan import Plan, Rules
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

    def shares_prefixes(self, longest: int) -> bool:
        # Over several passes, a sliding window may give up the cells that the next text would share.
        return not self.regroups and not (self._weights.window and longest > PASS_ROWS)

    def run(self, capture: Capture, rules: Rules, receive: Receiver) -> None:
        if capture.feedback:
            receive(np.arange(capture.targets), self._with_feedback(capture, capture.feedback))
            return
        longest = max(map(len, capture.texts))
        context = self._empty_context(longest + PASS_ROWS)
        # A rule may act on a token by its distance from the end, which differs between texts that share it.
        tree, links = capture.as_tree(not rules and self.shares_prefixes(longest))
        plan, last_path = Plan(rules), 0
        terms = [each for path in tree.paths for each in plan.terms(range(1 - len(path), 1))] if rules else []
        with progress.stage("Reading", tree.size) as advance:
            for batch in tree.batches(PASS_ROWS, 1 if context.regroups else context.sequences - 1):
                _carry_over(context, batch, last_path)
                last_path = len(batch.kept) - 1
                for part in self._slices(len(batch.tokens)):
                    rows, first = Rows.of(batch, part), batch.first_row + part.start
                    rows.terms = terms[first : first + len(rows.tokens)] or rows.terms
                    targets, own = links.within(first, len(rows.tokens)).renumbered()
                    sums = np.zeros((len(targets), len(capture.layers), self._weights.info.width), np.float32)
                    self._evaluate(context, rows, Collection(capture.layers, sums, _as_list(own)))
                    receive(targets, sums)
                    advance(len(rows.tokens))

    def _with_feedback(self, capture: Capture, feedback: Reads) -> Array:
        """Each text is read alone up to the first token that counts. The rest of all of them then goes in one pass."""
        touched = capture.reads + feedback
        starts = np.array([touched.position[touched.text == text].min() for text in range(len(capture.texts))])
        tails = Rows()
        with self._context_for(capture.texts) as context:
            for sequence, (tokens, start) in enumerate(zip(capture.texts, starts.tolist(), strict=True)):
                for part in self._slices(start):
                    self._evaluate(context, Rows().add(tokens[part], part.start, sequence))
                tails.add(tokens[start:], start, sequence)
            offsets = np.searchsorted(tails.sequence, np.arange(len(starts))) - starts
            links = (
                Links(offsets[each.text] + each.position, each.target, each.weight)
                for each in (capture.reads, feedback)
            )
            sums = np.zeros((capture.targets, len(capture.layers), self._weights.info.width), np.float32)
            sums += 0 if capture.start is None else capture.start
            self._evaluate(context, tails, Collection(capture.layers, sums, *map(_as_list, links)))
        return sums

    @contextmanager
    def _context_for(self, texts: Sequence[Tokens]) -> Iterator[Context]:
        """One that keeps equally long parts of these texts in one pass, as a recurrent model's usual one does not."""
        cells = sum(map(len, texts))
        if len(texts) == 1 or not self.regroups:
            yield self._empty_context(cells)
            return
        with self._turns:
            context = Context(self._weights, cells, len(texts), self._threads)
        try:
            yield context
        finally:
            with self._turns:
                context.close()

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


def _carry_over(context: Context, batch: TreeBatch, last_path: int) -> None:
    """Leaves in the cache only the prefix that the batch shares with the one before."""
    if not batch.kept[0]:
        context.clear()
        return
    spare = context.sequences - 1
    context.truncate(spare, 0)
    context.share(last_path, spare, batch.kept[0])
    context.keep_only(spare)
    for path, kept in enumerate(batch.kept):
        if kept:
            context.share(spare, path, kept)


def _as_list(links: Links) -> list[Link]:
    return list(zip(links.row.tolist(), links.target.tolist(), links.weight.tolist(), strict=True))
