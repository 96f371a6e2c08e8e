"""A vector from examples, by any method, on either back end."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ggsteer_convert import Array

from ..backends.capture import Reads
from ..backends.interface import Backend
from ..core.errors import Error
from ..core.vector import Vector
from . import methods, scores
from .encoding import Encoded, Read, check_sides_differ, encode
from .examples import Examples

_MOST_HELD_OUT = 64  # on each side; their activations are kept, so this bounds the memory of `mean`


@dataclass(frozen=True)
class Extraction:
    vector: Vector
    separation: dict[int, float]  # by layer, on held-out examples: 0.5 is chance. Empty if there are too few.
    held_out: int  # examples on the smaller side


def extract(
    model: Backend,
    examples: Examples,
    method: str = "mean",
    *,
    layers: Iterable[int] | None = None,
    read: Read = "last",
    raw: bool = False,
    seed: int = 0,
) -> Extraction:
    """Separation is measured with a direction that never saw the held-out examples.

    The vector uses them too, unless they are the data set's own test split.
    """
    if method not in methods.METHODS:
        raise Error(f"Examples are trained by {', '.join(methods.METHODS)}, not {method!r}.")
    wanted = sorted(set(model.info.layers(range(1, model.info.blocks) if layers is None else layers)))
    own_split, sizes = examples.held_out, (len(examples.positive), len(examples.negative))
    if own_split:
        sides = [(examples.positive, own_split.positive), (examples.negative, own_split.negative)]
        positive, negative = ([*train, *test[:_MOST_HELD_OUT]] for train, test in sides)
        examples = Examples(positive, negative, examples.paired and own_split.paired)
    encoded = encode(model.tokenizer, examples.both, read, raw)
    is_positive = np.arange(len(encoded.texts)) < len(examples.positive)
    if own_split:
        held = np.concatenate(
            [np.arange(len(side)) >= size for side, size in zip((positive, negative), sizes, strict=True)]
        )
    else:
        held = _hold_out(examples, encoded, seed)
    used = ~held if own_split else np.ones_like(held)
    check_sides_differ(list(compress(encoded.texts, used)), sizes[0])
    fit = _fit_means if method == "mean" else _fit_rows
    directions, projections = fit(model, examples, encoded, is_positive, held, used, wanted, method, seed)
    if not directions.any():
        raise Error("The two sides give the same activations, so there is no direction between them.")
    separation = {}
    if held.any():
        measure = scores.pair_accuracy if examples.paired else scores.auroc
        by_layer = measure(projections[is_positive[held]], projections[~is_positive[held]])
        separation = dict(zip(wanted, by_layer.tolist(), strict=True))
    metadata = replace(model.info.metadata(), method=method, seed=seed)
    count = int(min((held & is_positive).sum(), (held & ~is_positive).sum()))
    return Extraction(Vector(dict(zip(wanted, directions, strict=True)), metadata), separation, count)


def _hold_out(examples: Examples, encoded: Encoded, seed: int) -> Array:
    """A fifth of each side's distinct texts, with all their copies. A pair stays together."""
    random = np.random.default_rng(seed)
    split = len(examples.positive)
    sides = []
    for texts in [encoded.texts[:split]] if examples.paired else [encoded.texts[:split], encoded.texts[split:]]:
        numbers: dict[int, int] = {}
        groups = np.array([numbers.setdefault(id(tokens), len(numbers)) for tokens in texts])  # copies are one object
        chosen = random.permutation(len(numbers))[: min(len(numbers) // 5, _MOST_HELD_OUT)]
        sides.append(np.isin(groups, chosen))
    held = np.concatenate(sides * 2 if examples.paired else sides)
    return held if all(side.any() for side in sides) else np.zeros_like(held)


def _fit_means(
    model: Backend,
    examples: Examples,
    encoded: Encoded,
    is_positive: Array,
    held: Array,
    used: Array,
    layers: list[int],
    *_: object,
) -> tuple[Array, Array]:
    """The back end adds up the sides as it goes: row 0 is the gap over all `used`, row 1 without the held-out."""

    def gap(among: Array, target: int) -> Reads:
        weights = np.where(is_positive, 1 / (among & is_positive).sum(), -1 / (among & ~is_positive).sum())
        return Reads.spans(encoded.starts, encoded.stops, target, weights).where(among)

    first, copy_of = np.unique([id(encoded.texts[i]) for i in np.flatnonzero(held)], True, True)[1:]
    kept = np.zeros_like(held)
    kept[np.flatnonzero(held)[first]] = True
    targets = np.zeros(len(held), np.intp)
    targets[held] = 2 + copy_of
    reads = gap(used, 0) + gap(~held, 1) + Reads.spans(encoded.starts, encoded.stops, targets).where(kept)
    sums = model.capture(encoded.texts, reads, layers, examples.name)
    return sums[0], np.einsum("nlw,lw->nl", sums[2:], sums[1])[copy_of]


def _fit_rows(
    model: Backend,
    examples: Examples,
    encoded: Encoded,
    is_positive: Array,
    held: Array,
    used: Array,
    layers: list[int],
    method: str,
    seed: int,
) -> tuple[Array, Array]:
    reads = Reads.spans(encoded.starts, encoded.stops, np.arange(len(held)))
    directions, projections = [], []
    for rows in model.capture_by_layer(encoded.texts, reads, layers, examples.name):
        directions.append(
            methods.direction(method, rows[is_positive & used], rows[~is_positive & used], examples.paired, seed)
        )
        blind = methods.direction(method, rows[is_positive & ~held], rows[~is_positive & ~held], examples.paired, seed)
        projections.append(rows[held] @ blind)
    return np.array(directions), np.array(projections).T
