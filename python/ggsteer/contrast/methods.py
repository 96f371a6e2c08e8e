"""From activations [examples, width] on each side to one layer's direction. Only its line matters, not its sign."""

from collections.abc import Callable

import numpy as np
lazy from sklearn.cluster import KMeans
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.utils.extmath import randomized_svd

from ggsteer_convert import Array

from ..core.steering import unit

Method = Callable[[Array, Array, int], Array]


def _pca(positive: Array, negative: Array, seed: int) -> Array:
    """The main axis of the differences. They are not centred: that would remove what they have in common."""
    count = max(len(positive), len(negative))
    differences = positive[np.arange(count) % len(positive)] - negative[np.arange(count) % len(negative)]
    return randomized_svd(differences, 1, random_state=seed)[2][0]


def _kmeans(positive: Array, negative: Array, seed: int) -> Array:
    """Between two clusters that start at the sides' means, so that mislabelled examples can change sides."""
    clusters = KMeans(2, init=np.stack([positive.mean(0), negative.mean(0)]), n_init=1, random_state=seed)
    first, second = clusters.fit(np.concatenate([positive, negative])).cluster_centers_
    return first - second


def _logistic(positive: Array, negative: Array, seed: int) -> Array:
    rows = np.concatenate([positive, negative])
    rows -= rows.mean(0)
    spread = rows.std(0) + rows.std() + 1e-12  # a few units are a hundred times as large as the rest
    classifier = LogisticRegression(alpha=rows.shape[1] / 10, class_weight="balanced", max_iter=300, random_state=seed)
    return classifier.fit(rows / spread, np.arange(len(rows)) < len(positive)).coef_[0] / spread


def _mean(positive: Array, negative: Array, seed: int) -> Array:
    return positive.mean(0) - negative.mean(0)


METHODS: dict[str, Method] = {"mean": _mean, "pca": _pca, "kmeans": _kmeans, "logistic": _logistic}


def direction(method: str, positive: Array, negative: Array, paired: bool, seed: int = 0) -> Array:
    """Points to the positives, and is as long as the gap between the sides' means along it."""
    gap = _mean(positive, negative, seed)
    if method == "mean" or not gap.any():
        return gap
    if paired:  # what a pair has in common varies far more than the concept does
        positive, negative = (positive - negative) / 2, (negative - positive) / 2
    line = unit(METHODS[method](positive, negative, seed))
    return (line * (line @ gap)).astype(np.float32)
