"""From a sentence to an uncalibrated vector: a teacher writes examples, and `distill` or `quick` fits them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from ..backend import Backend
from ..errors import Error, require_extra, warn
from ..runtime.model import Model
from ..vector import Vector
from . import dictation, teacher
from .estimate import Estimate, Speed
from .recipes import DEFAULT_METHOD, Recipe
from .teacher import GROUP, Exercise, Lesson
from .text_checks import echoes
lazy from . import distill, quick

_QUESTIONS = {"distill": [32, 20], "quick": [20]}  # in each round
_STAGES = "Writing examples", "Fitting"  # of each round
_RECITAL_QUESTIONS, _RECITAL_TOKENS = 16, 32


class SentenceTrainer:
    """Whatever would keep the method from running is an error here, before any long work."""

    def __init__(
        self,
        model: Backend,
        recipe: Recipe,
        method: str | None = None,
        layers: list[int] | None = None,
        effort: float = 1.0,
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        teacher.check_can_teach(model)
        self.method = method or DEFAULT_METHOD
        if self.method not in _QUESTIONS:
            raise Error(f"A sentence is trained by distill or quick, not {method!r}, which needs a data set.")
        self._model = model
        self._recipe = recipe
        self._layers = layers or model.steerable_layers()
        self._effort = effort
        self._seed = seed
        self._student = None
        if self.method == "distill":
            require_extra("train", "Training from a sentence")
            self._student = model.differentiable(device)
        elif not isinstance(model, Model):
            raise Error("quick runs in llama.cpp. With a checkpoint, use distill.")
        elif recipe.written:
            warn("quick is too coarse to learn the recipe's written answers. They need distill.")
        check_can_steer(model, self._layers)

    def estimate(self, speed: Speed) -> Estimate:
        rounds = self._rounds(strict=False)
        taught = [[each for each in exercises if each.sign not in self._recipe.written] for exercises in rounds]
        writing = [teacher.seconds(self._model, speed, each, bool(number)) for number, each in enumerate(taught)]
        first = [teacher.stand_in(self._model, exercise) for exercise in rounds[0]]
        if not self._student:
            return Estimate(list(zip(_STAGES, (writing[0], quick.seconds(speed, first)), strict=True)))
        step = distill.timed_step(self._student, first, self._layers)
        fitting = [distill.steps(count) * step.seconds for count in (len(first), 2 * len(rounds[1]))]
        stages = [each for pair in zip(writing, fitting, strict=True) for each in zip(_STAGES, pair, strict=True)]
        return Estimate(stages, step.memory, step.gpu_memory)

    def fit(self, strict: bool = False) -> Vector:
        """A `strict` teacher keeps further from the sentence's own words."""
        model, layers, seed = self._model, self._layers, self._seed
        rounds = self._rounds(strict)
        model.forget()
        first = self._lessons(rounds[0], None)
        if self._student:
            sizes = distill.typical_sizes(self._student, first, layers)
            draft = distill.fit(self._student, first, layers, sizes, seed)
            corrections = self._lessons(rounds[1], Vector(dict(zip(layers, draft, strict=True))))
            directions = distill.fit(self._student, corrections + first[: len(corrections)], layers, sizes, seed, draft)
        else:
            assert isinstance(model, Model)
            directions = quick.fit(model, first, layers)
        sentence, against = self._recipe.sentence, self._recipe.against
        facts = replace(model.shape.facts(), method=self.method, sentence=sentence, against=against, seed=seed)
        return Vector(dict(zip(layers, directions, strict=True)), facts)

    def _rounds(self, strict: bool) -> list[list[Exercise]]:
        recipe = self._recipe
        everyday = cycle(teacher.material()["questions"])
        own = cycle(recipe.questions) if recipe.questions else everyday
        questions = (next(source) for source in cycle([own, own, own, everyday]))
        fewest_groups = math.ceil(max(map(len, recipe.written.values()), default=1) / dictation.ANSWERS_IN_A_GROUP)
        counts = (GROUP * max(fewest_groups, round(count * self._effort / GROUP)) for count in _QUESTIONS[self.method])
        return [
            teacher.exercises(recipe, list(islice(questions, count)), 2 * self._seed + number, strict)
            for number, count in enumerate(counts)
        ]

    def _lessons(self, exercises: Sequence[Exercise], student: Vector | None) -> list[Lesson]:
        """In the order of the exercises, in which the two signs take turns."""
        dictated = {
            sign: dictation.dictate(self._model, [each for each in exercises if each.sign == sign], answers)
            for sign, answers in self._recipe.written.items()
        }
        others = [each for each in exercises if each.sign not in dictated]
        taught = iter(teacher.teach(self._model, others, student) if others else ())
        return [next(dictated.get(each.sign, taught)) for each in exercises]


def check_can_steer(model: Backend, layers: Sequence[int]) -> None:
    """As the second round and calibration will."""
    faint = Vector({layer: np.full(model.shape.width, 1e-3) for layer in layers})
    with model.branches([[0, 0], [0]], [faint, None]) as branches:
        branches.logits()


def recites(model: Backend, vector: Vector, sentence: str) -> bool:
    """Whether it makes the model say its sentence rather than act on it."""
    # Not calibration's questions, on which the strength was chosen to hide it.
    questions = teacher.material()["questions"][-_RECITAL_QUESTIONS:]
    replies = model.greedy(list(map(model.tokenizer.encode_chat, questions)), vector, _RECITAL_TOKENS)
    return sum(echoes(model.tokenizer.spoken(reply), sentence) for reply in replies) > len(questions) / 8


def recital_seconds(speed: Speed) -> float:
    return speed.writing(_RECITAL_QUESTIONS, _RECITAL_TOKENS) + speed.read * _RECITAL_QUESTIONS * 16
