"""Files only: plain arrays in and out. Layer N is the output of block N, whatever the file calls it."""

from typing import Any

import numpy as np

type Array = np.ndarray[Any, np.dtype[Any]]

NEEDS_TORCH = "It holds PyTorch tensors, which only PyTorch reads."


class FileError(ValueError):
    """A file cannot be read or written. The message names the cause and, where there is one, the remedy."""
