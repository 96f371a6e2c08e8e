"""What training and reading need from a model. llama.cpp and PyTorch each provide it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from ggsteer_convert import Array

from . import progress
from .errors import Error
from .prefix_tree import PrefixTree
from .shape import Shape
from .steering import Steer
from .tokenizer import Tokenizer, Tokens
lazy from .differentiable import Differentiable

_MOST_BYTES = 2**31  # of activations at once


def _numbered(text: int) -> str:
    return f"text {text + 1}"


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


class Branches(Protocol):
    """Sequences whose next tokens the caller chooses."""

    def logits(self) -> Array:
        """[sequences, vocabulary], for the token after each."""

    def extend(self, tokens: Sequence[int | None]) -> None:
        """None ends a sequence; its logits mean nothing from then on."""


class Backend(ABC):
    shape: Shape
    tokenizer: Tokenizer
    context_length: int  # the most tokens in one text
    most_branches = 64  # more than this would keep pushing each other out of the cache

    @abstractmethod
    def shares_prefixes(self, longest: int) -> bool:
        """Whether texts of up to `longest` tokens can be evaluated as a tree."""

    @abstractmethod
    def branches(self, prompts: Sequence[Tokens], steers: Sequence[Steer]) -> AbstractContextManager[Branches]: ...

    @abstractmethod
    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], steer: Steer = None) -> Iterator[Array]:
        """For each reply, the logits that predict its tokens: [tokens, vocabulary]."""

    @abstractmethod
    def differentiable(self, device: str | None = None) -> Differentiable:
        """The model as a PyTorch function: `forward(tokens, add={layer: direction})` gives logits, whose gradient
        reaches each direction. Needs the `train` extra. `device` is PyTorch's, and by default its fastest."""

    @abstractmethod
    def _collect(
        self, tree: PrefixTree, links: Links, layers: list[int], sums: Array, advance: Callable[[int], object]
    ) -> None:
        """Runs the tree as far as the deepest of `layers`, and adds the linked rows to `sums`."""

    @property
    def adapter_stamps(self) -> tuple[object, ...]:
        """Tell apart the LoRA adapters, with their scales, that it runs with."""
        return ()

    def steerable_layers(self) -> list[int]:
        """Those that a trainer fits by default."""
        return list(range(1, self.shape.blocks))

    def forget(self) -> None:  # noqa: B027  (a back end without a cache has nothing to do)
        """Drops cached tokens, so that not even rounding depends on earlier calls."""

    def spread[T, R](self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """`work(items)`, in parts where several processes run the model."""
        return work(items)

    def greedy(self, prompts: Sequence[Tokens], steer: Steer, length: int) -> list[Tokens]:
        """The likeliest reply to each prompt, with the token that ends it."""
        ends = self.tokenizer.ends_reply
        replies: list[list[int]] = [[] for _ in prompts]
        with self.branches(prompts, [steer] * len(prompts)) as branches:
            for _ in range(length):
                for reply, token in zip(replies, branches.logits().argmax(1).tolist(), strict=True):
                    if not reply or not ends(reply[-1]):
                        reply.append(token)
                branches.extend([None if ends(reply[-1]) else reply[-1] for reply in replies])
        return list(replies)

    def hidden(self, texts: Sequence[str], layers: Iterable[int] | None = None) -> Array:
        """The activations of each text's last token: float32 [texts, layers, width]."""
        if isinstance(texts, str):
            raise Error("`hidden` takes a list of texts, not one text.")
        tokens = self.tokenizer.encode_many(texts)
        each = np.arange(len(tokens))
        return self.capture(tokens, Reads.of(each, np.array([len(t) - 1 for t in tokens], np.intp), each), layers)

    def capture(
        self,
        texts: Sequence[Tokens],
        reads: Reads,
        layers: Iterable[int] | None = None,
        name: Callable[[int], str] = _numbered,
    ) -> Array:
        """Weighted sums of activations, float32 [targets, layers, width]. `name` words a text's index for errors."""
        wanted = self.shape.layers(layers)
        for index, tokens in enumerate(texts):
            if not 0 < len(tokens) <= self.context_length:
                raise Error(
                    f"The model reads 1 to {self.context_length:,} tokens at a time (see -c), "
                    f"and {name(index)} has {len(tokens):,}."
                )
        distinct = sorted(set(wanted))
        sums = self._sums(texts, reads, distinct, reads.target.max(initial=-1) + 1)
        if not np.isfinite(sums.sum()):
            text, layer = self._first_fault(texts, reads, distinct)
            raise Error(f"The model gave a NaN or an infinity at layer {layer} for {name(text)}.")
        return sums if distinct == wanted else sums[:, np.searchsorted(distinct, wanted)]

    def capture_by_layer(
        self, texts: Sequence[Tokens], reads: Reads, layers: Sequence[int], name: Callable[[int], str] = _numbered
    ) -> Iterator[Array]:
        """Each layer's [targets, width]. Where all of them would not fit in memory, the model runs several times."""
        at_once = self.layers_at_once(int(reads.target.max() + 1))
        for start in range(0, len(layers), at_once):
            yield from self.capture(texts, reads, layers[start : start + at_once], name).swapaxes(0, 1)

    def layers_at_once(self, targets: int) -> int:
        return max(1, _MOST_BYTES // (4 * targets * self.shape.width))

    def _sums(self, texts: Sequence[Tokens], reads: Reads, layers: list[int], targets: int) -> Array:
        sums = np.zeros((targets, len(layers), self.shape.width), np.float32)
        if texts:
            tree = PrefixTree(texts, self.shares_prefixes(max(map(len, texts))))
            # Many texts read the same row into the same sum; add it once, with their weights combined.
            keys, key_of_read = np.unique(tree.rows(reads.text, reads.position) * len(sums) + reads.target, False, True)
            row, target = np.divmod(keys, len(sums))
            links = Links(row, target, np.bincount(key_of_read, reads.weight))
            with progress.stage("Reading", tree.size) as advance:
                self._collect(tree, links, layers, sums, advance)
        return sums

    def _first_fault(self, texts: Sequence[Tokens], reads: Reads, layers: list[int]) -> tuple[int, int]:
        """Bisects, because a NaN in one text can spread to those evaluated with it."""

        def faulty_layers(start: int, stop: int) -> Array:
            part = reads.among(np.arange(start, stop))
            sums = self._sums(texts[start:stop], Reads.of(part.text, part.position, 0), layers, 1)
            return np.flatnonzero(~np.isfinite(sums).all(axis=(0, 2)))

        start, stop = 0, len(texts)
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if len(faulty_layers(start, middle)) else (middle, stop)
        return start, layers[min(faulty_layers(start, stop), default=-1)]
