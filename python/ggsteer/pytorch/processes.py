"""Sharing work among the processes that torchrun or `accelerate launch` started. Alone, these do nothing."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

T = TypeVar("T")


def join(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")


def _is_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def own_part(items: Sequence[T]) -> Sequence[T]:
    if not _is_group():
        return items
    rank, size = distributed.get_rank(), distributed.get_world_size()
    return items[len(items) * rank // size : len(items) * (rank + 1) // size]


def summed(values: torch.Tensor) -> torch.Tensor:
    """In place."""
    if _is_group():
        distributed.all_reduce(values)
    return values


def gathered(own: list[T]) -> list[T]:
    if not _is_group():
        return own
    parts: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(parts, own)
    return [item for part in parts for item in part]
