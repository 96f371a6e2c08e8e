"""A wave of a prefix tree as the inputs of a transformers model."""

from dataclasses import dataclass
from typing import Any

import torch

from ..prefix_tree import Wave


@dataclass(frozen=True)
class Packed:
    inputs: dict[str, Any]
    places: torch.Tensor  # of the wave's rows, among the flattened [batch, tokens]
    last_path: torch.Tensor | None = None  # the columns of the key-value cache that the wave's last path sees


def as_tree(wave: Wave, module: Any) -> Packed:
    """One long row in which each token attends to its ancestors: `wave.kept[0]` of them are in the cache."""
    first, positions = torch.tensor(wave.first_path), torch.tensor(wave.positions)
    own = first[:, None]
    in_wave = (first <= own) & (own < first + torch.tensor(wave.path_count)) & (positions <= positions[:, None])
    in_cache = torch.arange(wave.kept[0]) < torch.tensor(wave.kept)[own]
    visible = torch.cat([in_cache, in_wave], 1)
    mask = torch.zeros(visible.shape, dtype=module.dtype).masked_fill(~visible, torch.finfo(module.dtype).min)
    inputs = {
        "input_ids": torch.tensor([wave.tokens]),
        "position_ids": positions[None],
        "attention_mask": mask[None, None],
    }
    return Packed(_on(module, inputs), torch.arange(len(positions)), visible[-1].nonzero()[:, 0])


def as_padded(wave: Wave, module: Any) -> Packed:
    """A row for each path of a tree that shares nothing. The padding comes last, where no token looks."""
    paths, positions = torch.tensor(wave.first_path), torch.tensor(wave.positions)
    tokens = torch.zeros(len(wave.kept), max(wave.positions) + 1, dtype=torch.long)
    tokens[paths, positions] = torch.tensor(wave.tokens)
    return Packed(_on(module, {"input_ids": tokens}), paths * tokens.shape[1] + positions)


def _on(module: Any, inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    return {name: values.to(module.device) for name, values in inputs.items()}
