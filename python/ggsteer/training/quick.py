"""Fits a vector with forward passes alone.

Differences of mean activations suggest directions. Each is cut into bands of layers, each band is tried once, and
the blend whose predicted logits best match the teacher's is solved for.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
lazy from scipy.optimize import minimize

from ggsteer_convert import Array

from .. import progress
from ..backend import Reads
from ..odds import log_softmax
from ..runtime.context import PASS_ROWS
from ..runtime.model import Model
from ..tokenizer import Tokens
from ..vector import Vector
from .estimate import Speed
from .teacher import NEUTRAL, Exercise, Lesson

_BANDS = [0.0, 0.3, 0.5, 0.7, 0.85, 1.0]  # their edges, as shares of the layers
_OPENING = 12  # tokens of a reply in which the sentence shows most
_FITTED_TOKENS = 24
_PROBED_SHARE = 0.6  # of the lessons
_RIVALS = 64  # the student's own likeliest tokens, followed beside the teacher's
_RIDGE = 0.005


def fit(model: Model, lessons: Sequence[Lesson], layers: list[int]) -> Array:
    """[layers, width]"""
    sides = [side for sign in (1, -1) if (side := [lesson for lesson in lessons if lesson.sign == sign])]
    depth = np.arange(len(layers)) / len(layers)
    bands = [band[:, None] for start, stop in pairwise(_BANDS) if (band := (start <= depth) & (depth < stop)).any()]
    with progress.stage("Fitting", 2 * len(bands) + 2) as advance:
        shift, contrast = np.mean([side[0].sign * _suggestions(model, side, layers) for side in sides], axis=0)
        # Each layer's contrast holds that of the layers before it, so a band shares out one dose of it.
        basis = np.array([part for band in bands for part in (shift * band, contrast * band / band.sum() / 2)])
        probes = [_Probe(model, side[: math.ceil(_PROBED_SHARE * len(side))], layers) for side in sides]
        advance(2)
        slopes = []
        for part in basis:
            slopes.append(np.concatenate([probe.log_odds(part) - probe.plain for probe in probes]))
            advance(1)
    plain, wanted = (np.concatenate([getattr(probe, name) for probe in probes]) for name in ("plain", "wanted"))
    return np.tensordot(_solve(plain, np.array(slopes), wanted), basis, 1)


def seconds(speed: Speed, lessons: Sequence[Lesson]) -> float:
    """About how long `fit` takes."""
    suggesting, probing = (
        speed.reading([[*each.prompt, *each.reply[:length]] for each in lessons])
        for length in (_OPENING, _FITTED_TOKENS)
    )
    return 4 * suggesting + (2 * len(_BANDS) - 1) * _PROBED_SHARE * probing


def _suggestions(model: Model, lessons: Sequence[Lesson], layers: list[int]) -> Array:
    """With the reply held fixed: the shift that makes the student's activations the teacher's, each layer fitting
    what the earlier ones left; and the plain difference between the sentence and a neutral one in its place."""
    openings = [lesson.reply[:_OPENING] for lesson in lessons]

    def told(exercises: Iterable[Exercise]) -> Array:
        return _mean(model, [model.tokenizer.encode_chat(each.messages(True)) for each in exercises], openings, layers)

    goal = told(lesson.exercise for lesson in lessons)
    neutral = told(replace(lesson.exercise, sentence=NEUTRAL) for lesson in lessons)
    return np.array([_shift(model, [lesson.prompt for lesson in lessons], openings, goal, layers), goal - neutral])


def _mean(model: Model, prompts: Sequence[Tokens], replies: Sequence[Tokens], layers: list[int]) -> Array:
    texts = [[*prompt, *reply] for prompt, reply in zip(prompts, replies, strict=True)]
    reads = Reads.spans([len(prompt) - 1 for prompt in prompts], list(map(len, texts)), 0, 1 / len(texts))
    return model.capture(texts, reads, layers)[0]


def _shift(model: Model, prompts: Sequence[Tokens], replies: Sequence[Tokens], goal: Array, layers: list[int]) -> Array:
    """The mean of the shifts of as many texts at a time as fit one pass."""
    texts = [[*prompt, *reply][-PASS_ROWS:] for prompt, reply in zip(prompts, replies, strict=True)]
    starts = [len(text) - len(reply) - 1 for text, reply in zip(texts, replies, strict=True)]
    count = PASS_ROWS // max(map(len, texts)) if model.shares_prefixes(PASS_ROWS) else 1
    groups = [slice(start, start + count) for start in range(0, len(texts), count)]
    shifts = [model.residual_shift(texts[group], starts[group], goal, layers) for group in groups]
    return np.average(shifts, axis=0, weights=[len(texts[group]) for group in groups])


class _Probe:
    """The student's log-probabilities for the tokens that matter at each step of some lessons, and for all the rest."""

    def __init__(self, model: Model, lessons: Sequence[Lesson], layers: list[int]) -> None:
        self._model = model
        self._lessons = lessons
        self._layers = layers
        taught = np.concatenate([lesson.choices[:_FITTED_TOKENS] for lesson in lessons])
        everything = self._everything(None)
        others = everything.copy()
        np.put_along_axis(others, taught, -np.inf, 1)
        self._tokens = np.concatenate([taught, np.argpartition(others, -_RIVALS)[:, -_RIVALS:]], 1)
        self.plain = self._followed(everything)
        odds = np.concatenate([lesson.weighted_odds[:_FITTED_TOKENS] for lesson in lessons])
        self.wanted = np.pad(odds, [(0, 0), (0, _RIVALS + 1)])

    def log_odds(self, directions: Array) -> Array:
        vector = Vector(dict(zip(self._layers, directions, strict=True))) * self._lessons[0].sign
        return self._followed(self._everything(vector))

    def _everything(self, steer: Vector | None) -> Array:
        replies = [lesson.reply[:_FITTED_TOKENS] for lesson in self._lessons]
        logits = self._model.logits([lesson.prompt for lesson in self._lessons], replies, steer)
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
