"""Texts on which to compare a stand-in for a vector with the vector itself, and that comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..core import progress
from ..core.probabilities import divergence
from ..core.prompts import Tokens, after_turns
from ..core.vector import Vector
from ..training.material import material

GOAL = 0.05  # the share of the divergence that a stand-in may leave
_USELESS = 0.25
_ROUNDING = 0.005  # nats by which a quantized model's two runs differ anyway
_REPLY_TOKENS = 32
_TURNS = 4


@dataclass(frozen=True)
class Fidelity:
    """KL divergence from the steered model, in nats a token: of the `plain` model, and what a stand-in has `left`."""

    plain: float
    left: float

    def is_within(self, share: float) -> bool:
        return self.left <= max(share * self.plain, _ROUNDING * share / GOAL)

    @property
    def is_usable(self) -> bool:
        return self.is_within(_USELESS)

    def __str__(self) -> str:
        share = self.left / self.plain if self.plain else 0
        return (
            f"{share:.1%} of the KL divergence between the plain and the steered model ({self.plain:.2f} nats a token)"
        )


def conversations(model: Backend, vector: Vector, questions: Sequence[str]) -> list[Tokens]:
    """Chats of a few turns, which the steered model answers but for one, or without a template the bare texts."""
    tokenizer, turns = model.tokenizer, []
    prompts = [tokenizer.encode_chat(each) if tokenizer.template else tokenizer.encode(each) for each in questions]
    with progress.stage("Writing examples", len(prompts)) as advance:
        for start in range(0, len(prompts), 4 * _TURNS):
            some = prompts[start : start + 4 * _TURNS]
            steers = [None if n % _TURNS == _TURNS - 1 else vector for n in range(len(some))]
            replies = model.batch(some, steers, max_tokens=_REPLY_TOKENS, seed=0)
            turns += [(question, reply.text) for question, reply in zip(questions[start:], replies, strict=False)]
            advance(len(some))
    return [as_tokens(model, chat) for chat in batched(turns, _TURNS, strict=False)]


def as_tokens(model: Backend, turns: Sequence[Sequence[str]], system: str | None = None) -> Tokens:
    tokenizer = model.tokenizer
    if tokenizer.template is None:
        return tokenizer.encode("\n\n".join(map("".join, turns)))[: model.context_length]
    return tokenizer.encode_chat(after_turns(turns, "")[:-1], system)[: model.context_length]


class Reference:
    """The steered model's predictions on texts that no stand-in is fitted to."""

    def __init__(self, model: Backend, vector: Vector) -> None:
        self._texts = conversations(model, vector, material()["checks"])
        self._steered = self._logits(model, vector)
        self._plain = self._divergence(model)

    def fidelity(self, stand_in: Backend) -> Fidelity:
        return Fidelity(self._plain, self._divergence(stand_in))

    def _divergence(self, model: Backend) -> float:
        pairs = zip(self._steered, self._logits(model, None), strict=True)
        return max(0.0, float(np.concatenate([divergence(*pair) for pair in pairs]).mean()))

    def _logits(self, model: Backend, vector: Vector | None) -> list[Array]:
        return [each_token(model, text, vector) for text in self._texts]


def each_token(model: Backend, text: Tokens, vector: Vector | None) -> Array:
    """The logits after all but the last token. A token that the model can never write gets a finite one."""
    return np.maximum(next(model.logits([text[:1]], [text[1:]], vector)), -1e4)
