"""Linear artificial tomography: a direction for each layer, and the choice of one."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from ggsteer_convert import Array

from ...backends.capture import Reads
from ...backends.interface import Backend
from ...contrast import methods, scores
from ...contrast.datasets import as_examples
from ...contrast.encoding import Read, check_sides_differ, encode
from ...contrast.examples import Examples, exchange
from ...core import progress
from ...core.errors import Error, warn
from ...core.prompts import Message
from ...core.steering import Reading
from ...training import teacher
from ...training.material import material
from ...training.recipe import NEUTRAL, Recipe
from ...training.trainer import check_settings
from .probe import Framing, LayerFit, Probe, Role
from .splits import TEST, TRAINING, VALIDATION, split

_WRITTEN_PAIRS = 40


@dataclass(frozen=True)
class Candidate:
    fit: LayerFit
    merit: tuple[float, float]  # on the validation split: AUROC, then the gap between the sides against their spread


def train_probe(
    model: Backend,
    subject: str | Examples | os.PathLike[str] | Sequence[Any],
    against: str | None = None,
    *,
    method: str = "logistic",
    layers: Iterable[int] | None = None,
    read: Read | None = None,
    role: Role = "assistant",
    amount_of: str | None = None,
    seed: int = 0,
) -> Probe:
    """Gives a probe for a sentence that describes a behaviour; or for a data set's `Path`, its rows, or `Examples`.

    Three fifths of the examples fit the directions. A fifth chooses the layer, the sign, the threshold and, unless
    `read` is given, whether to read at the "last" token or over the "reply". The last fifth gives the accuracies.
    """
    check_settings(seed)
    if method not in methods.METHODS:
        raise Error(f"A probe is trained by {', '.join(methods.METHODS)}, not {method!r}.")
    if read not in (None, *get_args(Read)):
        raise Error(f"Read at the 'last' token or over the 'reply', not {read!r}.")
    if against is not None and not isinstance(subject, str):
        raise Error("`against` is the opposite of a sentence. A data set holds both sides itself.")
    framing = Framing(role if model.tokenizer.template else "raw", amount_of)
    wanted = sorted(set(model.info.layers(layers)))
    metadata = replace(model.info.metadata(), method=method, seed=seed)
    if isinstance(subject, str):
        metadata, read = replace(metadata, sentence=subject, against=against), read or "reply"
        subject = _written(model, Recipe(subject, against or NEUTRAL), seed)
    examples = as_examples(subject)
    parts = split(examples, seed)

    candidates: dict[Read, list[Candidate]] = {each: [] for each in ([read] if read else get_args(Read))}
    with progress.stage("Fitting", len(wanted)) as advance:
        for layer, rows in zip(wanted, activations(model, examples, framing, wanted), strict=True):
            for each, found in candidates.items():
                found.append(fit_layer(layer, rows[each], examples, parts, method, seed))
            advance(1)
    read, best = max(((each, c) for each, found in candidates.items() for c in found), key=lambda pair: pair[1].merit)
    if not best.fit.reading.direction.any():
        raise Error("The two sides give the same activations, so there is no direction between them.")
    tested = int((parts == TEST).sum())
    if best.fit.auroc < min(0.5 + 1 / tested**0.5, 0.99):
        warn("The test examples are separated no better than by chance. The probe may carry no signal.")
    by_layer = {layer: candidate.fit for layer, candidate in zip(wanted, candidates[read], strict=True)}
    return Probe.of(by_layer, best.fit.reading.layer, framing, read, tested, metadata)


def activations(model: Backend, examples: Examples, framing: Framing, layers: list[int]) -> Iterator[dict[Read, Array]]:
    """For each layer, [examples, width] under both ways of reading, from one run of the model."""
    encoded = encode(model.tokenizer, list(map(framing.around, examples.both)), "reply", framing.raw)
    check_sides_differ(encoded.texts, len(examples.positive))
    each = np.arange(len(encoded.texts))
    reads = Reads.of(each, encoded.stops - 1, each) + Reads.spans(encoded.starts, encoded.stops, len(each) + each)
    for rows in model.capture_by_layer(encoded.texts, reads, layers, examples.name):
        yield {"last": rows[: len(each)], "reply": rows[len(each) :]}


def fit_layer(layer: int, rows: Array, examples: Examples, parts: Array, method: str, seed: int) -> Candidate:
    # A classifier has to see what varies between pairs too, so as to learn to ignore it.
    paired = examples.paired and method != "logistic"
    return assess(
        layer, methods.direction(method, *_sides(rows, examples, parts, TRAINING), paired, seed), rows, examples, parts
    )


def assess(layer: int, direction: Array, rows: Array, examples: Examples, parts: Array) -> Candidate:
    """Sets the sign, the threshold and the scale on the validation split, and measures on the test split."""
    projections = (rows @ direction).astype(float)
    positive, negative = _sides(projections, examples, parts, VALIDATION)
    half_gap, middle = (positive.mean() - negative.mean()) / 2, (positive.mean() + negative.mean()) / 2
    scale = 1 / half_gap if half_gap else 0.0
    scored = ((projections - middle) * scale)[:, None]
    checked, tested = (_sides(scored, examples, parts, part) for part in (VALIDATION, TEST))
    accuracy = ((tested[0] > 0).mean() + (tested[1] <= 0).mean()) / 2
    fit = LayerFit(Reading(layer, direction * scale, -middle * scale), float(accuracy), float(scores.auroc(*tested)[0]))
    return Candidate(fit, (float(scores.auroc(*checked)[0]), -float(checked[0].var() + checked[1].var())))


def _sides(rows: Array, examples: Examples, parts: Array, part: int) -> tuple[Array, Array]:
    count = len(examples.positive)
    return rows[:count][parts[:count] == part], rows[count:][parts[count:] == part]


def _written(model: Backend, recipe: Recipe, seed: int) -> Examples:
    """The model's own answers to everyday questions, with the behaviour and without."""
    teacher.check_can_teach(model)
    model.forget()

    def side(sentence: str) -> list[list[Message]]:
        texts = material()["questions"][:_WRITTEN_PAIRS]
        questions = [teacher.Question(text, seed + number, sentence != NEUTRAL) for number, text in enumerate(texts)]
        examples = teacher.teach(model, sentence, questions)
        return [exchange(each.question, model.tokenizer.spoken(each.reply)) for each in examples]

    positive, negative = map(side, recipe.sentences.values())
    return Examples(positive, negative)
