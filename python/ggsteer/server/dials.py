"""Training new vectors while serving, one at a time."""

import threading
from dataclasses import dataclass, field

from ..core import progress
from ..core.errors import Error, collected_warnings
from ..library import recipes
from ..store import user_dials
from ..store.names import numbered, short_name, slug
from ..training.recipe import Recipe
from ..training.trainer import train
from .catalogue import Catalogue
from .faults import Refusal

MOST_DIALS = 100


@dataclass
class Dial:
    name: str
    sentence: str
    status: str = "training"  # then "ready" or "failed"
    stage: str = "Starting"
    progress: float = 0.0  # of the whole training
    error: str | None = None
    notes: list[str] = field(default_factory=list)


class Dials:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._thread: threading.Thread | None = None
        self._closing = False
        self.started: dict[str, Dial] = {}

    def start(self, recipe: Recipe, name: str | None, effort: float) -> Dial:
        if any(dial.status == "training" for dial in self.started.values()):
            raise Refusal(429, "Another dial is being trained. Try again when it is done.", code="training_busy")
        kept = user_dials.files(self._catalogue.model.info.metadata())
        if max(len(self.started), len(kept)) >= MOST_DIALS:
            raise Refusal(429, f"The server keeps {MOST_DIALS} dials at most. `ggsteer list` shows where they are.")
        names = numbered(short_name(slug(name) if name else recipe.sentence))
        taken = {*self._catalogue.vectors, *kept, *(each for each in recipes.files() if recipes.load(each) != recipe)}
        dial = Dial(next(each for each in names if each not in taken), recipe.sentence)
        self.started[dial.name] = dial
        self._thread = threading.Thread(target=self._train, args=(dial, recipe, effort), name="dial")
        self._thread.start()
        return dial

    def close(self) -> None:
        self._closing = True
        if self._thread:
            self._thread.join()

    def _train(self, dial: Dial, recipe: Recipe, effort: float) -> None:
        def report(stage: str, done: float) -> None:
            if self._closing:
                raise Error("The server is stopping.")
            dial.stage, dial.progress = stage, done

        progress.listener.set(report)
        collected_warnings.set(dial.notes)
        try:
            vector = train(self._catalogue.model, recipe, effort=effort)
            user_dials.save(vector, dial.name)
            self._catalogue.vectors = {**self._catalogue.vectors, dial.name: vector}
            dial.status = "ready"
        except Exception as fault:  # the client is waiting to hear how it ended
            dial.status, dial.error = "failed", str(fault)
