"""A control vector: one direction for each of some blocks, and what is known of its origin."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ggsteer_convert import Array
from ggsteer_convert.files import user_path
lazy from ggsteer_convert import control_vector, foreign

from .errors import Error, finite, warn
from .files import check_spares_models, file_errors

MOST_BLOCKS = 1024


@dataclass(frozen=True)
class Metadata:
    """Saved beside the directions. Each may be unknown."""

    model: str | None = None
    model_id: str | None = None  # equal for a checkpoint and all its quantizations
    model_blocks: int | None = None
    architecture: str | None = None
    method: str | None = None
    sentence: str | None = None
    against: str | None = None
    seed: int | None = None
    lowest: float | None = None  # the range of strengths that stayed fluent
    highest: float | None = None
    operator: str | None = None  # how it is meant to be applied, if not by adding

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Metadata:
        known = {field.name: saved.get(field.name) for field in fields(cls)}
        for field in fields(cls):
            if not isinstance(known[field.name], field.type):  # type: ignore[arg-type]
                raise Error(f"Its {field.name} is {known[field.name]!r}, not {field.type}.")
        return cls(**known)

    @property
    def usable_range(self) -> tuple[float, float] | None:
        return None if self.lowest is None or self.highest is None else (self.lowest, self.highest)


class Vector:
    """A control vector: `directions` maps each layer to a row that is added to that layer's output.

    Vectors can be added, subtracted and scaled. A vector never changes: each operation gives a new one.
    """

    __array_ufunc__ = None  # so that a NumPy scalar times a vector is a vector

    def __init__(self, directions: Mapping[int, ArrayLike], metadata: Metadata | None = None) -> None:
        checked = {block: _direction(block, values) for block, values in directions.items()}
        if not checked:
            raise Error("A vector needs a direction for at least one layer.")
        widths = sorted({len(values) for values in checked.values()})
        if len(widths) > 1:
            raise Error(f"A vector's directions must be equally wide, not {widths[0]} and {widths[-1]}.")
        self.directions: Mapping[int, Array] = MappingProxyType({int(b): checked[b] for b in sorted(checked)})
        self.width = widths[0]
        self.metadata = metadata or Metadata()

    @classmethod
    @file_errors()
    def load(cls, path: str | os.PathLike[str], layer: int | None = None, blocks: int | None = None) -> Vector:
        """Reads a vector from one of our files, or from another tool's.

        Where the file does not say, `layer` places its first direction. `blocks` is the model's number of layers, for a
        file that counts them from the end.
        """
        file = foreign.read(user_path(path), layer, blocks)
        try:
            return cls(file.directions, Metadata.of(file.metadata))
        except Error as fault:
            raise Error(f"{path} is not a usable vector. {fault}") from fault

    @file_errors()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it to `path`: as GGUF, unless the name ends in .safetensors or .npz."""
        check_vector_name(path := user_path(path))
        check_spares_models(path)
        write = foreign.export if path.suffix.lower() in foreign.EXPORTS else control_vector.write
        write(path, control_vector.VectorFile(dict(self.directions), asdict(self.metadata)))

    @property
    def layers(self) -> list[int]:
        """The layers for which it has a direction, in order."""
        return list(self.directions)

    @cached_property
    def digest(self) -> str:
        """A hash that is equal for vectors that steer alike."""
        digest = hashlib.sha256(repr(self.layers).encode())
        for values in self.directions.values():
            digest.update(values.data)
        return digest.hexdigest()

    def only(self, layers: Iterable[int]) -> Vector:
        """A vector with only those of its directions that are among `layers`."""
        wanted = set(layers)
        kept = {block: values for block, values in self.directions.items() if block in wanted}
        if not kept:
            raise Error(f"The vector has none of the layers {spell_layers(wanted)}, only {spell_layers(self.layers)}.")
        return Vector(kept, replace(self.metadata, lowest=None, highest=None))

    def described(self, **metadata: Any) -> Vector:
        """The same directions, with the given fields of `metadata` replaced."""
        return Vector(self.directions, replace(self.metadata, **metadata))

    def __mul__(self, factor: float) -> Vector:
        if not isinstance(factor, Real | np.floating):
            return NotImplemented
        factor = finite(factor, "A strength")
        if factor != 1:
            self._check_is_added("scaled", f"Rule(vector, {factor:g}) removes that share of it.")
        usable = self.metadata.usable_range
        lowest, highest = sorted(end / factor for end in usable) if usable and factor else (None, None)
        with np.errstate(over="ignore"):
            scaled = {block: values * factor for block, values in self.directions.items()}
        return Vector(scaled, replace(self.metadata, lowest=lowest, highest=highest))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Vector:
        return self * (1 / divisor)

    def __neg__(self) -> Vector:
        return self * -1

    def __add__(self, other: Vector) -> Vector:
        if not isinstance(other, Vector):
            return NotImplemented
        for each in (self, other):
            each._check_is_added("summed", "Steer with a list of the two.")
        if self.width != other.width:
            raise Error(f"Vectors {self.width} and {other.width} wide belong to different models and cannot be added.")
        summed = {**self.directions, **other.directions}
        summed.update({b: v + other.directions[b] for b, v in self.directions.items() if b in other.directions})
        origin = self.metadata if self.metadata.model_id else other.metadata
        if other.metadata.model_id not in (None, origin.model_id):
            warn(f"Adding vectors that were trained for different models: {origin.model} and {other.metadata.model}.")
        return Vector(summed, Metadata(origin.model, origin.model_id, origin.model_blocks, origin.architecture, "sum"))

    def __radd__(self, start: int) -> Vector:
        """For `sum`."""
        return self if start == 0 else NotImplemented

    def __sub__(self, other: Vector) -> Vector:
        if isinstance(other, Vector):
            other._check_is_added("subtracted", "Steer with a list of the two.")
        return self + -other

    def _check_is_added(self, done: str, remedy: str) -> None:
        if self.metadata.operator:
            raise Error(
                f"This vector is meant to be projected out, whatever its length, so it cannot be {done}. {remedy}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Vector, (dict(self.directions), self.metadata)

    def __repr__(self) -> str:
        origin = self.metadata.sentence or self.metadata.method
        return f"Vector(layers {spell_layers(self.layers)}, width {self.width}, {origin!r})"


def check_vector_name(path: Path) -> None:
    if path.suffix.lower() in (".pt", ".pth", ".pkl", ".npy", ".svec", ".json"):
        raise Error(f"A vector is saved as .gguf, .safetensors or .npz, not {path.suffix}.")


def spell_layers(layers: Iterable[int]) -> str:
    """[1, 2, 3, 7] as "1-3,7"."""
    runs: list[list[int]] = []
    for layer in sorted(layers):
        if runs and runs[-1][-1] == layer - 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "(none)"


def parse_layers(text: str) -> list[int]:
    """The reverse of `spell_layers`."""
    layers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise Error(f"{text!r} is not a list of layers such as 10-20 or 4,8,12.")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(layers)


def _direction(block: int, values: ArrayLike) -> Array:
    if not isinstance(block, Integral) or not 0 <= block < MOST_BLOCKS:
        raise Error(f"A layer is a whole number from 0 to {MOST_BLOCKS - 1}, not {block!r}.")
    array = np.asarray(values)
    if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "fiuV":
        raise Error(f"The direction of layer {block} must be a row of numbers, not {array.dtype} {list(array.shape)}.")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32)
    if not np.isfinite(array).all():
        raise Error(f"The direction of layer {block} holds a NaN or an infinity.")
    array.flags.writeable = False
    return array
