"""The vectors and probes that requests may name. A name never leads to a path."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import Error
from ..lookup import Lookup
from ..reading import probe_library
from ..reading.probe import Probe
from ..reading.word_lists import bundled_pairs
from ..runtime.model import Model
from ..steering import Shift
from ..training import recipes
from ..vector import Vector


def slug(text: str) -> str:
    """Free of the characters that separate names, strengths and options."""
    return "-".join("".join(each if each.isalnum() or each in "_." else " " for each in text.casefold()).split())


class Catalogue(Lookup):
    def __init__(self, model: Model, vectors: Sequence[str] = (), probes: Sequence[str] = ()) -> None:
        """The library's vectors that need no training and all its probes, besides those given."""
        super().__init__(model)
        self._files = Lookup(model)
        for sources in (vectors, probes):
            if len(set(map(_name, sources))) < len(set(sources)):
                raise Error(f"Two of these files would have the same name: {', '.join(sources)}.")
        self.vectors = {_name(source): self._files.vector(source) for source in vectors}
        for name in recipes.library():
            if name not in self.vectors and (ready := self.ready_vector(name)):
                self.vectors[name] = ready
        for vector in self.vectors.values():
            model.shape.check(vector)
        self._probes = {_name(source): self._files.probe(source) for source in probes}
        self._shifts: dict[str, Shift] = {}

    @property
    def probe_names(self) -> list[str]:
        return sorted({*self._probes, *probe_library.names()})

    def is_file(self, text: str) -> bool:
        return False

    def is_probe(self, source: str) -> bool:
        return source.casefold() in self.probe_names

    def vector(self, source: str, layer: int | None = None) -> Vector:
        name = source.casefold()
        if name in recipes.library() and name not in self.vectors:
            raise Error(f"{name!r} has yet to be trained for this model. POST its name to /v1/dials as `recipe`.")
        return self.vectors[_known(name, list(self.vectors), "vector")]

    def probe(self, source: str) -> Probe:
        name = _known(source.casefold(), self.probe_names, "probe")
        if name not in self._probes:
            self._probes[name] = super().probe(name)
        return self._probes[name]

    def shift(self, source: str) -> Shift:
        name = _known(source.casefold(), list(bundled_pairs()), "concept of words")
        if name not in self._shifts:
            self._shifts[name] = super().shift(name)
        return self._shifts[name]


def _name(source: str) -> str:
    return slug(Path(source).stem) or "unnamed"


def _known(name: str, names: list[str], kind: str) -> str:
    if name not in names:
        raise Error(f"There is no {kind} {name[:80]!r}. There are: {', '.join(names) or 'none'}.")
    return name
