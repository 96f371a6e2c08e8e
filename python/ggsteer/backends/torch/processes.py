"""Sharing work among the processes that torchrun or `accelerate launch` started. Alone, these do nothing.

Every process must then make the same calls. What they exchange is small, so it always goes through the CPU.
"""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as distributed


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@cache
def _group() -> Any:
    """Our own, because the caller's may be for GPUs only."""
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    return distributed.new_group(backend="gloo")


def own_part[T](items: Sequence[T]) -> Sequence[T]:
    if not launched():
        return items
    rank, size = _group().rank(), _group().size()
    return items[len(items) * rank // size : len(items) * (rank + 1) // size]


def summed(values: torch.Tensor) -> torch.Tensor:
    if not launched():
        return values
    total = values.cpu()
    distributed.all_reduce(total, group=_group())
    return total.to(values.device)


def gathered[T](own: list[T]) -> list[T]:
    if not launched():
        return own
    parts: list[Any] = [None] * _group().size()
    distributed.all_gather_object(parts, own, group=_group())
    return [item for part in parts for item in part]
