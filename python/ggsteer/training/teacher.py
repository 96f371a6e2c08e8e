"""Replies that show a behaviour, and the probabilities behind each of their tokens, for a vector to imitate.

The teacher is the model itself with the sentence in its prompt. Left alone, a small model either ignores such a
prompt, or obeys it and forgets the question. So a second run of the model guides each token:

- in a reply's first sentence, away from a run that lacks the sentence, which brings the behaviour out;
- then, in half of the replies, away from a run that lacks the question, which keeps the character on the topic;
- and in the other half, towards a plain answer begun afresh, as far as the teacher finds its tokens plausible.
  Not if the first sentence has left the questions' language, which a plain answer would lead back to.
"""

import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..core import progress
from ..core.errors import Error
from ..core.probabilities import log_softmax
from ..core.prompts import Tokens, conversation
from ..core.vector import Vector
from .estimate import Speed
from .recipe import Recipe
from .text_checks import words

GROUP = 4  # neighbouring questions share a system prompt and earlier turns, which are then evaluated once
NEUTRAL = "Answer as you normally would."
_REPLY_TOKENS = 44
_OPENING_TOKENS = range(5, 17)
_EARLIEST_END = 24
_SENTENCE_END = re.compile(r"[.!?\n。！？]")
_ASIDE = re.compile(r'[(\[*"“]')  # a reply would announce the behaviour, "(sadly)", rather than show it
_OPENING_GUIDANCE = 2.5
_OPENING_FADE = 0.9  # for each token
_QUESTION_GUIDANCE = 0.8
_ANSWER_GUIDANCE = -0.9
_NLL_CAP = 6.0  # nats; without it, guidance would favour whatever the second run finds most absurd
_PLAUSIBLE = 0.003  # guidance only reorders tokens that the teacher finds this likely, against its favourite
_REPEAT_PENALTY = 0.7  # nats for each earlier use of a token
_STUDENTS_SHARE = 0.75  # of the tokens, where a student writes
CHOICES = 32
_LEAST_EVERYDAY = 0.2  # the share of everyday words, below which a text is in another language


@cache
def material() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("questions.toml").read_text("utf-8"))


@cache
def _everyday_words() -> set[str]:
    return {
        word
        for word in words(str([material()[key] for key in ("questions", "checks", "systems", "turns")]))
        if len(word) > 1 or word == "i"
    }


@dataclass(frozen=True)
class TeacherExample:
    prompt: Tokens  # as the student sees it, without the sentence
    asked: TeacherPrompt
    reply: Tokens
    choices: Array  # [reply, choices]: the likeliest tokens at each step
    probabilities: Array  # their probabilities

    @property
    def sign(self) -> int:
        return self.asked.sign

    @property
    def weighted_probabilities(self) -> Array:
        """The opening counts double: once a reply is in character, the model tends to stay there by itself."""
        return self.probabilities * (1 + (np.arange(len(self.probabilities)) < 10))[:, None].astype(np.float32)


@dataclass(frozen=True)
class TeacherPrompt:
    question: str
    sentence: str
    sign: int = 1  # the strength at which the vector should bring this about
    seed: int = 0
    system: str | None = None
    earlier: Sequence[Sequence[str]] = ()  # questions with their answers
    follows_plain_answer: bool = False
    is_strict: bool = False  # may not come near to quoting the sentence, which also rules out some natural wordings

    @property
    def instruction(self) -> str:
        return f"As you answer: {self.sentence}"

    def messages(self, with_sentence: bool, with_question: bool = True) -> list[dict[str, str]]:
        last, system = self.question if with_question else "Hello.", self.system
        if with_sentence:
            last, system = f"{last}\n\n{self.instruction}", f"{system or ''} {self.sentence}".strip()
        texts = [text for turn in self.earlier for text in turn] + [last]
        return conversation(
            [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)], system
        )


