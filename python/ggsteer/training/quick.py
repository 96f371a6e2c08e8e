"""Fits a vector with forward passes alone.

Differences of mean activations suggest directions. Each is cut into bands of layers, each band is tried once, and
the blend whose predicted logits best match the teacher's is solved for.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise

import numpy as np
lazy from scipy.optimize import minimize

from ggsteer_convert import Array

from ..backends.capture import MOST_FED_BACK, Reads
from ..backends.interface import Backend
from ..core import progress
from ..core.errors import warn
from ..core.probabilities import log_softmax
from ..core.prompts import Tokens
from ..core.vector import Vector
from . import curriculum, teacher
from .estimate import Estimate, Speed
from .examples import Example, stand_in
from .recipe import NEUTRAL, Recipe
from .task import Task

_BANDS = [0.0, 0.3, 0.5, 0.7, 0.85, 1.0]  # their edges, as shares of the layers
_OPENING = 12  # tokens of a reply in which the sentence shows most
_FITTED_TOKENS = 24
_PROBED_SHARE = 0.6  # of the examples
_RIVALS = 64  # the student's own likeliest tokens, followed beside the teacher's
_RIDGE = 0.005
_QUESTIONS = 20


class Quick:
    def __init__(self, task: Task, recipe: Recipe) -> None:
        self._task = task
        self._recipe = recipe
        self._questions = list(islice(curriculum.questions(recipe, [], task.seed)[0], task.scaled(_QUESTIONS)))
        task.model.weights  # noqa: B018  (refuses a checkpoint, whose captures have no feedback)
        if recipe.written:
            warn("quick is too coarse to learn the recipe's written answers. They need distill.")

    def estimate(self, speed: Speed) -> Estimate:
        model, sentences = self._task.model, self._recipe.sentences.values()
        writing = [
            ("Writing examples", teacher.seconds(model, speed, text, self._questions, False)) for text in sentences
        ]
        stand_ins = [stand_in(model.tokenizer.encode_chat(each.text), each.reply_tokens) for each in self._questions]
        return Estimate([*writing, ("Fitting", len(sentences) * seconds(speed, stand_ins))])

    def fit(self) -> Array:
        model, sentences = self._task.model, self._recipe.sentences
        examples = [
            replace(example, sign=sign)
            for sign, sentence in sentences.items()
            for example in teacher.teach(model, sentence, self._questions)
        ]
        return fit(model, sentences, examples, self._task.layers)


def fit(model: Backend, sentences: Mapping[int, str], examples: Sequence[Example], layers: list[int]) -> Array:
    """[layers, width]"""
    sides = [side for sign in (1, -1) if (side := [example for example in examples if example.sign == sign])]
    depth = np.arange(len(layers)) / len(layers)
    bands = [band[:, None] for start, stop in pairwise(_BANDS) if (band := (start <= depth) & (depth < stop)).any()]
    with progress.stage("Fitting", 2 * len(bands) + 2) as advance:
        suggested = [side[0].sign * _suggestions(model, sentences[side[0].sign], side, layers) for side in sides]
        shift, contrast = np.mean(suggested, axis=0)
        # Each layer's contrast holds that of the layers before it, so a band shares out one scale of it.
        basis = np.array([part for band in bands for part in (shift * band, contrast * band / band.sum() / 2)])
        probes = [_Probe(model, side[: math.ceil(_PROBED_SHARE * len(side))], layers) for side in sides]
        advance(2)
        slopes = []
        for part in basis:
            slopes.append(np.concatenate([probe.log_probabilities(part) - probe.plain for probe in probes]))
            advance(1)
    plain, wanted = (np.concatenate([getattr(probe, name) for probe in probes]) for name in ("plain", "wanted"))
    return np.tensordot(_solve(plain, np.array(slopes), wanted), basis, 1)


def seconds(speed: Speed, examples: Sequence[Example]) -> float:
    """About how long `fit` takes."""
    suggesting, probing = (
        speed.reading([[*each.prompt, *each.reply[:length]] for each in examples])
        for length in (_OPENING, _FITTED_TOKENS)
    )
    return 4 * suggesting + (2 * len(_BANDS) - 1) * _PROBED_SHARE * probing


def _suggestions(model: Backend, sentence: str, examples: Sequence[Example], layers: list[int]) -> Array:
    """With the reply held fixed: the shift that makes the student's activations the teacher's, each layer fitting
    what the earlier ones left; and the plain difference between the sentence and a neutral one in its place."""
    openings = [example.reply[:_OPENING] for example in examples]

    goal, neutral = (
        _mean(model, [teacher.prompted(model.tokenizer, each.question, told) for each in examples], openings, layers)
        for told in (sentence, NEUTRAL)
    )
    return np.array([_shift(model, [example.prompt for example in examples], openings, goal, layers), goal - neutral])


def _mean(model: Backend, prompts: Sequence[Tokens], replies: Sequence[Tokens], layers: list[int]) -> Array:
    texts = [[*prompt, *reply] for prompt, reply in zip(prompts, replies, strict=True)]
    reads = Reads.spans([len(prompt) - 1 for prompt in prompts], list(map(len, texts)), 0, 1 / len(texts))
    return model.capture(texts, reads, layers)[0]


def _shift(
    model: Backend, prompts: Sequence[Tokens], replies: Sequence[Tokens], goal: Array, layers: list[int]
) -> Array:
    """The mean of the shifts of as many texts at a time as fit one pass."""
    texts = [[*prompt, *reply][-MOST_FED_BACK:] for prompt, reply in zip(prompts, replies, strict=True)]
    starts = [len(text) - len(reply) - 1 for text, reply in zip(texts, replies, strict=True)]
    count = MOST_FED_BACK // max(map(len, texts)) if model.shares_prefixes(MOST_FED_BACK) else 1
    groups = [slice(start, start + count) for start in range(0, len(texts), count)]
    shifts = [residual_shift(model, texts[group], starts[group], goal, layers) for group in groups]
    return np.average(shifts, axis=0, weights=[len(texts[group]) for group in groups])


def residual_shift(
    model: Backend, texts: Sequence[Tokens], starts: Sequence[int], goal: Array, layers: list[int]
) -> Array:
    """The vector [layers, width] that moves the texts' mean activation, from `starts` on, to `goal`.

    Each layer's part is added before the next block runs, so deeper layers fit only what is left over.
    """
    lengths = list(map(len, texts))
    read, everywhere = (Reads.spans(first, lengths, 0) for first in (starts, 0))
    less_the_mean = Reads.of(read.text, read.position, 0, -1 / len(read.text))
    feedback = Reads.of(everywhere.text, everywhere.position, 0)
    return model.capture(texts, less_the_mean, layers, feedback=feedback, start=goal[None])[0]


class _Probe:
    """The student's log-probabilities for the tokens that matter at each step of some examples, and for the rest."""

    def __init__(self, model: Backend, examples: Sequence[Example], layers: list[int]) -> None:
        self._model = model
        self._examples = examples
        self._layers = layers
        taught = np.concatenate([example.choices[:_FITTED_TOKENS] for example in examples])
        everything = self._everything(None)
        others = everything.copy()
        np.put_along_axis(others, taught, -np.inf, 1)
        self._tokens = np.concatenate([taught, np.argpartition(others, -_RIVALS)[:, -_RIVALS:]], 1)
        self.plain = self._followed(everything)
        probabilities = np.concatenate([example.weights[:_FITTED_TOKENS] for example in examples])
        self.wanted = np.pad(probabilities, [(0, 0), (0, _RIVALS + 1)])

    def log_probabilities(self, directions: Array) -> Array:
        vector = Vector(dict(zip(self._layers, directions, strict=True))) * self._examples[0].sign
        return self._followed(self._everything(vector))

    def _everything(self, steer: Vector | None) -> Array:
        replies = [example.reply[:_FITTED_TOKENS] for example in self._examples]
        logits = self._model.logits([example.prompt for example in self._examples], replies, steer)
        return np.concatenate(list(map(log_softmax, logits)))

    def _followed(self, everything: Array) -> Array:
        followed = np.take_along_axis(everything, self._tokens, 1).astype(np.float64)
        return np.column_stack([followed, np.log(np.maximum(1 - np.exp(followed).sum(1), 1e-5))])


def _solve(plain: Array, slopes: Array, wanted: Array) -> Array:
    """The blend that minimises the cross-entropy of `plain + blend @ slopes`, which is convex."""
    weights = wanted.sum(1, keepdims=True)

    def loss(blend: Array) -> tuple[float, Array]:
        predicted = log_softmax(plain + np.tensordot(blend, slopes, 1))
        gradient = np.tensordot(slopes, weights * np.exp(predicted) - wanted, 2) / weights.sum()
        return -(wanted * predicted).sum() / weights.sum() + _RIDGE * blend @ blend, gradient + 2 * _RIDGE * blend

    return minimize(loss, np.zeros(len(slopes)), jac=True, method="L-BFGS-B").x
