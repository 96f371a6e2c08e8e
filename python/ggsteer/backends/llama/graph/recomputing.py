"""Gradient checkpointing whose forward pass builds no autograd graph at all.

PyTorch's own either builds one, whose many small objects fragment the heap, or does not work with `autograd.grad`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Recomputed(torch.autograd.Function):
    """`Recomputed.apply(compute, *inputs)` is `compute(*inputs)`, which must take all that it learns from as inputs."""

    @staticmethod
    def forward(context: Any, compute: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> tuple[Tensor, ...]:
        context.compute = compute
        context.save_for_backward(*inputs)
        context.set_materialize_grads(False)
        return tuple(compute(*inputs))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = context.needs_input_grad[1:]
        inputs = [x.detach().requires_grad_(need) for x, need in zip(context.saved_tensors, needs, strict=True)]
        with torch.enable_grad():
            outputs = context.compute(*inputs)
        reached = [
            (y, given) for y, given in zip(outputs, gradients, strict=True) if given is not None and y.requires_grad
        ]
        torch.autograd.backward([y for y, _ in reached], [given for _, given in reached])
        return None, *(x.grad for x in inputs)
