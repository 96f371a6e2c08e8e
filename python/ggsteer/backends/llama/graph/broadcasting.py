"""ggml's two ways of stretching an operand. Axes of one entry are left for PyTorch to broadcast."""

from collections.abc import Sequence

from torch import Tensor


def tiled(x: Tensor, shape: Sequence[int]) -> Tensor:
    """a b becomes a b a b."""
    repeats = [1 if has == 1 else wanted // has for has, wanted in zip(x.shape, shape, strict=True)]
    return x.repeat(repeats) if max(repeats) > 1 else x


def grouped(x: Tensor, shape: Sequence[int]) -> Tensor:
    """a b becomes a a b b, along the two outer axes, as heads that share their keys need."""
    for axis in (0, 1):
        if 1 < x.shape[axis] < shape[axis]:
            x = x.repeat_interleave(shape[axis] // x.shape[axis], axis)
    return x
