"""Choosing the next token, with llama.cpp's sampler chain."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import llama_cpp

from ggsteer_convert import Array

from ....core.errors import Error
from ....core.prompts import Tokens
from ....core.sampling import NUMBERS, Sampling, checked
from ...chat import Session
from .. import _tap
from ..context import Context
from ..native import Quiet, address, bridge
from ..weights import Weights
from .schemas import as_enforced

_NATIVE = {*NUMBERS, "samplers", "dry_sequence_breakers", "grammar", "reasoning_budget"}
_AFTER_TOP_K = {"top_k", "top_p", "min_p", "temperature"}  # they never choose a token that top-k has dropped


def llama_defaults() -> Sampling:
    usual: Any = bridge().Options()
    found: Any = {name: getattr(usual, name) for name in sorted(_NATIVE)}
    return found


def model_defaults(weights: Weights) -> Sampling:
    """The sampling options that its file carries."""
    found: Any = {}
    if sequence := weights.field("general.sampling.sequence"):
        found["samplers"] = sequence.split(";")
    for name, number in NUMBERS.items():
        if number.key and (value := weights.field(f"general.sampling.{number.key}")):
            with suppress(ValueError):  # such as a top_k of −1
                found |= checked({name: type(number.high)(value)})
    return found


class Sampler:
    def __init__(self, options: Sampling, weights: Weights, prompt: Tokens, session: Session | None) -> None:
        native, usual = bridge().Options(), bridge().Options()
        given: dict[str, Any] = {name: value for name, value in options.items() if name in _NATIVE}
        try:
            for name, value in given.items():
                setattr(native, name, value)
            if len(native.samplers) < len(given.get("samplers", ())):
                known = ", ".join([*usual.samplers, "adaptive_p"])
                raise Error(f"{given['samplers']!r:.100} names a sampler that is not among {known}.")
            if "seed" in options:
                native.seed = (options["seed"] or 0) % llama_cpp.LLAMA_DEFAULT_SEED  # that one means random
            if session:
                native.follow(session.native)
            elif (schema := options.get("json_schema")) is not None:
                native.grammar = bridge().schema_grammar(as_enforced(schema))
            changed = {name for name in _NATIVE if getattr(native, name) != getattr(usual, name)}
            # The chain spends most of its time listing the vocabulary, which the commonest settings can do without.
            is_plain = changed <= _AFTER_TOP_K and not (
                _suppresses_tokens(weights) or options.get("post_sampling_probs")
            )
            self._is_greedy = is_plain and native.temperature < 1e-6
            self._head = native.top_k if is_plain else 0
            with Quiet() as log:
                self._native = bridge().Sampler(weights.address, native, [] if is_plain else prompt)
        except Error:
            raise
        except (RuntimeError, ValueError, TypeError) as fault:
            reason = log.reason if "parse grammar" in str(fault) else " ".join(str(fault).split())
            raise Error(f"llama.cpp cannot sample with these options: {reason:.300}.") from fault

    def choose(self, context: Context, row: int, logits: Array, likeliest: int) -> int:
        """`logits` are the context's own for that row, so a change to them counts."""
        if self._is_greedy:
            return likeliest
        if self._head:
            return _tap.sample_head(address("llama_sampler_apply"), self._native.chain, logits, self._head)
        with _following_grammar():
            return self._native.sample(context.address, row)

    def candidates(self, most: int) -> dict[int, float]:
        """With `post_sampling_probs`: the likeliest tokens of the last choice, and the chosen one."""
        return dict(self._native.candidates(most))

    def accept(self, token: int) -> None:
        if not self._is_greedy and not self._head:  # those two remember nothing
            with _following_grammar():
                self._native.accept(token)


@contextmanager
def _following_grammar() -> Iterator[None]:
    try:
        with Quiet():
            yield
    except RuntimeError as fault:
        raise Error(f"The reply cannot go on as its grammar demands: {fault}.") from fault


def _suppresses_tokens(weights: Weights) -> bool:
    count = ctypes.c_int32()
    llama_cpp.llama_vocab_get_suppress_tokens(weights.vocabulary, ctypes.pointer(count))
    return count.value > 0
