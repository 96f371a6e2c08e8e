"""Which activations carry the difference between two prompts: by patching each one in, or by its gradient."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, Literal

import numpy as np
lazy import torch
lazy from torch import Tensor

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..core import progress
from ..core.errors import Error
from ..core.prompts import Tokens, are_tokens
from ..core.sites import Site, SiteKind
from .pictures import Drawn, Grid
lazy from ..backends.differentiable import Differentiable

type Texts = str | Tokens | Sequence[str | Tokens]
type Answers = str | int | Sequence[str | int]

_TOKENS_AT_ONCE = 512
_MOST_DRAWN = 64  # columns; of more, those with the largest effects
_LEAST_DIFFERENCE = 1e-3


@dataclass(frozen=True)
class Patching(Drawn):
    """`effects` is [layers, columns]: the share of the way from the `corrupted` score to the `clean` one that each
    site restores. A column is a head, a neuron, or for the other kinds a token."""

    kind: SiteKind
    layers: list[int]
    columns: list[str]
    effects: Array
    clean: float
    corrupted: float

    def top(self, count: int = 10) -> list[tuple[Site, float]]:
        """The sites that restore most, with their effects."""
        order = np.argsort(-self.effects, axis=None, kind="stable")[:count]
        places = zip(*(each.tolist() for each in np.unravel_index(order, self.effects.shape)), strict=True)
        return [
            (_site(self.kind, self.layers[row], column), float(self.effects[row, column])) for row, column in places
        ]

    def as_grid(self) -> Grid:
        is_indexed = self.kind in ("head", "neuron")
        largest = np.argsort(-abs(self.effects).max(0))[: _MOST_DRAWN if self.kind == "neuron" else None]
        effects = self.effects[::-1, np.sort(largest)]
        most = float(abs(effects).max()) or 1.0
        title = f"What each {self.kind} restores; full orange is {most:+.0%}, blue the reverse"
        rows, columns = list(map(str, self.layers[::-1])), [self.columns[n] for n in np.sort(largest).tolist()]
        hints = [[f"{effect:+.1%}" for effect in row] for row in effects]
        across = self.kind if is_indexed else "token"
        return Grid(title, rows, columns, effects / most, hints=hints, across=across, down="layer")


def patch(
    model: Backend,
    clean: Texts,
    corrupted: Texts,
    answer: Answers,
    wrong: Answers | None = None,
    *,
    kind: SiteKind = "head",
    method: Literal["activation", "attribution"] = "activation",
    layers: Iterable[int] | None = None,
    device: str | None = None,
) -> Patching:
    """Runs the `corrupted` prompt with one site's activations taken from the `clean` one, for each site of a `kind`.

    The score is the next token's logit for `answer` minus that for `wrong`, or without `wrong` the answer's
    log-probability. Lists of prompts and answers give the mean score. "attribution" estimates all effects from one
    gradient, where "activation" takes a pass for each. Prompts are complete texts, or their token ids.
    """
    if method not in ("activation", "attribution"):
        raise Error(f"The method is 'activation' or 'attribution', not {method!r:.40}.")
    if kind == "neuron" and method == "activation":
        raise Error("There are too many neurons to patch one at a time. Use method='attribution'.")
    sites = [Site(kind, layer) for layer in model.info.layers(layers)]
    groups = _groups(model, clean, corrupted, answer, wrong)
    if kind not in ("head", "neuron") and len({len(group.clean[0]) for group in groups}) > 1:
        raise Error(f"Patching the {kind} token by token needs prompts that are all equally long.")
    forward, measure = model.differentiable(device), _by_activation if method == "activation" else _by_attribution
    with progress.stage("Patching", len(groups) * len(sites)) as advance:
        results = [measure(forward, group, sites, advance) for group in groups]
    count = sum(len(group.clean) for group in groups)
    best, worst, changes = (np.sum(column, 0) / count for column in zip(*results, strict=True))
    if abs(best - worst) < _LEAST_DIFFERENCE:
        raise Error("The clean and the corrupted prompts give the same score, so there is nothing to restore.")
    is_indexed = kind in ("head", "neuron")
    columns = list(map(str, range(changes.shape[1]))) if is_indexed else model.tokenizer.texts(groups[0].clean[0])
    return Patching(kind, [site.layer for site in sites], columns, changes / (best - worst), float(best), float(worst))


@dataclass(frozen=True)
class _Group:
    """Pairs that are equally long, and so go through the model together."""

    clean: Sequence[Tokens]
    corrupted: Sequence[Tokens]
    answers: Sequence[int]
    wrong: Sequence[int | None]

    def score(self, logits: Tensor) -> Tensor:
        """The sum over its pairs."""
        last, each = logits[:, -1], range(len(self.answers))
        rival = last.logsumexp(-1) if self.wrong[0] is None else last[each, self.wrong]
        return (last[each, self.answers] - rival).sum()


def _groups(model: Backend, clean: Texts, corrupted: Texts, answer: Answers, wrong: Answers | None) -> list[_Group]:
    def prompts(given: Any) -> list[list[int]]:
        return list(map(model.tokenizer.encode, [given] if isinstance(given, str) or are_tokens(given) else given))

    def token(given: str | int) -> int:
        tokens = model.tokenizer.encode_part(given) if isinstance(given, str) else model.tokenizer.encode([given])
        if len(tokens) != 1:
            raise Error(f"An answer is one token, and {given!r:.40} is {model.tokenizer.texts(tokens)!r:.100}.")
        return tokens[0]

    def tokens(given: Any) -> list[Any]:
        is_list = isinstance(given, Iterable) and not isinstance(given, str)
        return list(map(token, given)) if is_list else [None if given is None else token(given)] * len(first)

    columns = [first := prompts(clean), prompts(corrupted), tokens(answer), tokens(wrong)]
    if not first or len(set(map(len, columns))) > 1:
        raise Error("Give equally many clean prompts, corrupted prompts and answers, and at least one.")
    by_length: dict[int, list[Any]] = {}
    for number, row in enumerate(zip(*columns, strict=True), 1):
        if len(row[0]) != len(row[1]):
            raise Error(f"Pair {number} has {len(row[0])} and {len(row[1])} tokens. Patching needs equally many.")
        by_length.setdefault(len(row[0]), []).append(row)
    return [
        _Group(*zip(*rows, strict=True))
        for length, alike in by_length.items()
        for rows in batched(alike, max(1, _TOKENS_AT_ONCE // length), strict=False)
    ]


def _site(kind: SiteKind, layer: int, column: int) -> Site:
    return Site(kind, layer, index=column) if kind in ("head", "neuron") else Site(kind, layer, position=column)


def _recorded(
    forward: Differentiable, texts: Sequence[Tokens], sites: Iterable[Site]
) -> tuple[Tensor, dict[Site, Any]]:
    """The logits, and the sites' activations."""
    seen: dict[Site, Any] = {}
    with torch.no_grad():
        return forward(texts, edit={site: partial(seen.__setitem__, site) for site in sites}), seen


