"""ggml's operations for recurrent layers: Mamba, the gated delta net, and RWKV.

Each returns its outputs and then its last state, flat. Most are linear attention, which is computed in chunks of
tokens here, since a loop over tokens would keep every state for the backward pass.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .broadcasting import grouped, tiled
from .nodes import Node
from .recomputing import Recomputed

_CHUNK = 64
_CHANNEL_CHUNK = 16  # where each channel decays at its own rate, a chunk takes tokens × tokens × channels
_LEAST_LOG_DECAY = -60.0  # forgets all, and keeps sums of logarithms precise


def _linear_attention(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, state: Tensor, rates: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For each token: state = decay · state + key ⊗ value, and then output = query @ state.

    The operands are [sequences, heads, tokens, channels] and the state [sequences, heads, key, value]. `log_decay`
    has one channel, or the keys'. With `rates`, the delta rule writes rate · (value − key @ state) for the value.
    """
    size = _CHUNK if log_decay.shape[-1] == 1 else min(_CHANNEL_CHUNK, values.shape[-1])
    operands = [queries, keys, values, log_decay.clamp(min=_LEAST_LOG_DECAY), *([] if rates is None else [rates])]
    outputs = []
    for chunk in zip(*(operand.split(size, 2) for operand in operands), strict=True):
        output, state = Recomputed.apply(_chunk, state, *chunk)
        outputs.append(output)
    return torch.cat(outputs, 2), state


def _chunk(
    state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, rates: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    since_start = log_decay.cumsum(2)
    is_later = torch.ones(keys.shape[2], keys.shape[2], dtype=torch.bool, device=keys.device).triu(1)[..., None]
    between = (since_start[:, :, :, None] - since_start[:, :, None]).masked_fill(is_later, -math.inf).exp()

    def attention(readers: Tensor) -> Tensor:
        if between.shape[-1] == 1:
            return readers @ keys.mT * between[..., 0]
        return (readers[:, :, :, None] * keys[:, :, None] * between).sum(-1)

    if rates is not None:
        errors = rates * (values - keys * since_start.exp() @ state)
        values = torch.linalg.solve_triangular(
            rates * attention(keys).tril(-1), errors, upper=False, unitriangular=True
        )
    outputs = queries * since_start.exp() @ state + attention(queries) @ values
    whole = since_start[:, :, -1:]
    return outputs, whole.exp().mT * state + (keys * (whole - since_start).exp()).mT @ values


def _result(node: Node, outputs: Tensor, state: Tensor) -> Tensor:
    flat = torch.cat([outputs.transpose(1, 2).flatten(), state.flatten()])
    if len(flat) != math.prod(node.shape):
        raise NotImplementedError(f"{node.op} with snapshots of its state")
    return flat.reshape(node.shape)


def _gated_delta_net(
    node: Node, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, rates: Tensor, state: Tensor
) -> Tensor:
    queries, keys = (tiled(x, values.shape).expand_as(values) for x in (queries, keys))
    operands = (x.transpose(1, 2) for x in (queries / math.sqrt(values.shape[-1]), keys, values, log_decay))
    outputs, state = _linear_attention(*operands, state.mT, rates.transpose(1, 2))  # type: ignore[call-arg]
    return _result(node, outputs, state.mT)


def _ssm_conv(node: Node, x: Tensor, kernel: Tensor) -> Tensor:
    tokens = node.shape[2]
    terms = (x[..., tap : tap + tokens] * kernel[..., tap, None] for tap in range(kernel.shape[-1]))
    return sum(terms, x.new_zeros(())).mT


def _ssm_scan(
    node: Node, states: Tensor, x: Tensor, steps: Tensor, rates: Tensor, keys: Tensor, queries: Tensor, chosen: Tensor
) -> Tensor:
    x, steps = x.transpose(1, 2), F.softplus(steps[0]).mT[..., None]
    queries, keys = (grouped(each.transpose(1, 2), x.shape) for each in (queries, keys))
    log_decay = steps * rates[0, 0, :, None]
    outputs, state = _linear_attention(queries, keys, x * steps, log_decay, states[chosen.flatten()].mT)
    return _result(node, outputs, state.mT)


def _by_sequence(state: Tensor, *operands: Tensor) -> list[Tensor]:
    """RWKV lists all sequences' tokens along one axis, and each state in one row."""
    sequences, (heads, channels) = state.shape[2], operands[0].shape[2:]
    unfolded = [x.reshape(sequences, -1, heads, channels).transpose(1, 2) for x in operands]
    return [state.reshape(sequences, heads, channels, channels), *unfolded]


def _log(decay: Tensor) -> Tensor:
    return decay.clamp(min=math.exp(_LEAST_LOG_DECAY)).log()


def _gated_linear_attention(
    node: Node, keys: Tensor, values: Tensor, queries: Tensor, decay: Tensor, state: Tensor
) -> Tensor:
    state, keys, values, queries, decay = _by_sequence(state, keys, values, queries, decay)
    return _result(node, *_linear_attention(queries * node.floats[0], keys, values, _log(decay), state))


def _rwkv6(
    node: Node, keys: Tensor, values: Tensor, queries: Tensor, bonus: Tensor, decay: Tensor, state: Tensor
) -> Tensor:
    """A token reads the state that the one before it left, and its own value with a bonus."""
    state, keys, values, queries, decay = _by_sequence(state, keys, values, queries, decay)
    later, last = _linear_attention(queries.roll(-1, 2), keys, values, _log(decay), state)
    own = (queries * keys * bonus.reshape(keys.shape[1], 1, -1)).sum(-1, keepdim=True) * values
    return _result(node, torch.cat([queries[:, :, :1] @ state, later[:, :, :-1]], 2) + own, last)


def _rwkv7(node: Node, *sources: Tensor) -> Tensor:
    state, *operands = _by_sequence(sources[-1], *sources[:-1])
    outputs = []
    for query, decay, key, value, reader, writer in zip(*(x.split(1, 2) for x in operands), strict=True):
        state = state * decay + value.mT * key + state @ reader.mT * writer
        outputs.append(query @ state.mT)
    return _result(node, torch.cat(outputs, 2), state)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "GATED_DELTA_NET": _gated_delta_net,
    "GATED_LINEAR_ATTN": _gated_linear_attention,
    "RWKV_WKV6": _rwkv6,
    "RWKV_WKV7": _rwkv7,
    "SSM_CONV": _ssm_conv,
    "SSM_SCAN": _ssm_scan,
}
