"""How well scores tell two sides apart. Arrays are [examples, layers], and results are by layer."""

import numpy as np

from ggsteer_convert import Array


def auroc(positive: Array, negative: Array) -> Array:
    """The chance that a positive scores above a negative. Ties count half."""
    ordered = np.sort(negative, axis=0)
    wins = [
        sum(np.searchsorted(column, scores, side).sum() for side in ("left", "right"))
        for column, scores in zip(ordered.T, positive.T, strict=True)
    ]
    return np.array(wins) / (2 * len(positive) * len(negative))


def pair_accuracy(positive: Array, negative: Array) -> Array:
    """The share of pairs whose positive scores above its own negative. Ties count half."""
    return (np.sign(positive - negative).mean(0) + 1) / 2
