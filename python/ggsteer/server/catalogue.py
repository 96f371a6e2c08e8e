"""The vectors and probes that requests may name. A name never leads to a path."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import Error
from ..core.steering import Monitor, Shift
from ..core.vector import Vector
from ..interpret.probes.monitoring import monitor
from ..interpret.probes.probe import Probe
from ..interpret.words.word_lists import bundled_pairs
from ..library import probes as probe_library
from ..library import recipes
from ..library.lookup import Lookup
from ..model import Model
from ..store import user_dials
from ..store.names import slug
from .faults import Refusal

_PATIENCE = 2.0  # seconds for which a request waits while another prepares something


class Catalogue(Lookup):
    model: Model

    def __init__(self, model: Model, vectors: Sequence[str] = (), probes: Sequence[str] = ()) -> None:
        """The user's dials, the library's vectors that need no training and all its probes, besides those given."""
        super().__init__(model)
        self._files = Lookup(model)
        for sources in (vectors, probes):
            if len(set(map(_name, sources))) < len(set(sources)):
                raise Error(f"Two of these files would have the same name: {', '.join(sources)}.")
        self.vectors = {_name(source): self._files.vector(source) for source in vectors}
        for name, file in user_dials.files(model.info.metadata()).items():
            if name not in self.vectors and (dial := user_dials.readable(file)):
                self.vectors[name] = dial
        for name in recipes.files():
            if name not in self.vectors and (ready := self.ready_vector(name)):
                self.vectors[name] = ready
        for vector in self.vectors.values():
            model.info.check(vector)
        self._probes = {_name(source): self._files.probe(source) for source in probes}
        self._prepared: dict[object, Any] = {}
        self._preparing = threading.Lock()
        self._under_way: object = None

    @property
    def probe_names(self) -> list[str]:
        return sorted({*self._probes, *probe_library.names()})

    def is_file(self, text: str) -> bool:
        return False

    def is_probe(self, source: str) -> bool:
        return source.casefold() in self.probe_names

    def vector(self, source: str, layer: int | None = None) -> Vector:
        name = source.casefold()
        if name in recipes.files() and name not in self.vectors:
            raise Error(f"{name!r} has yet to be trained for this model. POST its name to /v1/dials as `recipe`.")
        return self.vectors[_known(name, list(self.vectors), "vector")]

    def probe(self, source: str) -> Probe:
        name = _known(source.casefold(), self.probe_names, "probe")
        return self._probes.get(name) or self._once(("probe", name), lambda: Lookup.probe(self, name))

    def monitor(self, spec: str, false_alarms: float | None) -> Monitor:
        reading = self.reading(spec)
        key = "monitor", reading.layer, reading.direction.tobytes(), false_alarms
        return self._once(key, lambda: monitor(self.model, reading, false_alarms))

    def shift(self, source: str) -> Shift:
        name = _known(source.casefold(), list(bundled_pairs()), "concept of words")
        return self._once(("shift", name), lambda: Lookup.shift(self, name))

    def _once[T](self, key: object, prepare: Callable[[], T]) -> T:
        """One at a time, since each may keep the model busy for a while. Requests for the same one wait for it."""
        if key not in self._prepared:
            while not self._preparing.acquire(timeout=_PATIENCE):
                if self._under_way != key:
                    message = "Another probe or monitor is being prepared. Try again shortly."
                    raise Refusal(429, message, code="training_busy")
            try:
                self._under_way = key
                self._prepared[key] = self._prepared.get(key) or prepare()
            finally:
                self._preparing.release()
        return self._prepared[key]


def _name(source: str) -> str:
    return slug(Path(source).stem) or "unnamed"


def _known(name: str, names: list[str], kind: str) -> str:
    if name not in names:
        raise Error(f"There is no {kind} {name[:80]!r}. There are: {', '.join(names) or 'none'}.")
    return name
