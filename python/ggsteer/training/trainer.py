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
from ..contrast.writing import Passage, Paths, as_writing
from ..core import progress
from ..core.errors import Error, finite, warn
from ..core.probabilities import divergence
from ..core.progress import note
from ..core.vector import Vector
from . import calibration
from .distill import Distill
from .estimate import Estimate, Speed
from .imitation import Imitation, check_enough
from .preference import Preference, are_preferences
from .quick import Quick
from .recipe import DEFAULT_METHOD, Recipe
from .task import Method, Task
from .teacher import check_can_teach

SENTENCE_METHODS: dict[str, Callable[[Task, Recipe], Method]] = {"distill": Distill, "quick": Quick}
PREFERENCE = "preference"
_BAND = 0.15, 0.72  # the shares of the depth between which a fit steers
_COMPARED_PAIRS = 8
_FEWEST_HELD_OUT = 3


def train(
    model: Backend,
    subject: str | Recipe | Examples | os.PathLike[str] | Sequence[Any] | None = None,
    against: str | None = None,
    *,
    like: Paths | Sequence[Passage] | None = None,
    speaker: str | None = None,
    method: str | None = None,
    layers: Iterable[int] | None = None,
    effort: float = 1.0,
    seed: int = 0,
    calibrate: bool = True,
    device: str | None = None,
    read: Read = "last",
    raw: bool = False,
) -> Vector:
    """Gives a vector for a sentence, with `against` as its opposite; for a data set's `Path`, rows or `Examples`; or
    for writing `like` that in some files and folders, where a chat export may need its `speaker` named.

    A sentence is trained by "distill", or the weaker "quick" if you name it. Pairs of a chosen and a rejected reply
    are trained by "preference". These take a time in proportion to `effort`. Any data set can be trained by "mean",
    "pca", "kmeans" or "logistic", read at the "last" token or over the "reply"; `raw` applies no template. `layers` are
    chosen for you by default, and `device` is PyTorch's. Unless `calibrate` is false, strength 1 is then tried on the
    model, and set to suit it.
    """
    if not isinstance(model, Backend):
        raise Error(f"`train` takes a model from `load` or `load_checkpoint` first, not {model!r:.60}.")
    check_settings(seed, effort)
    if (subject is None) == (like is None):
        raise Error("Give one thing to train from: a sentence, a data set, or files to write `like`.")
    if against is not None and not isinstance(subject, str):
        raise Error("`against` is the opposite of a sentence. A data set or a recipe holds both sides itself.")
    if (speaker and like is None) or (method and like is not None):
        raise Error("`speaker` goes only with `like`, which takes no `method`.")
    chosen = None if layers is None else sorted(set(model.info.layers(layers)))
    model.forget()

    def task() -> Task:
        return new_task(model, chosen, effort, seed, device)

    if subject is None:
        passages = as_writing(like or [], speaker)
        check_enough(passages)
        return _fitted(ready := task(), "like", Imitation(ready, passages), calibrate)
    if isinstance(subject, str | Recipe):
        recipe, method = Recipe(subject, against) if isinstance(subject, str) else subject, method or DEFAULT_METHOD
        if method not in SENTENCE_METHODS:
            raise Error(
                f"A sentence is trained by {' or '.join(SENTENCE_METHODS)}, not {method!r}, which needs a data set."
            )
        return _fitted(ready := task(), method, SENTENCE_METHODS[method](ready, recipe), calibrate, recipe)

    examples = as_examples(subject)
    has_usual_reading = read == "last" and not raw and model.tokenizer.template is not None
    method = method or (PREFERENCE if has_usual_reading and are_preferences(examples) else "mean")
    if method == PREFERENCE:
        return _fitted(ready := task(), method, Preference(ready, examples), calibrate)
    with progress.job(_plan_for_examples(model, examples, method, chosen, read, raw, calibrate)):
        extraction = extract(model, examples, method, layers=chosen, read=read, raw=raw, seed=seed)
        _report_separation(extraction)
        if not calibrate:
            return extraction.vector
        return calibration.calibrate(model, extraction.vector, layers=chosen, benefit=_closeness(model, examples, raw))


def new_task(
    model: Backend, layers: list[int] | None = None, effort: float = 1.0, seed: int = 0, device: str | None = None
) -> Task:
    check_can_teach(model)
    task = Task(model, layers or _middle(model.steerable_layers()), effort, seed, device)
    check_can_steer(model, task.layers)
    return task


def _middle(layers: list[int]) -> list[int]:
    """Early layers add little to a behaviour. Late ones favour words whatever their place, which spoils facts."""
    start, stop = (round(share * len(layers)) for share in _BAND)
    return layers[start:stop] or layers


def check_can_steer(model: Backend, layers: Sequence[int]) -> None:
    """As the teacher's later rounds and calibration will."""
    faint = Vector({layer: np.full(model.info.width, 1e-3) for layer in layers})
    with model.branches([[0, 0], [0]], [faint, None]) as branches:
        branches.logits()


def estimate_for(model: Backend, name: str, method: Method, calibrate: bool = True) -> Estimate:
    """Of a whole training."""
    speed = Speed.measure(model)
    estimate = method.estimate(speed)
    calibrating = "Calibrating", calibration.seconds(speed, name in calibration.ENDS_AT_SCALE)
    return replace(estimate, stages=[*estimate.stages, calibrating]) if calibrate else estimate


def _fitted(task: Task, name: str, method: Method, calibrate: bool, recipe: Recipe | None = None) -> Vector:
    model = task.model
    estimate = estimate_for(model, name, method, calibrate)
    note(f"Training {'on the writing' if name == 'like' else f'by {name}'} will take {estimate}.")
    metadata = replace(model.info.metadata(), method=name, seed=task.seed)
    if recipe:
        metadata = replace(metadata, sentence=recipe.sentence, against=recipe.against)
    with progress.job(estimate.stages):
        vector = Vector(dict(zip(task.layers, method.fit(), strict=True)), metadata)
        if not calibrate:
            return vector
        if name in calibration.ENDS_AT_SCALE:
            return calibration.confirm(model, vector, recipe)
        return calibration.calibrate(model, vector, recipe=recipe)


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
