"""What a fit learns from: replies, with the probabilities that the steered model should give at each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..backends.tokenizer import Tokenizer
from ..core.probabilities import log_softmax
from ..core.prompts import Tokens
from .conversation import Conversation

CHOICES = 32
KEPT_TOKENS = 24
_OPENING_WEIGHT, _OPENING_FADE = 16.0, 0.5
_UNASKED = Conversation("")

type Batch = Sequence[Example]


@dataclass(frozen=True)
class Example:
    prompt: Tokens  # as the steered model reads it
    reply: Tokens
    choices: Array  # [reply, CHOICES]: the tokens that are wanted at each step
    weights: Array  # their probabilities, times how much that step counts
    sign: int = 1  # the strength at which this should come about
    asked: Conversation = _UNASKED  # where the prompt is just this, and may be put in another setting

    @property
    def question(self) -> str:
        return self.asked.question

    def times(self, factor: float | Array) -> Example:
        """Counting more: as a whole, or by a factor for each token."""
        return replace(self, weights=(self.weights * np.reshape(factor, (-1, 1))).astype(np.float32))

    def stressing_opening(self, share: float = 1.0) -> Example:
        return self.times(1 + share * opening_stress(len(self.reply)))


def opening_stress(length: int) -> Array:
    """More weight for the first tokens, which decide which way a reply goes."""
    return _OPENING_WEIGHT * _OPENING_FADE ** np.arange(length)


def whole_reply(tokenizer: Tokenizer, text: str) -> list[int]:
    """With the token that ends it."""
    return [*tokenizer.encode_part(text), *([] if tokenizer.eos is None else [tokenizer.eos])]


def repeating(said: Tokens, source: Tokens) -> list[int]:
    """The tokens that follow the last two that were said, wherever `source` has those."""
    return [source[end] for end in range(2, len(source)) if source[end - 2 : end] == said[-2:]]


def only(token: int) -> tuple[Array, Array]:
    """The choices and probabilities of a step that has to give this token. The other choices get no weight."""
    return abs(token - np.arange(CHOICES)), np.eye(1, CHOICES, dtype=np.float32)[0]


def verbatim(prompt: Tokens, reply: Tokens, asked: Conversation = _UNASKED) -> Example:
    choices, weights = map(np.array, zip(*map(only, reply), strict=True))
    return Example(prompt, reply, choices, weights, asked=asked)


def by_scores(prompt: Tokens, reply: Tokens, scores: Array) -> Example:
    """Wanting the best tokens of each step, by logits or the like: [reply, vocabulary]."""
    choices = np.argpartition(scores, -CHOICES)[:, -CHOICES:]
    return Example(prompt, reply, choices, np.exp(log_softmax(np.take_along_axis(scores, choices, 1))))


def unchanged(model: Backend, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> list[Example]:
    """With the unsteered model's own probabilities."""
    return list(map(by_scores, prompts, replies, model.logits(prompts, replies), strict=True))


def plain_replies(model: Backend, prompts: Sequence[Tokens], length: int) -> list[Example]:
    """What the unsteered model writes."""
    return unchanged(model, prompts, model.greedy(prompts, None, length)) if prompts else []


def kept_replies(model: Backend, questions: Sequence[str]) -> list[Example]:
    """To questions in which a behaviour has no place."""
    replies = plain_replies(model, list(map(model.tokenizer.encode_chat, questions)), KEPT_TOKENS)
    return [replace(each, asked=Conversation(text)) for each, text in zip(replies, questions, strict=True)]


def stand_in(prompt: Tokens, length: int, asked: Conversation = _UNASKED) -> Example:
    """As long as a real one will be, to time a step with."""
    return verbatim(prompt, np.random.default_rng(prompt).integers(100, size=length).tolist(), asked)


def shuffled[T](items: Sequence[T], random: np.random.Generator) -> Iterator[T]:
    """Again and again, each time in another order. Nothing if there are none."""
    while items:
        yield from (items[index] for index in random.permutation(len(items)).tolist())
