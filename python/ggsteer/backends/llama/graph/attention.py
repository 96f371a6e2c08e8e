"""ggml's operations for attention: rotary positions, masks, and the softmax itself."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .broadcasting import grouped, tiled
from .nodes import Node

_NEIGHBOURS, _HALVES, _SECTIONS, _INTERLEAVED_SECTIONS = 0, 2, 8, 40  # rope's modes
_MOST_SCORES = 2**19  # for each head, to hold at once
_LARGEST_ROUNDED_SCORE = 32  # bfloat16 is then within 1/16 of each score that counts


def _rope(node: Node, x: Tensor, positions: Tensor, divisors: Tensor | None = None) -> Tensor:
    _, rotated, mode, *_, first = node.ints
    if mode not in (_NEIGHBOURS, _HALVES, _SECTIONS, _INTERLEAVED_SECTIONS):
        raise NotImplementedError(f"ROPE in mode {mode}")
    turn = _rotations(node, positions.reshape(-1, x.shape[1]), divisors)[:, None]
    part = x if rotated == x.shape[-1] else x[..., first : first + rotated]
    if mode == _NEIGHBOURS:
        pairs = torch.view_as_complex(part.unflatten(-1, (-1, 2)).contiguous())
        turned = torch.view_as_real(pairs * turn).flatten(-2)
    else:
        left, right = part.chunk(2, -1)
        turned = torch.cat([left * turn.real - right * turn.imag, left * turn.imag + right * turn.real], -1)
    return turned if part is x else torch.cat([x[..., :first], turned, x[..., first + rotated :]], -1)


def _rotations(node: Node, positions: Tensor, divisors: Tensor | None) -> Tensor:
    """Complex, [tokens, pairs]. `positions` has a row for each section."""
    base, slowing, yarn, magnitude = node.floats[5:9]
    pairs = torch.arange(node.ints[1] // 2, device=positions.device)
    frequencies = base ** (-pairs / len(pairs))
    if divisors is not None:
        frequencies = frequencies / divisors.flatten()[: len(pairs)]
    if yarn:  # pairs that turn often within the trained length keep their speed
        low, high = _yarn_range(node)
        kept = yarn * (1 - ((pairs - low) / max(0.001, high - low)).clamp(0, 1))
        frequencies = frequencies * (slowing * (1 - kept) + kept)
        magnitude *= 1 + 0.1 * math.log(1 / slowing)
    else:
        frequencies = frequencies * slowing
    by_pair = positions[_sections(node)] if node.ints[2] & _SECTIONS else positions
    angles = by_pair.T * (-frequencies if node.op == "ROPE_BACK" else frequencies)
    return torch.complex(magnitude * angles.cos(), magnitude * angles.sin())


def _yarn_range(node: Node) -> tuple[float, float]:
    _, rotated, _, is_exact, trained_length, *_ = node.ints
    base, fast, slow = node.floats[5], *node.floats[9:11]
    low, high = (rotated * math.log(trained_length / (turns * math.tau), base) / 2 for turns in (fast, slow))
    if not is_exact:
        low, high = math.floor(low), math.ceil(high)
    return max(0, low), min(rotated - 1, high)


def _sections(node: Node) -> list[int]:
    """Which of a token's four positions turns each pair."""
    sizes = node.ints[11:15]
    if node.ints[2] == _INTERLEAVED_SECTIONS:
        cycle = [place % 3 if place < 3 * sizes[place % 3] else 3 for place in range(sum(sizes))]
    else:
        cycle = [section for section, size in enumerate(sizes) for _ in range(size)]
    return [cycle[pair % len(cycle)] for pair in range(node.ints[1] // 2)]


def _flash_attention(
    node: Node,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    cells: Tensor | None = None,
    may_round: bool = False,
) -> Tensor:
    """With `cells`, each slice of the queries has its own list of the cache's rows, to which its mask refers."""
    scale, max_bias, cap = node.floats[:3]
    if mask is not None:
        mask = mask[:, :, : queries.shape[2]]
        if cells is not None:
            mask = mask.masked_fill(cells[0, 0, :, None, None] < 0, -math.inf)
        used = int(mask.amax((0, 1, 2)).isfinite().cumsum(0).argmax()) + 1  # the rest pads the cache
        mask = _with_alibi(tiled(mask[..., :used], [*queries.shape[:3], used]), queries.shape[1], max_bias)
        if cells is None:
            keys, values = keys[:, :, :used], values[:, :, :used]
        else:
            rows = cells[0, 0, :, :used].clamp(min=0)
            keys, values = (
                cache[0].index_select(1, rows.flatten()).unflatten(1, rows.shape).transpose(0, 1)
                for cache in (keys, values)
            )
    if not cap and sinks is None and len(keys) == len(queries) and keys.shape[1] == values.shape[1]:
        mixed = _in_bfloat16(queries * scale, keys, values, mask) if may_round and mask is not None else None
        if mixed is None:
            mixed = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
    else:
        scores = queries * scale @ grouped(keys, queries.shape).mT
        scores = cap * torch.tanh(scores / cap) if cap else scores
        mixed = _softmax(scores, mask, sinks) @ grouped(values, queries.shape)
    return mixed.transpose(1, 2)


def _in_bfloat16(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor | None:
    """On a CPU, over twice as fast as PyTorch's own attention. None where it would be too large or too coarse."""
    slices, heads, tokens, _ = queries.shape
    if tokens * keys.shape[2] > _MOST_SCORES or not mask.amax(-1).isfinite().all():
        return None
    by_key_head = slices, keys.shape[1], -1
    scores = queries.bfloat16().reshape(*by_key_head, keys.shape[3]) @ keys.bfloat16().mT
    scores = scores.reshape(slices, heads, tokens, -1) + mask.bfloat16()
    if scores.detach().amax(-1).abs().max() > _LARGEST_ROUNDED_SCORE:
        return None
    mixed = scores.softmax(-1).reshape(*by_key_head, keys.shape[2]) @ values.bfloat16()
    return mixed.reshape(slices, heads, tokens, -1).float()


def _soft_max(node: Node, x: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None) -> Tensor:
    scale, max_bias = node.floats[:2]
    if mask is not None:
        mask = _with_alibi(tiled(mask[:, :, : x.shape[2]], x.shape), x.shape[1], max_bias)
    return _softmax(x * scale, mask, sinks)


def _softmax(scores: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
    """A sink is one more score for each head, whose share is dropped. A row that sees nothing gets zeros."""
    if mask is None and sinks is None:
        return scores.softmax(-1)
    scores = scores if mask is None else scores + mask
    sink = scores.new_tensor(-1e30) if sinks is None else sinks.reshape(-1, 1, 1)
    return torch.cat([scores, sink.expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]


def _with_alibi(mask: Tensor, heads: int, max_bias: float) -> Tensor:
    """Under ALiBi, the mask holds distances, which each head weighs by its own slope."""
    if max_bias <= 0:
        return mask
    most = 2 ** int(math.log2(heads))
    steps = [head + 1 if head < most else head - most + 0.5 for head in range(heads)]
    return mask * mask.new_tensor([2 ** (-max_bias * step / most) for step in steps])[:, None, None]


def _lightning_indexer(node: Node, queries: Tensor, keys: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    scores = torch.einsum("sthe,ske->sthk", queries, keys[:, :, 0]).relu()
    return (scores * weights[:, 0, :, :, None]).sum(2)[:, None] + tiled(mask[:, :, : node.shape[2]], node.shape)


def _top_k_mask(
    node: Node,
    mask: Tensor,
    picks: Tensor,
    scores: Tensor | None = None,
    blocks: Tensor | None = None,
    extra: Tensor | None = None,
) -> Tensor:
    """Masks all but the picked cells, or the cells of the picked blocks, and the extra ones."""
    cells = mask.shape[-1]
    choices = blocks.shape[2] if blocks is not None else scores.shape[-1] if scores is not None else cells
    is_live = (picks >= 0) & (picks < choices)
    picks = picks.clamp(0, choices - 1)
    if scores is not None:
        is_live &= scores.gather(-1, picks) > -math.inf
    members = picks[..., None] if blocks is None else blocks[0, 0][picks]
    kept = members.where(is_live[..., None], -1).flatten(-2)
    kept = kept if extra is None else torch.cat([kept, extra], -1)
    is_kept = torch.zeros((*node.shape[:3], cells + 1), dtype=torch.bool, device=mask.device)
    is_kept.scatter_(-1, kept.where((kept >= 0) & (kept < cells), cells), True)
    return tiled(mask[:, :, : node.shape[2]], node.shape).where(is_kept[..., :cells], -math.inf)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "FLASH_ATTN_EXT": _flash_attention,
    "LIGHTNING_INDEXER": _lightning_indexer,
    "ROPE": _rope,
    "ROPE_BACK": _rope,
    "SOFT_MAX": _soft_max,
    "TOP_K_MASK": _top_k_mask,
}
