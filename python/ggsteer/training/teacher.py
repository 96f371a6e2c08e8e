"""Replies that show a behaviour, and the odds behind each of their tokens, for a vector to imitate.

The teacher is the model itself with the sentence in its prompt. Small models half ignore such a prompt, so the
teacher is guided: at each token, its difference from the plain model is amplified.
"""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ggsteer_convert import Array

from .. import progress
from ..backend import Backend
from ..tokenizer import Message, Tokens, conversation

GUIDANCE = 2.5
PLAUSIBLE = 0.01  # guidance only reorders tokens that the teacher finds this likely, against its favourite
TEMPERATURE = 0.7
CHOICES = 32
REPLY_TOKENS = 40
GROUP = 4  # neighbouring questions share a system prompt and earlier turns, which are then evaluated once
_SIDE_BY_SIDE = 32
REMIND = "{question} {sentence}"
FADE = 1.0


@cache
def material() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("questions.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Lesson:
    prompt: Tokens  # as the student sees it, without the sentence
    teacher_prompt: Tokens
    reply: Tokens
    choices: Array  # [reply, CHOICES]: the likeliest tokens at each step
    odds: Array  # their probabilities
    sign: int  # the strength at which the vector should teach this


@dataclass(frozen=True)
class Exercise:
    messages: list[Message]
    sentence: str
    sign: int
    seed: int

    def with_sentence(self) -> list[Message]:
        *earlier, question = self.messages
        system = [message["content"] for message in earlier if message["role"] == "system"]
        reminded = {"role": "user", "content": REMIND.format(question=question['content'], sentence=self.sentence)}
        turns = [message for message in earlier if message["role"] != "system"]
        return conversation([*turns, reminded], " ".join([*system, self.sentence]))


def exercises(sentence: str, against: str | None, questions: Sequence[str], seed: int) -> list[Exercise]:
    """Half are in the model's default setting. The rest have another system prompt, or come after earlier turns."""
    random = np.random.default_rng(seed)
    result = []
    for group, start in enumerate(range(0, len(questions), GROUP)):
        system = str(random.choice(material()["systems"])) if group % 4 == 1 else None
        earlier = random.permutation(material()["turns"])[: random.integers(1, 4)] if group % 4 == 3 else []
        turns = [{"role": role, "content": str(text)} for turn in earlier for role, text in zip(("user", "assistant"), turn, strict=True)]
        for sign, text in [(1, sentence), *([(-1, against)] if against else [])]:
            for question in questions[start : start + GROUP]:
                messages = conversation([*turns, *conversation(question)], system)
                result.append(Exercise(list(messages), text, sign, int(random.integers(2**32))))
    return result


def teach(model: Backend, exercises: Sequence[Exercise], tokens: int = REPLY_TOKENS) -> list[Lesson]:
    def work(own: Sequence[Exercise]) -> list[Lesson]:
        parts = [own[start : start + _SIDE_BY_SIDE] for start in range(0, len(own), _SIDE_BY_SIDE)]
        with progress.stage("Writing examples", len(own) * tokens) as advance:
            return [lesson for part in parts for lesson in _teach(model, part, tokens, advance)]

    return model.spread(work, exercises)


def _teach(model: Backend, exercises: Sequence[Exercise], tokens: int, advance: Any) -> list[Lesson]:
    encode = model.tokenizer.encode_chat
    plain = [encode(exercise.messages) for exercise in exercises]
    prompted = [encode(exercise.with_sentence()) for exercise in exercises]
    writers = [_Writer(model, exercise) for exercise in exercises]
    with model.branches(plain + prompted, [None] * 2 * len(writers)) as branches:
        for step in range(tokens):
            without, with_sentence = np.split(branches.logits(), 2)
            chosen = [writer.write(*logits) for writer, *logits in zip(writers, with_sentence, without, strict=True)]
            advance(len(writers))
            if step + 1 == tokens or all(token is None for token in chosen):
                break
            branches.extend(chosen * 2)
    return [
        Lesson(student, teacher, writer.reply, np.array(writer.choices), np.array(writer.odds, np.float32), exercise.sign)
        for student, teacher, writer, exercise in zip(plain, prompted, writers, exercises, strict=True)
    ]


class _Writer:
    def __init__(self, model: Backend, exercise: Exercise) -> None:
        self._ends_reply = model.tokenizer.ends_reply
        self._random = np.random.default_rng(exercise.seed)
        self._sentences = [model.tokenizer.encode_part(lead + exercise.sentence) for lead in ("", " ")]
        self.reply: list[int] = []
        self.choices: list[Array] = []
        self.odds: list[Array] = []

    def write(self, teacher: Array, plain: Array) -> int | None:
        """The next token, or None once the reply has ended."""
        if self.reply and self._ends_reply(self.reply[-1]):
            return None
        teacher[self._repeats()] = -np.inf
        choices = np.argpartition(teacher, -CHOICES)[-CHOICES:]
        teacher, plain = teacher[choices], plain[choices]
        guidance = 1 + (GUIDANCE - 1) * FADE ** len(self.reply)
        guided = np.where(teacher >= teacher.max() + np.log(PLAUSIBLE), plain + guidance * (teacher - plain), -np.inf)
        odds = np.exp((guided - guided.max()).astype(np.float64) / TEMPERATURE)
        odds /= odds.sum()
        self.reply.append(int(self._random.choice(choices, p=odds)))
        self.choices.append(choices)
        self.odds.append(odds)
        return None if self._ends_reply(self.reply[-1]) else self.reply[-1]

    def _repeats(self) -> list[int]:
        """The tokens that would go on quoting the sentence, or the reply itself."""
        sources = [(self.reply, 4), *((sentence, 2) for sentence in self._sentences)]
        return [
            source[end]
            for source, length in sources
            for end in range(length, len(source))
            if source[end - length : end] == self.reply[-length:]
        ]
