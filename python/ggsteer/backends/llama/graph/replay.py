"""One pass of a recorded graph in PyTorch, within a budget for what the backward pass needs."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .broadcasting import tiled
from .matrices import Matrices, matrix_of
from .nodes import Node, Stored
from .ops import OPERATIONS
from .recomputing import Recomputed

_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
_OWN = ("WEIGHT", "CONSTANT", "PARAMETER", "BLOCK")
_SAVED_SHARE = 0.75  # of all the nodes' values: what autograd keeps for the backward pass, and the gaps in between

type Hooks = Mapping[Node, Callable[[Tensor], Tensor]]  # each gives what takes the place of its node's value
type _Groups = list[tuple[Stored, int]]  # each matrix, and how many consecutive rows it multiplies


class Replay:
    """Past `budget` bytes, blocks are computed again in the backward pass, but for as many products as fit."""

    def __init__(self, matrices: Matrices, device: torch.device, budget: float, hooks: Hooks) -> None:
        self._matrices = matrices
        self._device = device
        self._budget = math.inf if hooks else budget  # a hook must run once, and inside autograd's graph
        self._hooks = hooks
        self._last_use: dict[Node, Node] = {}
        self._learning: set[Node] = set()  # the nodes that a gradient passes through
        self._products: dict[Node, Tensor] = {}
        self._room = torch.empty(0, dtype=torch.uint8)  # for them

    def run(self, nodes: Sequence[Node], results: Sequence[Node], given: Mapping[Node, Tensor]) -> list[Tensor]:
        """`given` holds the values of nodes that are not computed. Raises NotImplementedError for an unknown one."""
        if unknown := {node.op for node in nodes if not _is_known(node)}:
            raise NotImplementedError(", ".join(sorted(unknown)))
        self._last_use = {source: node for node in nodes for source in node.sources if source and source not in results}
        values = dict(given)
        if self._plan_recomputing(nodes, given):
            ends = [0, *(stop for stop, node in enumerate(nodes, 1) if node.op == "BLOCK")]
            for start, stop in pairwise(ends):
                self._forgetful_block(nodes[start:stop], values)
            nodes = nodes[ends[-1] :]
        self._block(nodes, values)
        return [values[node] for node in results]

    def _plan_recomputing(self, nodes: Sequence[Node], given: Mapping[Node, Tensor]) -> bool:
        self._learning = {node for node, value in given.items() if value.requires_grad and torch.is_grad_enabled()}
        for node in nodes:
            if not node.is_integer and not self._learning.isdisjoint(node.sources):
                self._learning.add(node)
        computed = sum(4 * math.prod(node.shape) for node in self._learning if node.op not in ("VIEW", "WRITE", *_OWN))
        if _SAVED_SHARE * computed <= self._budget:
            return False
        products = [
            (node, weight) for node in self._learning if node.op in _PRODUCTS and (weight := _first_weight(node))
        ]
        wanted = sum(_aligned(math.prod(node.shape) * _kept_dtype(weight).itemsize) for node, weight in products)
        # In one piece, since many small ones that outlive their neighbours would double the size of the heap.
        self._room = torch.empty(int(min(wanted, self._budget)), dtype=torch.uint8, device=self._device)
        return True

    def _forgetful_block(self, nodes: Sequence[Node], values: dict[Node, Tensor]) -> None:
        """Like `_block`, but autograd keeps only its inputs."""
        own = set(nodes)
        inputs = list(dict.fromkeys(source for node in nodes for source in node.sources if source in values))
        outputs = [
            node for node in nodes if self._last_use.get(node) not in own and node.op not in ("WEIGHT", "PARAMETER")
        ]

        def compute(*tensors: Tensor) -> list[Tensor]:
            inside = dict(zip(inputs, tensors, strict=True))
            self._block(nodes, inside)
            return [inside[node] for node in outputs]

        tensors = [values.pop(node) if self._last_use.get(node) in own else values[node] for node in inputs]
        for node, value in zip(outputs, Recomputed.apply(compute, *tensors), strict=True):
            values[node] = value if node in self._learning else value.detach()

    def _block(self, nodes: Sequence[Node], values: dict[Node, Tensor]) -> None:
        for node in nodes:
            if node.op not in ("WEIGHT", "PARAMETER"):
                value = self._evaluate(node, values)
                values[node] = self._hooks[node](value) if node in self._hooks else value
            for source in node.sources:
                if source and self._last_use.get(source) is node:
                    values.pop(source, None)

    def _evaluate(self, node: Node, values: Mapping[Node, Tensor]) -> Tensor:
        def value(source: Node | None) -> Any:
            return source and (self._matrices.whole(source.detail) if source.op == "WEIGHT" else values[source])

        if node.op == "CONSTANT" or not math.prod(node.shape):
            dtype = torch.int64 if node.is_integer else torch.float32
            if node.op == "CONSTANT" and node.detail is not None:
                return torch.from_numpy(node.detail).to(self._device, dtype)
            return torch.zeros((), dtype=dtype, device=self._device).expand(node.shape)
        if node.op == "BLOCK":
            output, added = node.sources
            return value(output) + value(added) if added in values else value(output)
        if weight := _first_weight(node):
            if node.op in _PRODUCTS:
                return self._product(node, weight, *map(value, node.sources[1:]))
            if node.op == "GET_ROWS" and weight.shape[:2] == (1, 1):
                return self._matrices.rows(weight, value(node.sources[1]).flatten()).reshape(node.shape)
        if node.op == "FLASH_ATTN_EXT" and self._device.type == "cpu" and self._matrices.rounds:
            return OPERATIONS[node.op](node, *map(value, node.sources), may_round=True)
        return OPERATIONS[node.op](node, *map(value, node.sources)).to(self._device)

    def _product(self, node: Node, stack: Stored, x: Tensor, experts: Tensor | None = None) -> Tensor:
        if stack.shape[:2] == (1, 1) and experts is None:
            return self._multiply(node, [(stack, math.prod(x.shape[:3]))], x.flatten(0, 2)).reshape(node.shape)
        if experts is None:
            outer, inner = (torch.arange(x.shape[axis]) * stack.shape[axis] // x.shape[axis] for axis in (0, 1))
            chosen = (outer[:, None] * stack.shape[1] + inner)[..., None].expand(x.shape[:3]).flatten()
        else:
            chosen = experts.flatten().cpu()
        indices, counts = (each.tolist() for each in chosen.unique(return_counts=True))
        groups = [(matrix_of(stack, index), count) for index, count in zip(indices, counts, strict=True) if index >= 0]
        order = chosen.argsort(stable=True)[int((chosen < 0).sum()) :]  # expert −1 gives zeros
        rows = torch.arange(math.prod(x.shape[:3])).reshape(x.shape[:3])
        rows = tiled(rows, node.shape[:3]).expand(node.shape[:3]).flatten()[order]
        products = self._multiply(node, groups, x.flatten(0, 2).index_select(0, rows.to(x.device)))
        return x.new_zeros(len(chosen), node.shape[3]).index_copy(0, order.to(x.device), products).reshape(node.shape)

    def _multiply(self, node: Node, groups: _Groups, x: Tensor) -> Tensor:
        product = self._products.pop(node, None)
        if product is None:
            parts = x.detach().split([count for _, count in groups])
            each = [self._matrices.times(matrix, part) for (matrix, _), part in zip(groups, parts, strict=True)]
            product = each[0] if len(each) == 1 else torch.cat(each)
            dtype = _kept_dtype(groups[0][0])
            if node in self._learning and (size := product.numel() * dtype.itemsize) <= len(self._room):
                product = self._products[node] = self._room[:size].view(dtype).view_as(product).copy_(product)
                self._room = self._room[_aligned(size) :]
        return _Product.apply(x, product, groups, self._matrices)


class _Product(torch.autograd.Function):
    """Gives a product with frozen weights its gradient, for which nothing needs saving."""

    @staticmethod
    def forward(context: Any, x: Tensor, product: Tensor, groups: _Groups, matrices: Matrices) -> Tensor:
        context.groups, context.matrices = groups, matrices
        return product.to(torch.float32, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        matrices, counts = zip(*context.groups, strict=True)
        parts = list(map(context.matrices.transposed_times, matrices, gradient.split(counts), strict=True))
        return parts[0] if len(parts) == 1 else torch.cat(parts), None, None, None


def multiplied_weights(nodes: Sequence[Node]) -> list[Stored]:
    return [weight for node in nodes if node.op in _PRODUCTS and (weight := _first_weight(node))]


def _kept_dtype(weight: Stored) -> torch.dtype:
    return torch.float32 if weight.is_exact else torch.bfloat16


def _aligned(size: int) -> int:
    return size + -size % 64


def _first_weight(node: Node) -> Stored | None:
    first = node.sources[0] if node.sources else None
    return first.detail if first and first.op == "WEIGHT" else None


def _is_known(node: Node) -> bool:
    return node.op in OPERATIONS or node.op in _OWN or (node.op in _PRODUCTS and bool(_first_weight(node)))
