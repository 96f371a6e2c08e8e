"""From a name or a path to a vector, a probe or a shift of words, for one model."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
lazy from difflib import get_close_matches

from ggsteer_convert.files import gguf_kind, user_path

from ..backends.interface import Backend
from ..core.errors import Error
from ..core.progress import note
from ..core.steering import Reading, Shift
from ..core.vector import Vector
from ..interpret.probes.probe import Probe
from ..store import cache, shared_dials, user_dials
from ..training.recipe import DEFAULT_METHOD, Recipe
from . import probes as probe_library
from . import recipes
lazy from ..interpret.words.geometry import Geometry
lazy from ..training.trainer import train

WORDS = "words:"


def is_file(text: str) -> bool:
    return os.path.isfile(user_path(text))  # noqa: PTH113  (pathlib raises on a name too long for a file)


def is_in_library(source: str) -> bool:
    return not is_file(source) and source.casefold() in recipes.files()


def dials_named(source: str) -> list[Path]:
    """The user's own, for any model."""
    return [] if is_file(source) else [file for file in user_dials.all_files() if file.stem == source.casefold()]


def find_probe(name_or_path: str, model: Backend) -> Probe:
    """Gives the probe in a file, or the library's of that name: bundled for this model, or else trained once."""
    return Lookup(model).probe(name_or_path)


def _vector_hint(source: str) -> str:
    if re.search(r"[=:]-?[\d.]+$", source):
        return "A strength follows a colon, as in pirate:0.8, and only in the --steer of run, chat, sweep and the like."
    if " " in source:
        return "`ggsteer train` turns a sentence into a vector."
    close = get_close_matches(source.casefold(), recipes.files(), 1, 0.75)
    return f"Did you mean {close[0]}?" if close else f"It has {', '.join(recipes.files())}."


class Lookup:
    """Of one name, a file comes first, then the user's own dial, then the library's entry."""

    def __init__(self, model: Backend) -> None:
        self.model = model

    def is_file(self, text: str) -> bool:
        return is_file(text)

    def vector(self, source: str, layer: int | None = None) -> Vector:
        """A vector's file or repository, or a recipe: its bundled vector for this model, or else trained once."""
        path = user_path(source)
        in_library = is_in_library(source)
        if others := dials_named(source):
            if dial := user_dials.files(self.model.info.metadata()).get(source.casefold()):
                return Vector.load(dial)
            if not in_library:
                info, made_for = self.model.info, Vector.load(others[0]).metadata
                raise Error(f"The dial {source!r} is for {made_for.model}, not {info.name}.{info.retraining(made_for)}")
        if shared_dials.is_named(source):
            return shared_dials.fetch(source, self.model.info)
        if not in_library and path.suffix.lower() != ".toml":
            if not path.exists() and not path.suffix[1:2].isalpha():
                raise Error(f"{source!r} is neither a file nor in the library. {_vector_hint(source)}")
            return Vector.load(path, layer, self.model.info.blocks)
        if in_library and (ready := self.ready_vector(source.casefold())):
            return ready
        recipe = recipes.load(source if in_library else path)
        return self._made_once(Vector.load, path.stem.casefold(), recipe, lambda: train(self.model, recipe))

    def ready_vector(self, name: str) -> Vector | None:
        """One of the library, if it needs no training."""
        if bundled := self._own(map(Vector.load, recipes.bundled(name))):
            return bundled
        trained = self._cached(name, recipes.load(name))
        try:
            return Vector.load(trained) if trained.exists() else None
        except Error:
            cache.discard(trained)
            return None

    def probe(self, source: str) -> Probe:
        name = source.casefold()
        if self.is_file(source) or user_path(source).suffix:
            probe = Probe.load(source)
            self.model.info.check_reading(probe, "probe")
            return probe
        if name not in probe_library.names():
            raise Error(f"{source!r} is neither a file nor a probe of the library: {', '.join(probe_library.names())}.")
        return self._own(map(Probe.load, probe_library.bundled(name))) or self._made_once(
            Probe.load, name, probe_library.examples(name), lambda: probe_library.train(self.model, name)
        )

    def reading(self, spec: str) -> Reading:
        """PROBE_OR_VECTOR[@LAYER]: the probe's score, or the projection onto the vector's direction."""
        match = re.fullmatch(r"(.+)@(\d{1,4})", spec)
        source, layer = (match[1], int(match[2])) if match and not self.is_file(spec) else (spec, None)
        if self.is_probe(source):
            return self.probe(source).at(layer)
        vector = self.vector(source)
        self.model.info.check(vector)
        return Reading.along(vector, layer)

    def is_probe(self, source: str) -> bool:
        if self.is_file(source):
            return gguf_kind(user_path(source)) == "probe"
        return source.casefold() in probe_library.names()

    def shift(self, source: str) -> Shift:
        return self._geometry.shift(self._geometry.concept(source))

    @cached_property
    def _geometry(self) -> Geometry:
        return Geometry(self.model)

    def _own[Stored: (Vector, Probe)](self, bundled: Iterable[Stored]) -> Stored | None:
        return next((each for each in bundled if each.metadata.model_id == self.model.info.identity), None)

    def _cached(self, name: str, subject: object) -> Path:
        info, adapted = self.model.info, self.model.adapter_stamps
        # Without the method, a vector that `quick` once made unasked would pass for the default's.
        method = DEFAULT_METHOD if isinstance(subject, Recipe) else None
        return cache.path("trained", f"{name}-{cache.digest((subject, info.identity, info, adapted, method))}.gguf")

    def _made_once[Stored: (Vector, Probe)](
        self, load: Callable[[Path], Stored], name: str, subject: object, train: Callable[[], Stored]
    ) -> Stored:
        file = self._cached(name, subject)

        def make() -> None:
            note(f"Training {name} for {self.model.info.name}, once.")
            train().save(file)

        return cache.loaded(file, make, load)
