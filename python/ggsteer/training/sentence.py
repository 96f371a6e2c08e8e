"""From a sentence to an uncalibrated vector. A new way to do that is a class and a line in METHODS."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..core.errors import Error
from ..core.extras import require_extra
from ..core.vector import Vector
from . import teacher
from .estimate import Estimate, Speed
from .quick import Quick
from .recipe import DEFAULT_METHOD, Recipe
from .task import Task
from .text_checks import echoes
lazy from .distill import Distill

_RECITAL_QUESTIONS, _RECITAL_TOKENS = 16, 32


class Method(Protocol):
    """Made from a `Task`. Whatever would keep it from running is an error then, before any long work."""

    def estimate(self, speed: Speed) -> Estimate:
        """The time of each stage of `fit`, and its memory."""

    def fit(self, strict: bool) -> Array:
        """[layers, width]. A `strict` teacher keeps further from the sentence's own words."""


def _distill(task: Task) -> Method:
    require_extra("train", "Training from a sentence")
    return Distill(task)


METHODS: dict[str, Callable[[Task], Method]] = {"distill": _distill, "quick": Quick}


class SentenceTrainer:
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
        if self.method not in METHODS:
            raise Error(f"A sentence is trained by {' or '.join(METHODS)}, not {method!r}, which needs a data set.")
        self._task = Task(model, recipe, layers or model.steerable_layers(), effort, seed, device)
        self._method = METHODS[self.method](self._task)
        check_can_steer(model, self._task.layers)

    def estimate(self, speed: Speed) -> Estimate:
        return self._method.estimate(speed)

    def fit(self, strict: bool = False) -> Vector:
        task, recipe = self._task, self._task.recipe
        task.model.forget()
        directions = dict(zip(task.layers, self._method.fit(strict), strict=True))
        own = task.model.info.metadata()
        return Vector(
            directions,
            replace(own, method=self.method, sentence=recipe.sentence, against=recipe.against, seed=task.seed),
        )


def check_can_steer(model: Backend, layers: Sequence[int]) -> None:
    """As the second round and calibration will."""
    faint = Vector({layer: np.full(model.info.width, 1e-3) for layer in layers})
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
