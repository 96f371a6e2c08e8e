"""Dividing examples into training, validation and test, so that none has a close relative in another part."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from ggsteer_convert import Array

from ...contrast.examples import Example, Examples
from ...core.errors import Error
from ...core.prefix_tree import common_length
from ...training.text_checks import words

TRAINING, VALIDATION, TEST = range(3)
_DEALT = np.array([TRAINING, VALIDATION, TRAINING, TEST, TRAINING])
_NEARLY_EQUAL = 0.7  # of the longer text's words, at its two ends
_LARGEST_GROUP = 0.2  # of the examples; a relation that joins more is the data set's template

Link = tuple[int, int]


def split(examples: Examples, seed: int) -> Array:
    """The part of each of `examples.both`. Pairs, copies, answers to one question and near copies stay together."""
    is_positive = np.arange(len(examples.both)) < len(examples.positive)
    groups = _groups(examples)
    positive_share = np.bincount(groups, is_positive) / np.bincount(groups)
    order = np.lexsort([np.random.default_rng(seed).random(len(positive_share)), positive_share])
    parts = _DEALT[np.argsort(order) % len(_DEALT)][groups]
    if any(len(set(parts[side].tolist())) < 3 for side in (is_positive, ~is_positive)):
        raise Error("A probe needs at least five unrelated examples on each side, to train, validate and test on.")
    return parts


def _groups(examples: Examples) -> Array:
    turns = [_turns(example) for example in examples.both]
    count = len(turns)
    links = list(_equal(turns))
    if examples.paired:
        links += [(index, index + count // 2) for index in range(count // 2)]
    groups = _components(links, count)
    questions = [each[:-1] or index for index, each in enumerate(turns)]
    for looser in (_equal(questions), _nearly_equal([words(each[-1] or each[0]) for each in turns])):
        more = [*links, *looser]
        joined = _components(more, count)
        if np.bincount(joined).max() <= _LARGEST_GROUP * count:
            links, groups = more, joined
    return groups


def _turns(example: Example) -> tuple[str, ...]:
    texts = [example] if isinstance(example, str) else [message["content"] for message in example]
    return tuple(" ".join(text.casefold().split()) for text in texts)


def _equal(keys: Sequence[object]) -> Iterator[Link]:
    first: dict[object, int] = {}
    return ((index, first.setdefault(key, index)) for index, key in enumerate(keys))


def _nearly_equal(texts: list[list[str]]) -> Iterator[Link]:
    """Texts that differ in one place are neighbours when sorted from the front or from the back."""
    backwards = [text[::-1] for text in texts]
    for keys in (texts, backwards):
        for a, b in pairwise(sorted(range(len(texts)), key=keys.__getitem__)):
            shared = common_length(texts[a], texts[b]) + common_length(backwards[a], backwards[b])
            if shared >= _NEARLY_EQUAL * max(len(texts[a]), len(texts[b]), 1):
                yield a, b


def _components(links: list[Link], count: int) -> Array:
    return connected_components(coo_array((np.ones(len(links)), tuple(np.array(links).T)), (count, count)), False)[1]
