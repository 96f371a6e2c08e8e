"""A fit to replies that the user gave, with anchors beside them."""

from collections.abc import Sequence

import numpy as np

from ggsteer_convert import Array

from . import anchors
from .anchors import Anchors
from .estimate import Estimate, Speed
from .examples import Batch
from .task import Task

_RATE = 0.009


class Supervised:
    def __init__(self, task: Task, batches: Sequence[Batch], purpose: str) -> None:
        self._task = task
        self._batches = batches
        self._fit = task.gradient_fit(purpose)

    def estimate(self, speed: Speed) -> Estimate:
        step, steps = self._fit.timed(self._batches), len(self._batches)
        stages = [("Reading", anchors.seconds(self._task.model, speed, steps)), ("Fitting", steps * step.seconds)]
        return Estimate(stages, step.memory, step.gpu_memory)

    def fit(self) -> Array:
        kept = Anchors.of(self._task.model, len(self._batches)).by_step(np.random.default_rng(self._task.seed))
        return self._fit.run([[*batch, *next(kept)] for batch in self._batches], _RATE)
