"""Training new vectors while serving, one at a time."""

import threading
import time
from dataclasses import dataclass, field

from ..core import progress
from ..core.errors import Error, collected_warnings
from ..library.own_dials import free_name
from ..training.recipe import Recipe
from ..training.trainer import train
from .catalogue import Catalogue
from .faults import Refusal

MOST_DIALS = 100
_ENOUGH_TO_TELL = 0.01  # of the whole, from which the time left is reckoned


@dataclass
class Training:
    name: str
    sentence: str
    status: str = "training"  # then "ready", "failed" or "cancelled"
    stage: str = "Starting"
    progress: float = 0.0  # of the whole training
    seconds_left: int | None = None
    error: str | None = None
    notes: list[str] = field(default_factory=list)


class Trainings:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        self.started: dict[str, Training] = {}

    @property
    def under_way(self) -> list[str]:
        return [name for name, each in self.started.items() if each.status == "training"]

    def named(self, name: str) -> Training:
        if name not in self.started:
            raise Refusal(404, "No dial of that name was started.")
        return self.started[name]

    def start(self, recipe: Recipe, name: str | None, effort: float) -> Training:
        if self.under_way:
            raise Refusal(429, "Another dial is being trained. Try again when it is done.", code="training_busy")
        if len(self._catalogue.own_files) >= MOST_DIALS:
            raise Refusal(429, f"The server keeps {MOST_DIALS} dials at most. Delete one first.")
        taken = {*self._catalogue.vectors, *self._catalogue.reserved}
        training = Training(free_name(self._catalogue.model, recipe, name, taken), recipe.sentence)
        self.started = dict(list(self.started.items())[1 - MOST_DIALS :]) | {training.name: training}
        self._cancelled.clear()
        self._thread = threading.Thread(target=self._train, args=(training, recipe, effort), name="dial")
        self._thread.start()
        return training

    def cancel(self, name: str) -> Training:
        """It ends after the step that it is in."""
        if name in self.under_way:
            self._cancelled.set()
        return self.named(name)

    def close(self) -> None:
        self._cancelled.set()
        if self._thread:
            self._thread.join()

    def _train(self, training: Training, recipe: Recipe, effort: float) -> None:
        began = None

        def report(stage: str, done: float) -> None:
            nonlocal began
            if self._cancelled.is_set():
                raise Error("The training was cancelled.")
            began = began or time.monotonic()
            if done >= _ENOUGH_TO_TELL:
                training.seconds_left = round((time.monotonic() - began) * (1 - done) / done)
            training.stage, training.progress = stage, done

        progress.listener.set(report)
        collected_warnings.set(training.notes)
        try:
            self._catalogue.keep(train(self._catalogue.model, recipe, effort=effort), training.name)
            training.status = "ready"
        except Exception as fault:  # the client is waiting to hear how it ended
            training.error = None if self._cancelled.is_set() else str(fault) or type(fault).__name__
            training.status = "failed" if training.error else "cancelled"
