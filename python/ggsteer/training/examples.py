"""What a fit learns from: replies, with the probabilities that the steered model should give at each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..backends.tokenizer import Tokenizer
from ..core.probabilities import log_softmax
from ..core.prompts import Tokens

CHOICES = 32
_OPENING_WEIGHT, _OPENING_FADE = 6.0, 0.65

type Batch = Sequence[Example]


@dataclass(frozen=True)
class Example:
    prompt: Tokens  # as the steered model reads it
    reply: Tokens
    choices: Array  # [reply, CHOICES]: the tokens that are wanted at each step
    weights: Array  # their probabilities, times how much that step counts
    sign: int = 1  # the strength at which this should come about
    question: str = ""  # where the prompt is just this, and may be put in another setting

    def times(self, factor: float | Array) -> Example:
        """Counting more: as a whole, or by a factor for each token."""
        return replace(self, weights=(self.weights * np.reshape(factor, (-1, 1))).astype(np.float32))

    def stressing_opening(self) -> Example:
        """The first tokens decide which way a reply goes."""
        return self.times(1 + _OPENING_WEIGHT * _OPENING_FADE ** np.arange(len(self.reply)))


def whole_reply(tokenizer: Tokenizer, text: str) -> list[int]:
    """With the token that ends it."""
    return [*tokenizer.encode_part(text), *([] if tokenizer.eos is None else [tokenizer.eos])]


def verbatim(prompt: Tokens, reply: Tokens, question: str = "") -> Example:
    choices = abs(np.array(reply)[:, None] - np.arange(CHOICES))  # the token, and others that get no weight
    weights = np.zeros(choices.shape, np.float32)
    weights[:, 0] = 1
    return Example(prompt, reply, choices, weights, question=question)


def unchanged(model: Backend, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> list[Example]:
    """With the unsteered model's own probabilities."""
    examples = []
    for prompt, reply, logits in zip(prompts, replies, model.logits(prompts, replies), strict=True):
        choices = np.argpartition(logits, -CHOICES)[:, -CHOICES:]
        examples.append(Example(prompt, reply, choices, np.exp(log_softmax(np.take_along_axis(logits, choices, 1)))))
    return examples


def plain_replies(model: Backend, prompts: Sequence[Tokens], length: int) -> list[Example]:
    """What the unsteered model writes."""
    return unchanged(model, prompts, model.greedy(prompts, None, length)) if prompts else []


def stand_in(prompt: Tokens, length: int, question: str = "") -> Example:
    """As long as a real one will be, to time a step with."""
    return verbatim(prompt, np.random.default_rng(prompt).integers(100, size=length).tolist(), question)


def shuffled[T](items: Sequence[T], random: np.random.Generator) -> Iterator[T]:
    """Again and again, each time in another order. Nothing if there are none."""
    while items:
        yield from (items[index] for index in random.permutation(len(items)).tolist())
