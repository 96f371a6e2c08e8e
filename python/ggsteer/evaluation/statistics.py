"""Estimates with their 95% confidence intervals."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
lazy from scipy.stats import binomtest


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def share(outcomes: Sequence[bool]) -> Estimate:
    """With Wilson's interval."""
    result = binomtest(int(sum(outcomes)), len(outcomes))
    low, high = result.proportion_ci(method="wilson")
    return Estimate(value=float(result.statistic), low=float(low), high=float(high))


def paired_ratio(parts: Sequence[float], wholes: Sequence[float]) -> Estimate:
    """The ratio of the sums, with a bootstrap interval over the pairs."""
    picks = np.random.default_rng(0).integers(len(parts), size=(2000, len(parts)))
    low, high = np.quantile(np.take(parts, picks).sum(1) / np.take(wholes, picks).sum(1), [0.025, 0.975])
    return Estimate(value=sum(parts) / sum(wholes), low=float(low), high=float(high))
