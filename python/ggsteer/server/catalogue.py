"""The vectors and probes that requests may name. A name never leads to a path."""

import threading
from collections.abc import Callable, Collection, Sequence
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
from ..store.names import numbered, short_name, slug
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
        self.reserved: set[str] = set()  # names that no dial may take
        self.own_files: dict[str, Path] = {}
        for name, file in user_dials.files(model.info.metadata()).items():
            if dial := user_dials.readable(file):
                self.own_files[self._offer(slug(name) or "unnamed", dial)] = file
        for name in recipes.files():
            if ready := self.ready_vector(name):
                self._offer(name, ready)
        for vector in self.vectors.values():
            model.info.check(vector)
        self._probes = {_name(source): self._files.probe(source) for source in probes}
        self._prepared: dict[object, Any] = {}
        self._preparing = threading.Lock()
        self._under_way: object = None

    @property
    def probe_names(self) -> list[str]:
        return sorted({*self._probes, *probe_library.names()})

    def keep(self, dial: Vector, name: str) -> None:
        """As one of the user's own."""
        self.own_files[name] = user_dials.save(dial, name)
        self.vectors = {**self.vectors, name: dial}  # another thread may be going through them

    def rename(self, name: str, wanted: str, coming: Collection[str]) -> str:
        file, new = self._own_file(name), short_name(slug(wanted))
        if new != name and new in {*self.vectors, *recipes.files(), *self.reserved, *coming}:
            raise Refusal(409, f"There is a dial {new!r} already.", "name")
        self.own_files[new] = user_dials.rename(file, new)
        self.own_files = {each: path for each, path in self.own_files.items() if each == new or each != name}
        self.vectors = {new if each == name else each: vector for each, vector in self.vectors.items()}
        return new

    def delete(self, name: str) -> None:
        user_dials.delete(self._own_file(name))
        del self.own_files[name]
        self.vectors = {each: vector for each, vector in self.vectors.items() if each != name}

    def _own_file(self, name: str) -> Path:
        if name not in self.own_files:
            raise Refusal(404, f"{name!r:.80} is not a dial that was trained here.")
        return self.own_files[name]

    def _offer(self, name: str, vector: Vector) -> str:
        """Where another vector has the name, under one like it."""
        free = next(each for each in numbered(name) if self.vectors.get(each, vector).digest == vector.digest)
        self.vectors[free] = vector
        return free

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
