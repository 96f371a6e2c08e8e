"""A probe: a reading that tells a concept's presence, with what is known of how well."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Literal, get_args

import numpy as np

from ggsteer_convert.files import MIB, user_path
lazy from ggsteer_convert.gguf_file import read_document, write_document

from ...contrast.encoding import Read
from ...contrast.examples import Example, exchange
from ...contrast.stimuli import scenario
from ...core.errors import Error
from ...core.files import check_spares_models, file_errors
from ...core.steering import Reading
from ...core.vector import Metadata, spell_layers

Role = Literal["assistant", "user", "raw"]
_QUESTION = "Say something."


@dataclass(frozen=True)
class Framing:
    """How a plain text is put to the model, in training and in every scan alike."""

    role: Role = "assistant"  # who says it; "raw" applies no template
    amount_of: str | None = None  # the model is about to say how much of this the text shows

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise Error(f"A text's role is {', '.join(get_args(Role))}, not {self.role!r}.")

    @property
    def raw(self) -> bool:
        return self.role == "raw"

    def around(self, example: Example) -> Example:
        if self.amount_of:
            return scenario(self.amount_of, example)
        return exchange(_QUESTION, example) if isinstance(example, str) and self.role == "assistant" else example


@dataclass(frozen=True)
class LayerFit:
    reading: Reading
    accuracy: float  # the mean of the two sides', on the test split
    auroc: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe(Reading):
    """A reading that tells whether a concept is present, from `train_probe`, `find_probe` or `Probe.load`.

    Above 0 it is. Typical positives score about 1, and negatives −1.
    """

    by_layer: Mapping[int, LayerFit]
    framing: Framing
    read: Read
    tested: int  # examples in the test split

    @classmethod
    @file_errors()
    def load(cls, path: str | os.PathLike[str]) -> Probe:
        """Reads the probe that `save` wrote to `path`."""
        document = read_document(user_path(path), "a probe", 64 * MIB)
        if document.architecture != "probe":
            raise Error(f"{path} is a {document.architecture!r} file, not a probe. `ggsteer probe train` makes one.")
        own = document.own_fields
        try:
            columns = (document.tensors[name] for name in ("directions", "biases", "accuracy", "auroc"))
            by_layer = {
                layer: LayerFit(Reading(layer, direction, float(bias)), float(accuracy), float(auroc))
                for layer, direction, bias, accuracy, auroc in zip(own["layers"], *columns, strict=True)
            }
            if own["read"] not in get_args(Read):
                raise Error(f"It reads at {own['read']!r}.")
            framing = Framing(own["role"], own.get("amount_of"))
            return cls.of(by_layer, own["layer"], framing, own["read"], own["tested"], Metadata.of(own))
        except (KeyError, ValueError, TypeError) as fault:
            raise Error(f"{path} is a damaged probe: {fault}") from fault

    @classmethod
    def of(
        cls, by_layer: Mapping[int, LayerFit], layer: int, framing: Framing, read: Read, tested: int, metadata: Metadata
    ) -> Probe:
        """A probe that reads at `layer`, from the fits of all its layers."""
        chosen = by_layer[layer].reading
        details = {"by_layer": by_layer, "framing": framing, "read": read, "tested": tested, "metadata": metadata}
        return cls(layer, chosen.direction, chosen.bias, **details)  # type: ignore[arg-type]

    @file_errors()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it to `path` as GGUF, with all its layers."""
        fits = self.by_layer.values()
        own = {"layer": self.layer, "layers": list(self.by_layer), "read": self.read, "tested": self.tested}
        tensors = {
            "directions": np.array([fit.reading.direction for fit in fits]),
            "biases": np.array([fit.reading.bias for fit in fits]),
            "accuracy": np.array([fit.accuracy for fit in fits]),
            "auroc": np.array([fit.auroc for fit in fits]),
        }
        check_spares_models(user_path(path))
        write_document(user_path(path), "probe", own | asdict(self.framing) | asdict(self.metadata), tensors)

    def at(self, layer: int | None) -> Probe:
        """The same probe, read at another of its layers."""
        if layer is None:
            return self
        if layer not in self.by_layer:
            raise Error(f"The probe has no layer {layer}, only {spell_layers(self.by_layer)}.")
        reading = self.by_layer[layer].reading
        return replace(self, layer=layer, direction=reading.direction, bias=reading.bias)

    def __repr__(self) -> str:
        return f"Probe(layer {self.layer}, accuracy {self.by_layer[self.layer].accuracy:.2f})"
