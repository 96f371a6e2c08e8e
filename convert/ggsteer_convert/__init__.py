"""Files only: plain arrays in and out. Layer N is the output of block N, whatever the file calls it."""

from typing import Any

import numpy as np

type Array = np.ndarray[Any, np.dtype[Any]]


class Error(ValueError):
    """Something was refused. The message names the cause and, where there is one, the remedy."""
