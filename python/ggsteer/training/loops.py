"""Examples that lead a dial out of its loops.

A vector favours the marks of its behaviour at every token, so a weak model says them again and again. The teacher's
corrections are too short and too varied to cure that. Here the steered model writes alone, and learns from its own
probabilities: without the tokens that repeat it, with more of the behaviour in the opening and less after it.
"""

from collections.abc import Sequence

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..core.probabilities import log_softmax
from ..core.prompts import Tokens
from ..core.vector import Vector
from .examples import Example, by_scores, repeating

REPLY_TOKENS = 48
_MOST_REPEATS = 0.06  # of the tokens, in replies that do not loop
_REPEAT_PENALTY = 12.0  # nats
_GUIDANCE = 0.5  # away from the plain model in the opening, and towards it afterwards
_OPENING_TOKENS = 12  # at least; it lasts until the behaviour has shown
_TELLING = 6.0  # nats by which the dial makes a token likelier, where that token is the behaviour itself
_OPENING_WEIGHT = 3.0  # as much in all as the rest, or the dial would only grow weaker


def corrections(model: Backend, dial: Vector, questions: Sequence[str]) -> list[Example]:
    """Empty if its replies to these questions do not loop. Code has to repeat itself, so it is left out."""
    prompts = list(map(model.tokenizer.encode_chat, questions))
    steps: list[Array] = []

    def keeping(logits: Array) -> Array:
        steps.append(log_softmax(logits))
        return logits

    replies = model.greedy(prompts, dial, REPLY_TOKENS, keeping)
    prose = [index for index, reply in enumerate(replies) if "```" not in model.tokenizer.decode(reply)]
    prompts, replies = [prompts[index] for index in prose], [replies[index] for index in prose]
    repeats = [token in _repeats(reply[:place]) for reply in replies for place, token in enumerate(reply)]
    if sum(repeats) <= _MOST_REPEATS * len(repeats):
        return []
    return [
        corrected(prompt, reply, np.array([step[index] for step in steps[: len(reply)]]), log_softmax(plain))
        for index, prompt, reply, plain in zip(prose, prompts, replies, model.logits(prompts, replies), strict=True)
    ]


def corrected(prompt: Tokens, reply: Tokens, steered: Array, plain: Array) -> Example:
    """From the log-probabilities of each step, [reply, vocabulary]."""
    places, contrast = np.arange(len(reply)), steered - plain
    first_telling = int((contrast[places, reply] >= _TELLING).argmax())
    is_opening = places <= max(first_telling, _OPENING_TOKENS - 1)
    scores = steered + _GUIDANCE * np.where(is_opening[:, None], contrast.clip(max=_TELLING), -contrast)
    for place in range(len(reply)):
        scores[place, _repeats(reply[:place])] -= _REPEAT_PENALTY
    return by_scores(prompt, reply, scores).times(np.where(is_opening, _OPENING_WEIGHT, 1))


def _repeats(said: Tokens) -> list[int]:
    return repeating(said, said)
