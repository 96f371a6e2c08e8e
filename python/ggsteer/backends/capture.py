"""The one way to ask a back end for activations: as weighted sums of tokens' rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ggsteer_convert import Array

from ..core.prefix_tree import PrefixTree
from ..core.prompts import Tokens
from ..core.steering import Steer

MOST_FED_BACK = 512  # tokens, since they must go through the model together

# Is given some distinct targets, and what one pass adds to their sums: [targets, layers, width].
type Receiver = Callable[[Array, Array], None]


@dataclass(frozen=True)
class Reads:
    """Each entry adds `weight` times one token's activations to the result's row `target`."""

    text: Array
    position: Array
    target: Array
    weight: Array

    @classmethod
    def of(cls, text: ArrayLike, position: ArrayLike, target: ArrayLike, weight: ArrayLike = 1.0) -> Reads:
        return cls(*np.broadcast_arrays(text, position, target, weight))

    @classmethod
    def spans(cls, starts: ArrayLike, stops: ArrayLike, target: ArrayLike, weight: ArrayLike = 1.0) -> Reads:
        """The mean over one span of each text."""
        starts, stops, target, weight = np.broadcast_arrays(starts, stops, target, weight)
        lengths = stops - starts
        text = np.repeat(np.arange(len(lengths)), lengths)
        position = np.arange(len(text)) + (stops - np.cumsum(lengths))[text]
        return cls(text, position, target[text], (weight / lengths)[text])

    @classmethod
    def of_replies(cls, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> Reads:
        """Of texts that are a prompt and its reply: each token from the prompt's last on, in a row of its own."""
        starts = np.array([len(prompt) - 1 for prompt in prompts])
        return cls.spans(starts, starts + 1 + [len(reply) for reply in replies], 0).apart()

    def apart(self) -> Reads:
        """The same tokens, each whole in a row of its own."""
        return Reads.of(self.text, self.position, np.arange(len(self.text)))

    def __add__(self, other: Reads) -> Reads:
        return Reads(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def where(self, chosen: Array) -> Reads:
        """The reads of the texts for which `chosen` is true."""
        kept = chosen[self.text]
        return Reads(*(column[kept] for column in vars(self).values()))

    def among(self, texts: Array) -> Reads:
        """The reads of some texts, which are numbered anew in the order given."""
        number = np.full(max(self.text.max(initial=0), texts.max(initial=0)) + 1, -1)
        number[texts] = np.arange(len(texts))
        kept = self.where(number >= 0)
        return replace(kept, text=number[kept.text])


@dataclass(frozen=True)
class Links:
    """Reads by the row of a prefix tree, in the order of the rows."""

    row: Array
    target: Array
    weight: Array

    def within(self, first_row: int, count: int) -> Links:
        start, stop = np.searchsorted(self.row, [first_row, first_row + count])
        return Links(self.row[start:stop] - first_row, self.target[start:stop], self.weight[start:stop])

    def renumbered(self) -> tuple[Array, Links]:
        """Its distinct targets, and the same links with each target as a place among those."""
        targets, places = np.unique(self.target, return_inverse=True)
        return targets, replace(self, target=places)


@dataclass(frozen=True)
class Capture:
    """With `feedback`, each layer's sums are added back to those tokens before the next block runs, so that deeper
    layers see their effect. The sums then begin at `start`, if it is given."""

    texts: Sequence[Tokens]
    reads: Reads
    layers: list[int]  # distinct, in order
    steer: Steer = None
    feedback: Reads | None = None
    start: Array | None = None

    @property
    def targets(self) -> int:
        return int(self.reads.target.max(initial=-1)) + 1

    def as_tree(self, share: bool) -> tuple[PrefixTree, Links]:
        """Many texts read the same row into the same sum. It is added once, with their weights combined."""
        tree, reads = PrefixTree(self.texts, share), self.reads
        keys, key_of_read = np.unique(tree.rows(reads.text, reads.position) * self.targets + reads.target, False, True)
        row, target = np.divmod(keys, self.targets)
        return tree, Links(row, target, np.bincount(key_of_read, reads.weight))
