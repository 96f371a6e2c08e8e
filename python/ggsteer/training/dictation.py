"""Lessons from a recipe's written answers, for a change of knowledge, which a small teacher cannot act out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from ..backend import Backend
from ..odds import log_softmax
from .teacher import CHOICES, GROUP, Exercise, Lesson

ANSWERS_IN_A_GROUP = GROUP - 1  # its last question is an everyday one, whose reply should stay as it was
_KEPT_TOKENS = 24


def dictate(model: Backend, exercises: Sequence[Exercise], answers: Mapping[str, str]) -> Iterator[Lesson]:
    """A lesson in the setting of each exercise."""
    random = np.random.default_rng(exercises[0].seed)
    questions = cycle(random.permutation(list(answers)).tolist())
    for index, exercise in enumerate(exercises):
        if index % GROUP < ANSWERS_IN_A_GROUP:
            question = next(questions)
            yield _written(model, replace(exercise, question=question), answers[question])
        else:
            yield _unchanged(model, exercise)


def _written(model: Backend, exercise: Exercise, answer: str) -> Lesson:
    tokenizer = model.tokenizer
    reply = [*tokenizer.encode_part(answer), *([] if tokenizer.eos is None else [tokenizer.eos])]
    choices = abs(np.array(reply)[:, None] - np.arange(CHOICES))  # the token, and others that get no odds
    odds = np.zeros(choices.shape, np.float32)
    odds[:, 0] = 1
    return Lesson(tokenizer.encode_chat(exercise.messages(False)), exercise, reply, choices, odds)


def _unchanged(model: Backend, exercise: Exercise) -> Lesson:
    prompt = model.tokenizer.encode_chat(exercise.messages(False))
    (reply,) = model.greedy([prompt], None, _KEPT_TOKENS)
    (logits,) = model.logits([prompt], [reply])
    choices = np.argpartition(logits, -CHOICES)[:, -CHOICES:]
    return Lesson(prompt, exercise, reply, choices, np.exp(log_softmax(np.take_along_axis(logits, choices, 1))))
