"""ggml's operations in PyTorch. ggml's CPU code is their specification.

Each takes its node and then its sources' values, which are float32 or int64 and have four axes.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from . import attention, recurrent, streams
from .broadcasting import grouped, tiled
from .nodes import Node, Window

type Operation = Callable[..., Tensor]

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "ABS": torch.abs,
    "CEIL": torch.ceil,
    "COS": torch.cos,
    "CUMSUM": lambda x: x.cumsum(-1),
    "ELU": F.elu,
    "EXP": torch.exp,
    "EXPM1": torch.expm1,
    "FLOOR": torch.floor,
    "GELU": lambda x: F.gelu(x, approximate="tanh"),
    "GELU_ERF": F.gelu,
    "GELU_QUICK": lambda x: x * torch.sigmoid(1.702 * x),
    "HARDSIGMOID": F.hardsigmoid,
    "HARDSWISH": F.hardswish,
    "LOG": torch.log,
    "MEAN": lambda x: x.mean(-1, keepdim=True),
    "NEG": torch.neg,
    "RELU": torch.relu,
    "ROUND": lambda x: torch.trunc(x + 0.5 * x.sign()),
    "SGN": torch.sign,
    "SIGMOID": torch.sigmoid,
    "SILU": F.silu,
    "SIN": torch.sin,
    "SOFTPLUS": F.softplus,
    "SQR": torch.square,
    "SQRT": torch.sqrt,
    "STEP": lambda x: (x > 0).to(x),
    "SUM_ROWS": lambda x: x.sum(-1, keepdim=True),
    "TANH": torch.tanh,
    "TRUNC": torch.trunc,
}
_BINARY: dict[str, Operation] = {"ADD": torch.add, "SUB": torch.sub, "MUL": torch.mul, "DIV": torch.div}
_GATES = {"REGLU": "RELU", "GEGLU": "GELU", "GEGLU_ERF": "GELU_ERF", "GEGLU_QUICK": "GELU_QUICK", "SWIGLU": "SILU"}


def view(node: Node, whole: Tensor) -> Tensor:
    window: Window = node.detail
    if order := _dense_order(node.shape, window):  # the backward pass of as_strided would copy
        size = math.prod(node.shape)
        part = whole if size == whole.numel() else whole.flatten()[window.offset : window.offset + size]
        return part.reshape([node.shape[axis] for axis in order]).permute([order.index(axis) for axis in range(4)])
    return whole.flatten()[window.offset :].contiguous().as_strided(node.shape, window.strides)


def write(node: Node, whole: Tensor, part: Tensor) -> Tensor:
    return _overwritten(whole, part, node.detail)


def _overwritten(whole: Tensor, part: Tensor, window: Window) -> Tensor:
    if part.numel() == whole.numel() and (order := _dense_order(tuple(part.shape), window)):
        return part.permute(order).reshape(whole.shape)
    result = whole.clone(memory_format=torch.contiguous_format)
    result.as_strided(part.shape, window.strides, window.offset).copy_(part)
    return result


def _dense_order(shape: tuple[int, ...], window: Window) -> list[int] | None:
    """The order of axes in which the window is contiguous, if there is one."""
    order = sorted(range(4), key=lambda axis: -window.strides[axis])
    expected = 1
    for axis in reversed(order):
        if shape[axis] > 1 and window.strides[axis] != expected:
            return None
        expected *= shape[axis]
    return order


def _set(node: Node, whole: Tensor, part: Tensor) -> Tensor:
    row, plane, volume, offset = (size // 4 for size in node.ints[:4])
    window = Window((volume, plane, row, 1), offset)
    if node.op == "ACC":
        return whole + _overwritten(torch.zeros_like(whole), part, window)
    return _overwritten(whole, part, window)


def _copy(node: Node, x: Tensor) -> Tensor:
    return x.reshape(node.shape).to(torch.int64 if node.is_integer else torch.float32)


def _get_rows(node: Node, table: Tensor, rows: Tensor) -> Tensor:
    if table.shape[:2] == (1, 1):
        return table[0, 0].index_select(0, rows.flatten()).reshape(node.shape)
    return table[: node.shape[0], : node.shape[1]].take_along_dim(rows[0, ..., None], 2)


def _set_rows(node: Node, values: Tensor, rows: Tensor, table: Tensor) -> Tensor:
    if table.shape[:2] == (1, 1):
        return table.index_copy(2, rows.flatten(), values)
    return table.scatter(2, tiled(rows[0, ..., None], values.shape).expand_as(values), values)


def _gated(node: Node, first: Tensor, second: Tensor | None = None) -> Tensor:
    x, gate = first.chunk(2, -1)[:: -1 if node.ints[1] else 1] if second is None else (first, second)
    alpha, limit = node.floats[2:4]
    if node.op == "SWIGLU_OAI":
        x = x.clamp(max=limit)
        return x * torch.sigmoid(alpha * x) * (gate.clamp(-limit, limit) + 1)
    if node.op == "SWIGLU_CLAMP":
        return F.silu(x.clamp(max=limit)) * gate.clamp(-limit, limit)
    return _UNARY[_GATES[node.op]](x) * gate


def _xielu(node: Node, x: Tensor) -> Tensor:
    negative, positive, slope, epsilon = node.floats[1:5]
    return torch.where(x > 0, positive * x * x, (x.clamp(max=epsilon).expm1() - x) * negative) + slope * x


def _rms_norm(node: Node, x: Tensor) -> Tensor:
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
    return x * (mean_square + node.floats[0]).rsqrt()


def _pad(node: Node, x: Tensor) -> Tensor:
    if node.ints[8]:
        raise NotImplementedError("circular PAD")
    return F.pad(x, node.ints[:8])


def _tri(node: Node, x: Tensor) -> Tensor:
    kind = node.ints[0]  # upper with the diagonal, upper, lower with the diagonal, lower
    return x.triu(kind) if kind < 2 else x.tril(2 - kind)


def _top_k(node: Node, x: Tensor) -> Tensor:
    return x.topk(node.shape[-1]).indices


def _pool(node: Node, x: Tensor) -> Tensor:
    is_mean, *sizes = node.ints[:7]
    if node.op == "POOL_1D":
        sizes = [sizes[0], 1, sizes[1], 1, sizes[2], 0]
    kernel, stride, padding = ((sizes[start + 1], sizes[start]) for start in (0, 2, 4))
    if is_mean:
        return F.avg_pool2d(x, kernel, stride, padding, count_include_pad=node.op == "POOL_2D")
    return F.max_pool2d(x, kernel, stride, padding)


def _add_id(node: Node, x: Tensor, biases: Tensor, experts: Tensor) -> Tensor:
    return x + biases[0, 0][experts[0]] * (experts[0, ..., None] >= 0)


OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(_UNARY, lambda node, x: _UNARY[node.op](x)),
    **dict.fromkeys(_BINARY, lambda node, x, y: _BINARY[node.op](x, tiled(y, x.shape))),
    **dict.fromkeys([*_GATES, "SWIGLU_OAI", "SWIGLU_CLAMP"], _gated),
    **dict.fromkeys(["CONT", "CPY", "DUP"], _copy),
    **dict.fromkeys(["SET", "ACC"], _set),
    **dict.fromkeys(["POOL_1D", "POOL_2D"], _pool),
    "VIEW": view,
    "WRITE": write,
    "ADD_ID": _add_id,
    "ARANGE": lambda node: (node.floats[0] + node.floats[2] * torch.arange(node.shape[-1])).reshape(node.shape),
    "ARGMAX": lambda node, x: x.argmax(-1).reshape(node.shape),
    "ARGSORT": lambda node, x: x.argsort(dim=-1, descending=bool(node.ints[0]), stable=True),
    "CLAMP": lambda node, x: x.clamp(*node.floats[:2]),
    "CONCAT": lambda node, x, y: torch.cat([x, y], 3 - node.ints[0]),
    "DIAG": lambda node, x: x[:, :, 0].diag_embed(),
    "FILL": lambda node, x: torch.full_like(x, node.floats[0]),
    "GET_ROWS": _get_rows,
    "L2_NORM": lambda node, x: F.normalize(x, dim=-1, eps=node.floats[0]),
    "LEAKY_RELU": lambda node, x: F.leaky_relu(x, node.floats[0]),
    "MUL_MAT": lambda node, matrix, x: x @ grouped(matrix, x.shape).mT,
    "NORM": lambda node, x: F.layer_norm(x, x.shape[-1:], eps=node.floats[0]),
    "OUT_PROD": lambda node, x, y: y.mT @ grouped(x, y.shape),
    "PAD": _pad,
    "REPEAT": lambda node, x: tiled(x, node.shape).expand(node.shape),
    "RMS_NORM": _rms_norm,
    "ROLL": lambda node, x: x.roll(node.ints[:4], (3, 2, 1, 0)),
    "SCALE": lambda node, x: x * node.floats[0] + node.floats[1] if node.floats[1] else x * node.floats[0],
    "SET_ROWS": _set_rows,
    "SOLVE_TRI": lambda node, lower, x: torch.linalg.solve_triangular(lower, x, upper=False),
    "SUM": lambda node, x: x.sum().reshape(node.shape),
    "TOP_K": _top_k,
    "TRI": _tri,
    "XIELU": _xielu,
    **attention.OPERATIONS,
    **recurrent.OPERATIONS,
    **streams.OPERATIONS,
}
