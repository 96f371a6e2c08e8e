"""Which model a back end runs, and whether a vector fits it."""

import hashlib
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral

import numpy as np

from ggsteer_convert import Array

from .errors import Error, warn
from .steering import Reading, Rule, Steer, flatten
from .vector import Metadata, Vector


@dataclass(frozen=True)
class ModelInfo:
    name: str
    architecture: str
    blocks: int
    width: int
    final_norm: Callable[[], Array | None] = field(repr=False, compare=False)
    path: str | None = field(default=None, repr=False, compare=False)  # of its GGUF file
    _warned: set[str] = field(default_factory=set, repr=False, compare=False)

    @cached_property
    def identity(self) -> str | None:
        """A hash of the final norm's weights, which training changes and quantizing does not."""
        weights = self.final_norm()
        if weights is None:
            return None
        bits = weights.astype(np.float32).view(np.uint32)
        bfloat16 = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, ties to even
        return hashlib.sha256(bfloat16.astype("<u2").tobytes()).hexdigest()[:16]

    def metadata(self) -> Metadata:
        return Metadata(self.name, self.identity, self.blocks, self.architecture)

    def layers(self, wanted: Iterable[int] | None) -> list[int]:
        layers = list(range(self.blocks) if wanted is None else wanted)
        if not layers:
            raise Error("Name at least one layer.")
        for layer in layers:
            if not isinstance(layer, Integral) or not 0 <= layer < self.blocks:
                raise Error(f"{self.name} has the layers 0 to {self.blocks - 1}, not {layer}.")
        return [int(layer) for layer in layers]

    def check(self, vector: Vector, kind: str = "vector") -> None:
        metadata = vector.metadata
        origin = f" It was made for {metadata.model}." if metadata.model else ""
        origin += (remedy := self.retraining(metadata) if kind == "vector" else "")
        if vector.width != self.width:
            raise Error(f"The {kind} is {vector.width} wide, but {self.name} is {self.width} wide.{origin}")
        if vector.layers[-1] >= self.blocks:
            raise Error(
                f"The {kind} has a layer {vector.layers[-1]}, but {self.name} ends at {self.blocks - 1}.{origin}"
            )
        if metadata.model_blocks not in (None, self.blocks):
            raise Error(
                f"The {kind} is for a model of {metadata.model_blocks} blocks; {self.name} has {self.blocks}.{origin}"
            )
        # transformers and llama.cpp spell one architecture differently, and llama.cpp calls several of them llama.
        families = {
            re.sub("mistral|mixtral", "llama", name.lower())[:3]
            for name in (metadata.architecture, self.architecture)
            if name
        }
        if not metadata.model_id and len(families) > 1:
            self.warn_once(
                str(metadata.architecture),
                f"The {kind} was made for a {metadata.architecture!r} model, not a {self.architecture!r}.",
            )
        if metadata.model_id and self.identity not in (None, metadata.model_id):
            other = f"The {kind} was made for another model ({metadata.model}) of the same shape.{remedy}"
            self.warn_once(metadata.model_id, other)

    def retraining(self, metadata: Metadata) -> str:
        """The advice for a dial that was made for another model, if it was made from a sentence."""
        if not metadata.sentence or not self.path:
            return ""
        # With a space before it, a sentence that begins with a dash is not taken for an option.
        sentence, against = (re.sub("^-", " -", each or "") for each in (metadata.sentence, metadata.against))
        name = "-".join(re.findall(r"\w+", sentence.casefold())[:5])[:40] or "dial"
        words = ["ggsteer", "train", sentence, *(["--against", against] if against else [])]
        return f" To train it for this one: {shlex.join([*words, '-m', self.path, '-o', f'{name}.gguf'])}"

    def check_reading(self, reading: Reading, kind: str = "reading") -> None:
        self.check(Vector({reading.layer: reading.direction}, reading.metadata), kind)

    def check_rule(self, rule: Rule) -> None:
        self.check(rule.vector)
        if rule.gate:
            self.check_reading(rule.gate.reading, "gate's reading")
        if not rule.is_in_range:
            fluent = (
                f"the range that stayed fluent, {rule.vector.metadata.lowest:.2g} to {rule.vector.metadata.highest:.2g}"
            )
            self.warn_once(rule.vector.digest, f"Strength {rule.strength:g} is outside {fluent}.")

    def plain_vector(self, steer: Steer, user: str) -> Vector | None:
        """The one vector that `steer` amounts to, for a `user` that can only add."""
        total = None
        for rule in flatten(steer):
            if not isinstance(rule, Rule) or not rule.is_plain:
                raise Error(
                    f"{user} can only add a fixed vector. Other operators, times and gates need `ggsteer.load`."
                )
            self.check_rule(rule)
            total = rule.as_vector() if total is None else total + rule.as_vector()
        return total

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            warn(message)
            self._warned.add(topic)
