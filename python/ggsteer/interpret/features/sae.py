"""A sparse autoencoder: activations to features, and a feature to a direction."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from ggsteer_convert import Array, sae_file
from ggsteer_convert.files import user_path

from ...core.errors import Error
from ...core.files import file_errors
from ...core.vector import Metadata, Vector
from ...store import hub


class Sae:
    """A sparse autoencoder, from `Sae.load`. Its matrices stay on disk, and are read some rows at a time."""

    def __init__(self, file: sae_file.SaeFile) -> None:
        self.file = file
        self.layer, self.features, self.width = file.layer, file.features, file.width
        self.typical_norm: float | None = None  # of the activations, where the file's scaling depends on it

    @classmethod
    @file_errors()
    def load(cls, source: str | os.PathLike[str], layer: int | None = None, neuronpedia: str | None = None) -> Sae:
        """Reads one from a folder, or from "user/repo/folder" on the hub.

        Give its `layer` where the files do not say, and for links its "model/source" on `neuronpedia`.
        """
        path = user_path(source)
        is_remote = isinstance(source, str) and not path.exists() and not path.is_absolute()
        file = sae_file.read(_fetched(source) if is_remote else path, layer)  # type: ignore[arg-type]
        return cls(replace(file, neuronpedia=neuronpedia or file.neuronpedia))

    def link(self, feature: int) -> str | None:
        """The address of the feature's page on Neuronpedia, if that is known."""
        return f"https://www.neuronpedia.org/{self.file.neuronpedia}/{feature}" if self.file.neuronpedia else None

    @file_errors()
    def directions(self, features: list[int]) -> Array:
        """The decoder's rows for these features: [features, width]."""
        for feature in features:
            if not isinstance(feature, int | np.integer) or not 0 <= feature < self.features:
                raise Error(f"The autoencoder has the features 0 to {self.features - 1}, not {feature}.")
        return self.file.tensors.rows(self.file.decoder, features)

    def vector(self, feature: int) -> Vector:
        """The feature's direction as a control vector, as long as the file has it."""
        return Vector(
            {self.layer: self.directions([feature])[0]}, Metadata(self.file.model, method=f"sae feature {feature}")
        )

    @file_errors()
    def encode(self, hidden: Array) -> Array:
        """Takes activations, [tokens, width], and gives the features' activations, [tokens, features]."""
        file, whole = self.file, self.file.tensors.whole
        inputs = self._normalised(hidden - hidden.mean(1, keepdims=True) if file.centres else hidden)
        raw = self._projected(inputs - whole("b_dec") if file.subtracts_bias else inputs)
        if file.architecture == "gated":
            is_open = raw > -whole("b_gate")
            raw *= np.exp(whole("r_mag"))
            raw += whole("b_mag")
            raw *= is_open
        else:
            raw += whole(file.encoder_bias)
        if file.scales_by_decoder:
            raw *= self._decoder_norms
        if file.architecture == "jumprelu":
            raw *= raw > whole("threshold")
        elif file.architecture == "topk":
            raw *= raw >= np.partition(raw, -file.k)[:, -file.k, None]
        elif file.architecture == "groupmax":
            groups = raw.reshape(len(raw), file.k, -1)
            groups *= groups == groups.max(2, keepdims=True)
        return np.maximum(raw, 0, out=raw)

    def _normalised(self, hidden: Array) -> Array:
        kind = self.file.normalisation
        if kind == "layer_norm":
            return (hidden - hidden.mean(1, keepdims=True)) / (hidden.std(1, ddof=1, keepdims=True) + 1e-5)
        if kind == "constant_norm_rescale":
            return hidden * self.width**0.5 / np.linalg.norm(hidden, axis=1, keepdims=True)
        if kind == "expected_average_only_in":
            if self.typical_norm is None:
                raise Error("This autoencoder scales by the activations' mean norm. Set its `typical_norm` first.")
            return hidden * (self.width**0.5 / self.typical_norm)
        return hidden

    def _projected(self, inputs: Array) -> Array:
        result = np.zeros((len(inputs), self.features), np.float32)
        for span, rows in self.file.tensors.blocks(self.file.encoder):
            if self.file.encoder_by_feature:
                result[:, span] = inputs @ rows.T
            else:
                result += inputs[:, span] @ rows
        return result

    @cached_property
    def _decoder_norms(self) -> Array:
        return np.concatenate([np.linalg.norm(rows, axis=1) for _, rows in self.file.tensors.blocks(self.file.decoder)])


def _fetched(source: str) -> Path:
    """Only the one autoencoder, of the hundreds that a repository may hold."""
    parts = PurePosixPath(source).parts
    repository, inner = "/".join(parts[:2]), PurePosixPath(*parts[2:])
    if not hub.is_repository(repository) or Path(parts[0]).is_dir():
        raise Error(f"{source} is neither a folder nor user/repo/folder on the hub.")
    folder = inner.parent if inner.name in sae_file.WEIGHTS else inner
    names = list(map(PurePosixPath, hub.list_files(repository)))
    own = [name for name in names if name.parent == folder and name.name in sae_file.WEIGHTS + sae_file.SETTINGS]
    if not any(name.name in sae_file.WEIGHTS for name in own):
        others = [str(name.parent) for name in names if name.name in sae_file.WEIGHTS and name.is_relative_to(folder)]
        raise Error(f"{source} is no autoencoder." + f" Name one of {', '.join(others[:12])}." * bool(others))
    return [hub.download(repository, str(name)) for name in own][-1].parent
