"""The options of a reply, for the API and the command line alike."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict

from .errors import Error, finite


class Sampling(TypedDict, total=False):
    """`DEFAULTS` holds their defaults."""

    max_tokens: int | None  # None: until the model stops or the context is full
    temperature: float  # 0 takes the likeliest token
    top_k: int  # 0: off
    top_p: float
    min_p: float
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    ignore_end: bool  # never choose the token that ends the reply
    logprobs: int | None  # each token carries its log-probability, and those of this many likeliest tokens
    json_schema: Mapping[str, Any] | None  # the reply is JSON that fits it


DEFAULTS = Sampling(
    max_tokens=1024,
    temperature=0.8,
    top_k=40,
    top_p=0.95,
    min_p=0.05,
    repeat_penalty=1.0,
    frequency_penalty=0.0,
    presence_penalty=0.0,
    seed=None,
    stop=(),
    ignore_end=False,
    logprobs=None,
    json_schema=None,
)
_RANGES = {
    "max_tokens": (0, 2**31 - 1),
    "temperature": (0, 100.0),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1.0),
    "min_p": (0, 1.0),
    "repeat_penalty": (0.01, 100.0),
    "frequency_penalty": (-100, 100.0),
    "presence_penalty": (-100, 100.0),
    "logprobs": (0, 20),
    "seed": (-(2**63), 2**64),
}


def with_defaults(options: Sampling) -> Sampling:
    given: dict[str, Any] = dict(options)
    for name, value in given.items():
        if name not in DEFAULTS:
            raise Error(f"There is no option {name!r}; there are {', '.join(DEFAULTS)}.")
        if name in _RANGES and not (value is None and name in ("max_tokens", "seed", "logprobs")):
            low, high = _RANGES[name]
            if isinstance(high, int) and not isinstance(value, Integral):
                raise Error(f"{name} must be a whole number, not {value!r}.")
            if not low <= finite(value, name) <= high:
                raise Error(f"{name} must be from {low:g} to {high:g}, not {value}.")
    return {**DEFAULTS, **options}