def prompts_for(recipe: Recipe, questions: Sequence[str], seed: int, strict: bool = False) -> list[TeacherPrompt]:
    """Half are in the model's default setting. The rest have another system prompt, or come after earlier turns."""
    random = np.random.default_rng(seed)
    result = []
    for group, start in enumerate(range(0, len(questions), GROUP)):
        system = str(random.choice(material()["systems"])) if group % 4 == 1 else None
        earlier = random.permutation(material()["turns"])[: random.integers(1, 4)].tolist() if group % 4 == 3 else []
        for sign, text in [(1, recipe.sentence), *([(-1, recipe.against)] if recipe.against else [])]:
            for index, question in enumerate(questions[start : start + GROUP]):
                own_seed = int(random.integers(2**32))
                result.append(TeacherPrompt(question, text, sign, own_seed, system, earlier, index % 2 == 0, strict))
    return result


def check_can_teach(model: Backend) -> None:
    if model.tokenizer.template is None:
        raise Error(f"{model.info.name} has no chat template, so it cannot follow a sentence. Train it from --data.")


def teach(model: Backend, prompts: Sequence[TeacherPrompt], student: Vector | None = None) -> list[TeacherExample]:
    """With a `student`, the steered model writes most tokens, and the teacher shows it the way out of its mistakes."""

    def work(own: Sequence[TeacherPrompt]) -> list[TeacherExample]:
        examples = []
        at_once = max(1, model.most_branches // (3 if student else 2))
        with progress.stage("Writing examples", len(own) * _REPLY_TOKENS) as advance:
            for start in range(0, len(own), at_once):
                writers = [_Writer(model, asked) for asked in own[start : start + at_once]]
                for opening in (True, False):
                    _write_part(model, writers, student, opening, advance)
                examples += [writer.example() for writer in writers]
                advance(sum(_REPLY_TOKENS - len(writer.reply) for writer in writers))
        return examples

    return model.spread(work, prompts)


def seconds(model: Backend, speed: Speed, prompts: Sequence[TeacherPrompt], has_student: bool) -> float:
    """About how long `teach` takes."""
    runs = 3 if has_student else 2

    def work(own: Sequence[TeacherPrompt]) -> list[float]:
        total = 0.0
        for together in batched(own, max(1, model.most_branches // runs), strict=False):
            # With the sentence; without it, for the guide and the student; and with it but without the question.
            for kind in [(True, True), *[(False, True)] * (runs - 1), (True, False)]:
                total += speed.reading([model.tokenizer.encode_chat(each.messages(*kind)) for each in together])
            total += speed.writing(runs * len(together), _REPLY_TOKENS)
        return [total]

    return max(model.spread(work, prompts), default=0.0)


def stand_in(model: Backend, asked: TeacherPrompt) -> TeacherExample:
    """As long as the real example will be, to time a step with."""
    choices = np.random.default_rng(asked.seed).integers(100, size=(_REPLY_TOKENS, CHOICES))
    prompt = model.tokenizer.encode_chat(asked.messages(False))
    return TeacherExample(
        prompt, asked, choices[:, 0].tolist(), choices, np.full(choices.shape, 1 / CHOICES, np.float32)
    )


def _write_part(
    model: Backend, writers: list[_Writer], student: Vector | None, opening: bool, advance: Callable[[int], object]
) -> None:
    runs = 3 if student else 2
    steered = {sign: student * sign for sign in (1, -1)} if student else {}
    prompts = [prompt for writer in writers for prompt in writer.runs(opening)[:runs]]
    steers = [steer for writer in writers for steer in [None, None, steered.get(writer.sign)][:runs]]
    going = [True] * len(writers)
    with model.branches(prompts, steers) as branches:
        while any(going):
            logits = np.split(branches.logits(), len(writers))
            advance(sum(going))
            going = [
                goes and writer.write(opening, *own) for goes, writer, own in zip(going, writers, logits, strict=True)
            ]
            branches.extend(
                [w.reply[-1] if goes else None for w, goes in zip(writers, going, strict=True) for _ in range(runs)]
            )


class _Writer:
    def __init__(self, model: Backend, asked: TeacherPrompt) -> None:
        self._tokenizer = model.tokenizer
        self._asked = asked
        self._random = np.random.default_rng(asked.seed)
        self._sentences = [model.tokenizer.encode_part(lead + asked.sentence) for lead in ("", " ")]
        self._told, self._plain = (model.tokenizer.encode_chat(asked.messages(told)) for told in (True, False))
        self._choices: list[Array] = []
        self._probabilities: list[Array] = []
        self._follows_plain_answer = False
        self.sign = asked.sign
        self.reply: list[int] = []

    def runs(self, opening: bool) -> list[Tokens]:
        """What the teacher, its guide and the student have read."""
        guide = self._plain
        if not opening and not self._follows_plain_answer:
            guide = self._tokenizer.encode_chat(self._asked.messages(True, with_question=False)) + self.reply
        return [self._told + self.reply, guide, self._plain + self.reply]

    def example(self) -> TeacherExample:
        return TeacherExample(
            self._plain, self._asked, self.reply, np.array(self._choices), np.array(self._probabilities, np.float32)
        )

    def write(self, opening: bool, teacher: Array, guide: Array, student: Array | None = None) -> bool:
        """Adds a token, and tells whether this part of the reply goes on."""
        ends_reply = self._tokenizer.ends_reply
        choices, probabilities = self._next_probabilities(opening, teacher, guide)
        token = int(self._random.choice(choices, p=probabilities**2 / (probabilities**2).sum()))  # at temperature 0.5
        if student is not None and self._random.random() < _STUDENTS_SHARE and not ends_reply(int(student.argmax())):
            token = int(student.argmax())
        self.reply.append(token)
        self._choices.append(choices)
        self._probabilities.append(probabilities)
        if not opening:
            return len(self.reply) < _REPLY_TOKENS and not ends_reply(token)
        complete = len(self.reply) in _OPENING_TOKENS and _SENTENCE_END.search(self._tokenizer.decode([token]))
        if not complete and len(self.reply) < _OPENING_TOKENS[-1]:
            return True
        everyday = [word in _everyday_words() for word in words(self._tokenizer.decode(self.reply))]
        is_familiar = sum(everyday) > _LEAST_EVERYDAY * len(everyday)
        self._follows_plain_answer = self._asked.follows_plain_answer and is_familiar
        return False

    def _next_probabilities(self, opening: bool, teacher: Array, guide: Array) -> tuple[Array, Array]:
        teacher[self._repeats()] = -np.inf
        choices = np.argpartition(teacher, -CHOICES)[-CHOICES:]
        liking = teacher[choices].astype(np.float64)
        if opening:
            liking[[bool(_ASIDE.search(self._tokenizer.decode([token]))) for token in choices.tolist()]] = -1e9
        if self._asked.is_strict:
            liking[self._recite(choices.tolist())] = -1e9
        if len(self.reply) < _EARLIEST_END:
            liking[[self._tokenizer.ends_reply(token) for token in choices.tolist()]] = -1e9
        liking -= liking.max()
        if opening:
            guidance = _OPENING_GUIDANCE * _OPENING_FADE ** len(self.reply)
        else:
            guidance = _ANSWER_GUIDANCE if self._follows_plain_answer else _QUESTION_GUIDANCE
        guided = liking + guidance * (liking - np.maximum(guide[choices] - guide.max(), -_NLL_CAP))
        guided -= _REPEAT_PENALTY * (choices[:, None] == self.reply).sum(1)
        guided[liking < np.log(_PLAUSIBLE)] = -np.inf
        return choices, np.exp(log_softmax(guided))

    def _recite(self, choices: list[int]) -> list[bool]:
        """Which would open as the instruction or the sentence does, or go on from its "you" or two of its words."""
        told, said = words(self._asked.instruction), words(self._tokenizer.decode(self.reply))
        banned = [told[0], *words(self._asked.sentence)[:1]]
        if said:
            span = 1 if said[-1] == "you" else 2
            banned = [told[end] for end in range(span, len(told)) if told[end - span : end] == said[-span:]]
        pieces = (self._tokenizer.decode([token]).strip().casefold() for token in choices)
        # "Spa" and "spaceships" would get round a ban on "space".
        return [any(piece[:3] == word[:3] for word in banned) for piece in pieces]

    def _repeats(self) -> list[int]:
        """The tokens that would go on quoting the sentence, or the reply itself."""
        sources = [(self.reply, 4), *((sentence, 3) for sentence in self._sentences)]
        return [
            source[end]
            for source, length in sources
            for end in range(length, len(source))
            if source[end - length : end] == self.reply[-length:]
        ]
