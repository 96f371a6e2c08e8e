"""Choosing the next token, with llama.cpp's samplers."""

import secrets
import weakref
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypedDict

import llama_cpp

from ..errors import Error, finite
from ..tokenizer import Tokens
from .context import Context

_PENALTY_WINDOW = 64


class Sampling(TypedDict, total=False):
    """The options of a reply. `DEFAULTS` holds their defaults."""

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
    ignore_end: bool  # go on past the model's end-of-reply token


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
    "seed": (-(2**63), 2**64),
}


def with_defaults(options: Sampling) -> Sampling:
    given: dict[str, Any] = dict(options)
    for name, value in given.items():
        if name not in DEFAULTS:
            raise Error(f"There is no option {name!r}; there are {', '.join(DEFAULTS)}.")
        if name in _RANGES and not (value is None and name in ("max_tokens", "seed")):
            low, high = _RANGES[name]
            if isinstance(high, int) and not isinstance(value, Integral):
                raise Error(f"{name} must be a whole number, not {value!r}.")
            if not low <= finite(value, name) <= high:
                raise Error(f"{name} must be from {low:g} to {high:g}, not {value}.")
    return {**DEFAULTS, **options}


class Sampler:
    def __init__(self, options: Sampling, vocabulary_size: int, prompt: Tokens) -> None:
        penalties = (options["repeat_penalty"], options["frequency_penalty"], options["presence_penalty"])
        penalises = penalties != (1, 0, 0)
        greedy = options["temperature"] < 1e-6
        self._chain = None
        if greedy and not penalises:
            return
        stages = [llama_cpp.llama_sampler_init_penalties(vocabulary_size, _PENALTY_WINDOW, *penalties)] if penalises else []
        if greedy:
            stages.append(llama_cpp.llama_sampler_init_greedy())
        else:
            seed = secrets.randbits(32) if options["seed"] is None else options["seed"]
            stages += [
                llama_cpp.llama_sampler_init_top_k(options["top_k"]),
                llama_cpp.llama_sampler_init_top_p(options["top_p"], 1),
                llama_cpp.llama_sampler_init_min_p(options["min_p"], 1),
                llama_cpp.llama_sampler_init_temp(options["temperature"]),
                llama_cpp.llama_sampler_init_dist(seed % llama_cpp.LLAMA_DEFAULT_SEED),  # that one means random
            ]
        self._chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain)
        for stage in stages:
            llama_cpp.llama_sampler_chain_add(self._chain, stage)
        for token in prompt[-_PENALTY_WINDOW:] if penalises else ():
            llama_cpp.llama_sampler_accept(stages[0], token)

    def choose(self, context: Context, row: int, likeliest: int) -> int:
        if self._chain is None:
            return likeliest
        return llama_cpp.llama_sampler_sample(self._chain, context.pointer, row)