def _by_activation(
    forward: Differentiable, group: _Group, sites: list[Site], advance: Callable[[int], object]
) -> tuple[float, float, Array]:
    clean_logits, clean = _recorded(forward, group.clean, sites)
    before = [Site("residual", site.layer - 1) for site in sites if site.layer - 1 in forward.layers]
    corrupted_logits, unpatched = _recorded(forward, group.corrupted, before)
    worst, rows = float(group.score(corrupted_logits)), []
    for site in sites:
        known = {each: value for each, value in unpatched.items() if each.layer == site.layer - 1}
        parts = (_site(site.kind, site.layer, n) for n in range(clean[site].shape[2 if site.kind == "head" else 1]))
        edits = (known | {part: clean[site][part.selection(clean[site].shape)]} for part in parts)
        with torch.no_grad():
            rows.append([float(group.score(forward(group.corrupted, edit=edit))) - worst for edit in edits])
        advance(1)
    return float(group.score(clean_logits)), worst, _padded(rows)


def _by_attribution(
    forward: Differentiable, group: _Group, sites: list[Site], advance: Callable[[int], object]
) -> tuple[float, float, Array]:
    clean_logits, clean = _recorded(forward, group.clean, sites)
    shares = {}  # of the way to the clean activations; a gradient at zero is each one's effect to first order

    def towards_clean(site: Site, value: Tensor) -> Tensor:
        sizes = {"head": (value.shape[2], 1), "neuron": (value.shape[2],)}.get(site.kind, (value.shape[1], 1))
        shares[site] = value.new_zeros(sizes).requires_grad_()
        return value + shares[site] * (clean[site] - value.detach())

    with torch.enable_grad():
        worst = group.score(forward(group.corrupted, edit={site: partial(towards_clean, site) for site in sites}))
        gradients = torch.autograd.grad(worst, [shares[site] for site in sites])
    advance(len(sites))
    return float(group.score(clean_logits)), worst.item(), _padded([each.flatten().tolist() for each in gradients])


def _padded(rows: list[list[float]]) -> Array:
    """Blocks may differ in their number of heads or neurons."""
    return np.array([row + [0.0] * (max(map(len, rows)) - len(row)) for row in rows])
