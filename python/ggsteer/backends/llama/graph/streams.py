"""ggml's operations for hyper-connections, which keep several residual streams and mix them around each layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from .nodes import Node


def _mixing_matrix(node: Node, mixes: Tensor, scale: Tensor, base: Tensor) -> Tensor:
    """[tokens, from, to], made doubly stochastic by Sinkhorn's iteration."""
    streams, epsilon = node.shape[-1], node.floats[0]
    logits = mixes[..., 2 * streams :] * scale.flatten()[2] + base.flatten()[2 * streams :]
    matrix = logits.reshape(node.shape).softmax(-1) + epsilon
    for axis in [-2, *[-1, -2] * (node.ints[1] - 1)]:
        matrix = matrix / (matrix.sum(axis, keepdim=True) + epsilon)
    return matrix


def _merge(node: Node, streams: Tensor, weights: Tensor) -> Tensor:
    weights = torch.sigmoid(weights) if node.ints[1] else weights[0, ..., None]
    return node.floats[0] * (streams * weights).sum(2).reshape(node.shape)


def _spread(node: Node, x: Tensor, streams: Tensor, weights: Tensor, matrix: Tensor | None = None) -> Tensor:
    return x[0, :, :, None] * weights[0, ..., None] + (streams if matrix is None else matrix.mT @ streams)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "DSV4_HC_COMB": _mixing_matrix,
    "DSV4_HC_PRE": _merge,
    "DSV4_HC_POST": _spread,
}
