"""Examples from a recipe's written answers, for a change of knowledge, which a small teacher cannot act out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from ..backends.interface import Backend
from ..core.probabilities import log_softmax
from .teacher import CHOICES, GROUP, TeacherExample, TeacherPrompt

ANSWERS_IN_A_GROUP = GROUP - 1  # its last question is an everyday one, whose reply should stay as it was
_KEPT_TOKENS = 24


def from_answers(
    model: Backend, prompts: Sequence[TeacherPrompt], answers: Mapping[str, str]
) -> Iterator[TeacherExample]:
    """An example in the setting of each prompt."""
    random = np.random.default_rng(prompts[0].seed)
    questions = cycle(random.permutation(list(answers)).tolist())
    for index, asked in enumerate(prompts):
        if index % GROUP < ANSWERS_IN_A_GROUP:
            question = next(questions)
            yield _written(model, replace(asked, question=question), answers[question])
        else:
            yield _unchanged(model, asked)


def _written(model: Backend, asked: TeacherPrompt, answer: str) -> TeacherExample:
    tokenizer = model.tokenizer
    reply = [*tokenizer.encode_part(answer), *([] if tokenizer.eos is None else [tokenizer.eos])]
    choices = abs(np.array(reply)[:, None] - np.arange(CHOICES))  # the token, and others that get no probabilities
    probabilities = np.zeros(choices.shape, np.float32)
    probabilities[:, 0] = 1
    return TeacherExample(tokenizer.encode_chat(asked.messages(False)), asked, reply, choices, probabilities)


def _unchanged(model: Backend, asked: TeacherPrompt) -> TeacherExample:
    prompt = model.tokenizer.encode_chat(asked.messages(False))
    (reply,) = model.greedy([prompt], None, _KEPT_TOKENS)
    (logits,) = model.logits([prompt], [reply])
    choices = np.argpartition(logits, -CHOICES)[:, -CHOICES:]
    return TeacherExample(prompt, asked, reply, choices, np.exp(log_softmax(np.take_along_axis(logits, choices, 1))))
