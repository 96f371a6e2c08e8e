"""Probabilities from logits [tokens, vocabulary]."""

import numpy as np

from ggsteer_convert import Array

from .prompts import Tokens


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def log_probabilities(logits: Array, tokens: Tokens) -> Array:
    return log_softmax(logits)[np.arange(len(tokens)), list(tokens)]


def largest(values: Array, count: int) -> list[int]:
    """The places of the `count` largest values, from the largest down."""
    count = min(count, len(values))
    head = np.argpartition(values, -count)[len(values) - count :]
    return head[np.argsort(-values[head], kind="stable")].tolist()


def divergence(expected: Array, logits: Array) -> Array:
    """KL(expected ‖ logits) at each token, in nats."""
    expected = log_softmax(expected)
    return np.einsum("tv,tv->t", np.exp(expected), expected - log_softmax(logits))
