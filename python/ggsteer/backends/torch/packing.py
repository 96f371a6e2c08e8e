"""A batch of a prefix tree as the inputs of a transformers model."""

from dataclasses import dataclass
from typing import Any

import torch

from ...core.prefix_tree import TreeBatch


@dataclass(frozen=True)
class Packed:
    inputs: dict[str, Any]
    places: torch.Tensor  # of the batch's rows, among the flattened [batch, tokens]
    last_path: torch.Tensor | None = None  # the columns of the key-value cache that the batch's last path sees


def as_tree(batch: TreeBatch, module: Any) -> Packed:
    """One long row in which each token attends to its ancestors: `batch.kept[0]` of them are in the cache."""
    first, positions = torch.tensor(batch.first_path), torch.tensor(batch.positions)
    own = first[:, None]
    in_batch = (first <= own) & (own < first + torch.tensor(batch.path_count)) & (positions <= positions[:, None])
    in_cache = torch.arange(batch.kept[0]) < torch.tensor(batch.kept)[own]
    visible = torch.cat([in_cache, in_batch], 1)
    mask = torch.zeros(visible.shape, dtype=module.dtype).masked_fill(~visible, torch.finfo(module.dtype).min)
    inputs = {
        "input_ids": torch.tensor([batch.tokens]),
        "position_ids": positions[None],
        "attention_mask": mask[None, None],
    }
    return Packed(_on(module, inputs), torch.arange(len(positions)), visible[-1].nonzero()[:, 0])


def as_padded(batch: TreeBatch, module: Any) -> Packed:
    """A row for each path of a tree that shares nothing. The padding comes last, where no token looks."""
    paths, positions = torch.tensor(batch.first_path), torch.tensor(batch.positions)
    tokens = torch.zeros(len(batch.kept), max(batch.positions) + 1, dtype=torch.long)
    tokens[paths, positions] = torch.tensor(batch.tokens)
    return Packed(_on(module, {"input_ids": tokens}), paths * tokens.shape[1] + positions)


def _on(module: Any, inputs: dict[str, torch.Tensor]) -> dict[str, Any]:
    return {name: values.to(module.device) for name, values in inputs.items()}
