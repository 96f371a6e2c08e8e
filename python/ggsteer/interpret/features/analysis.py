"""A sparse autoencoder's features on a model's activations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggsteer_convert import Array

from ...backends.capture import Reads
from ...backends.interface import Backend
from ...contrast.encoding import check_sides_differ
from ...core.errors import Error
from ...core.files import file_errors
from ...core.probabilities import largest
from ...core.prompts import Tokens
from ...core.steering import Steer, unit
from ...core.vector import Vector
from ...training.material import material
from ..unembedding import Unembedding
from .sae import Sae
lazy from ...training.calibration import calibrate

_VALUES_AT_ONCE = 2**25  # of [tokens, features]
_CAPTURED_TOKENS = 8192


@dataclass(frozen=True)
class Difference:
    feature: int
    effect: float  # the gap between the sides' mean peaks, in pooled standard deviations
    positive: float  # the share of the texts in which it fires
    negative: float


def active_features(
    model: Backend, sae: Sae, prompt: str | Tokens, steer: Steer = None, *, top: int = 3
) -> list[tuple[str, list[tuple[int, float]]]]:
    """Gives each token of a complete `prompt`, with its `top` features and their activations."""
    _prepare(model, sae, top)
    tokens = model.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    strongest = [
        [(feature, float(row[feature])) for feature in largest(row, top) if row[feature] > 0]
        for rows in _encoded(sae, model.trace(tokens, [sae.layer], steer)[:, 0])
        for row in rows
    ]
    return list(zip(model.tokenizer.texts(tokens), strongest, strict=True))


def differing_features(
    model: Backend, sae: Sae, positive: Sequence[str], negative: Sequence[str], *, top: int = 10
) -> list[Difference]:
    """Gives the `top` features whose peak in a text is most clearly higher in `positive` texts than in `negative`
    ones."""
    _prepare(model, sae, top)
    for side in (positive, negative):
        if isinstance(side, str) or not side or not all(isinstance(text, str) for text in side):
            raise Error("Each side is a list of plain texts.")
    check_sides_differ(model.tokenizer.encode_many([*positive, *negative]), len(positive))
    (mean, square, fires), (other_mean, other_square, other_fires) = (
        _peak_moments(model, sae, side) for side in (positive, negative)
    )
    spread = np.sqrt(np.maximum(square - mean**2 + other_square - other_mean**2, 0) / 2)
    # Without a floor, a feature that fires faintly and evenly would come first.
    effects = (mean - other_mean) / (spread + 0.1 * np.mean(spread[spread > 0], dtype=float) if spread.any() else 1)
    found = [feature for feature in largest(effects, top) if effects[feature] > 0]
    return [Difference(n, float(effects[n]), float(fires[n]), float(other_fires[n])) for n in found]


def promoted_words(model: Backend, sae: Sae, features: list[int], count: int = 5) -> dict[int, list[str]]:
    """Gives for each feature the `count` tokens whose logits it raises most, if the later blocks left it alone."""
    if not features:
        return {}
    unembedding, directions = Unembedding.of(model), sae.directions(features)
    effects = (
        row for group in np.array_split(directions, -(-len(features) // 256)) for row in unembedding.effects(group)
    )
    return {
        feature: [model.tokenizer.decode([token]) for token in largest(row, count)]
        for feature, row in zip(features, effects, strict=True)
    }


@file_errors()
def feature_vector(sae: Sae, feature: int, model: Backend | None = None) -> Vector:
    """Gives a feature's direction as a control vector.

    With a `model`, its scale is calibrated. Without, it is half as long as the decoder's bias, the mean activation.
    """
    vector = sae.vector(feature)
    if model:
        model.info.check(vector, "autoencoder")
        return calibrate(model, vector)
    mean_norm = float(np.linalg.norm(sae.file.tensors.whole("b_dec"))) if sae.file.normalisation == "none" else 0
    direction = vector.directions[sae.layer]
    return Vector({sae.layer: unit(direction) * max(mean_norm / 2, float(np.linalg.norm(direction)))}, vector.metadata)


def _prepare(model: Backend, sae: Sae, top: int) -> None:
    if top < 1:
        raise Error(f"List at least one feature, not {top}.")
    model.info.check(sae.vector(0), "autoencoder")
    if sae.file.normalisation == "expected_average_only_in" and sae.typical_norm is None:
        hidden = model.trace(model.tokenizer.encode(" ".join(material()["questions"][:24])), [sae.layer])
        sae.typical_norm = float(np.linalg.norm(hidden[1:], axis=-1).mean())


def _encoded(sae: Sae, hidden: Array) -> Iterator[Array]:
    at_once = max(1, _VALUES_AT_ONCE // sae.features)
    return (sae.encode(hidden[start : start + at_once]) for start in range(0, len(hidden), at_once))


def _peak_moments(model: Backend, sae: Sae, texts: Sequence[str]) -> Array:
    """Over the texts, the means of each feature's peak, of its square, and of whether it fires."""
    tokens = model.tokenizer.encode_many(texts)
    moments = np.zeros((3, sae.features))
    at_once = max(1, _CAPTURED_TOKENS // max(map(len, tokens)))
    for start in range(0, len(tokens), at_once):
        some = tokens[start : start + at_once]
        lengths = np.array(list(map(len, some)))
        starts = np.minimum(1, lengths - 1)  # a first token's activations are huge, whatever it is
        hidden = model.capture(some, Reads.spans(starts, lengths, 0).apart(), [sae.layer])[:, 0]
        rows = (row for block in _encoded(sae, hidden) for row in block)
        for count in (lengths - starts).tolist():
            peak = next(rows).copy()
            for _ in range(count - 1):
                np.maximum(peak, next(rows), out=peak)
            moments += [peak, peak**2, peak > 0]
    return moments / len(texts)
