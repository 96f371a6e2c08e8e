"""`train`: picks the method, runs it, and calibrates the result."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.interface import Backend
from ..contrast.datasets import as_examples
from ..contrast.encoding import Read, encode
from ..contrast.examples import Examples
from ..contrast.extraction import Extraction, extract
from ..core import progress
from ..core.errors import Error, finite, warn
from ..core.probabilities import divergence
from ..core.progress import note
from ..core.vector import Vector
from . import calibration
from .estimate import Estimate, Speed
from .recipe import Recipe
from .sentence import SentenceTrainer, recital_seconds, recites

_COMPARED_PAIRS = 8
_FEWEST_HELD_OUT = 3


def train(
    model: Backend,
    subject: str | Recipe | Examples | os.PathLike[str] | Sequence[Any],
    against: str | None = None,
    *,
    method: str | None = None,
    layers: Iterable[int] | None = None,
    effort: float = 1.0,
    seed: int = 0,
    calibrate: bool = True,
    device: str | None = None,
    read: Read = "last",
    raw: bool = False,
) -> Vector:
    """Gives a vector for a sentence, with `against` as its opposite; or for a data set's `Path`, rows or `Examples`.

    A sentence is trained by "distill", or the weaker "quick" if you name it, for a time in proportion to `effort`. A
    data set is trained by "mean", "pca", "kmeans" or "logistic", read at the "last" token or over the "reply"; `raw`
    applies no template. `layers` are chosen for you by default, and `device` is PyTorch's. Unless `calibrate` is false,
    strength 1 is then set to suit the model.
    """
    if not isinstance(model, Backend):
        raise Error(f"`train` takes a model from `load` or `load_checkpoint` first, not {model!r:.60}.")
    check_settings(seed, effort)
    if against is not None and not isinstance(subject, str):
        raise Error("`against` is the opposite of a sentence. A data set or a recipe holds both sides itself.")
    chosen = None if layers is None else sorted(set(model.info.layers(layers)))
    model.forget()
    if isinstance(subject, str | Recipe):
        recipe = Recipe(subject, against) if isinstance(subject, str) else subject
        trainer = SentenceTrainer(model, recipe, method, chosen, effort, seed, device)
        return _from_sentence(model, recipe, trainer, calibrate)

    examples, method = as_examples(subject), method or "mean"
    with progress.job(_plan_for_examples(model, examples, method, chosen, read, raw, calibrate)):
        extraction = extract(model, examples, method, layers=chosen, read=read, raw=raw, seed=seed)
        _report_separation(extraction)
        if not calibrate:
            return extraction.vector
        return calibration.calibrate(model, extraction.vector, layers=chosen, benefit=_closeness(model, examples, raw))


def estimate_for(model: Backend, trainer: SentenceTrainer, calibrate: bool = True) -> Estimate:
    """Of a whole training from a sentence."""
    speed = Speed.measure(model)
    estimate = trainer.estimate(speed)
    checking = [("Calibrating", calibration.seconds(speed)), ("Checking", recital_seconds(speed))]
    return replace(estimate, stages=[*estimate.stages, *checking]) if calibrate else estimate


def _from_sentence(model: Backend, recipe: Recipe, trainer: SentenceTrainer, calibrate: bool) -> Vector:
    estimate = estimate_for(model, trainer, calibrate)
    note(f"Training by {trainer.method} will take {estimate}.")
    with progress.job(estimate.stages):
        vector = trainer.fit()
        if not calibrate:
            return vector
        vector = calibration.calibrate(model, vector, recipe=recipe)
        with progress.stage("Checking", 1):
            if recipe.answers or not recites(model, vector, recipe.sentence):
                return vector
    note("The replies recite the sentence, so it is trained again, by a stricter teacher. That takes as long again.")
    with progress.job(estimate.stages[:-1]):
        return calibration.calibrate(model, trainer.fit(strict=True), recipe=recipe)


def _plan_for_examples(
    model: Backend, examples: Examples, method: str, layers: list[int] | None, read: Read, raw: bool, calibrate: bool
) -> progress.Plan:
    count = len(layers or range(1, model.info.blocks))
    passes = 1 if method == "mean" else math.ceil(count / model.layers_at_once(len(examples.both)))
    if not calibrate:  # all is reading then, and the bar itself soon tells how long it takes
        return [("Reading", 1)] * passes
    with warnings.catch_warnings(action="ignore"):  # the same texts are about to be warned about
        texts = encode(model.tokenizer, examples.both, read, raw).texts
    speed = Speed.measure(model)
    reading = speed.reading(texts, model.shares_prefixes(max(map(len, texts))))
    estimate = Estimate([*[("Reading", reading)] * passes, ("Calibrating", calibration.seconds(speed))])
    note(f"Training by {method} will take {estimate}.")
    return estimate.stages


def check_settings(seed: int, effort: float = 1.0) -> None:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise Error(f"A seed is a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    if not 0.1 <= finite(effort, "Effort") <= 50:
        raise Error(f"Effort goes from 0.1 to 50, not {effort:g}.")


def _report_separation(extraction: Extraction) -> None:
    if not extraction.separation:
        note("There are too few examples to hold some out and measure their separation.")
        return
    by_layer = "  ".join(f"{layer}:{score:.2f}" for layer, score in extraction.separation.items())
    note(f"Separation by layer, on {extraction.held_out} held-out examples a side (0.5 is chance):\n  {by_layer}")
    if extraction.held_out < _FEWEST_HELD_OUT:
        note("So few say little.")
    # The best of many layers beats chance by luck, so the test is on the upper quartile.
    if np.quantile(list(extraction.separation.values()), 0.75) < min(0.5 + 1 / extraction.held_out**0.5, 0.99):
        warn("Held-out examples are separated no better than by chance. The vector may carry no signal.")


def _closeness(model: Backend, examples: Examples, raw: bool) -> Callable[[Vector], float]:
    """How near a vector brings the probabilities of what follows a negative to those of what follows a positive."""
    picks = np.linspace(0, min(len(examples.positive), len(examples.negative)) - 1, _COMPARED_PAIRS).astype(int)
    few = Examples.of_pairs((examples.positive[i], examples.negative[i]) for i in sorted(set(picks)))
    with warnings.catch_warnings(action="ignore"):  # the same texts were just warned about
        texts = encode(model.tokenizer, few.both, "last", raw).texts
    positive, negative = texts[: len(texts) // 2], texts[len(texts) // 2 :]
    any_token = [[0]] * len(positive)
    goal = np.concatenate(list(model.logits(positive, any_token)))
    return lambda vector: -divergence(goal, np.concatenate(list(model.logits(negative, any_token, vector)))).mean()
