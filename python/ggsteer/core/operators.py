"""The operators with which a rule can apply its vector. `--steer`, the server and the back end all read this table.

With `h` a block's output, `v` the direction, `u` its unit vector and `s` the strength, the tap knows three edits:

add        h + s·v
piecewise  h + s·sign(h·v)·v
confine    h + s·(clip(h·u, low, high) − h·u)·u
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Operator:
    edit: Literal["add", "piecewise", "confine"]
    bounds: Callable[[float], tuple[float, float]] = lambda value: (0.0, 0.0)  # low and high, from the rule's value
    takes_value: bool = False


OPERATORS = {
    "add": Operator("add"),
    "remove": Operator("confine"),
    "clamp": Operator("confine", lambda value: (value, value), takes_value=True),
    "cap": Operator("confine", lambda value: (-math.inf, value), takes_value=True),
    "floor": Operator("confine", lambda value: (value, math.inf), takes_value=True),
    "piecewise": Operator("piecewise"),
}
