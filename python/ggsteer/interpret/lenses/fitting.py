"""Fitting a tuned lens to the quantized model's own activations: in closed form, then briefly by KL."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
lazy import torch

from ggsteer_convert import Array

from ...backends.capture import Reads
from ...backends.interface import Backend
from ...core import progress
from ...core.errors import Error
from ...core.extras import require_extra
from ...core.probabilities import divergence, log_softmax
from ...core.prompts import Tokens
from ...training.material import material
from ...training.trainer import check_settings
from ..unembedding import Unembedding
from .lens import Lens

_FEWEST_TOKENS, _MOST_TOKENS = 256, 2**22
_WRITTEN_TOKENS = 96
_LONGEST_TEXT = 512
_HELD_OUT_TOKENS = 384
_RIDGE = 0.05  # of the mean variance
_BATCH = 256
_LEARNING_RATE = 0.01
_LIKELY, _SAMPLED = 1536, 512  # the tokens over which one step's KL is taken


@dataclass(frozen=True)
class LensFit:
    lens: Lens
    tuned_kl: Array  # from the model, by layer, in nats a token, on held-out text
    logit_kl: Array


def fit_lens(model: Backend, texts: Sequence[str] | None = None, *, tokens: int = 16384, seed: int = 0) -> LensFit:
    """Fits a tuned lens on up to `tokens` of the `texts`, or of text that the model writes.

    Gives the `lens`, and by layer its `tuned_kl` and the logit lens's `logit_kl`, on text that was held out.
    """
    require_extra("train", "Fitting a lens")
    check_settings(seed)
    if not _FEWEST_TOKENS <= tokens <= _MOST_TOKENS:
        raise Error(f"A lens is fitted on {_FEWEST_TOKENS} to {_MOST_TOKENS:,} tokens, not {tokens:,}.")
    if isinstance(texts, str):
        raise Error("Give a list of texts, not one text.")
    unembedding = Unembedding.of(model)
    supply = _written(model, seed) if texts is None else _pieces(model, texts, seed, tokens // 16)
    held = _take(supply, min(_HELD_OUT_TOKENS, tokens // 8))
    with progress.stage("Gathering text", tokens) as advance:
        fitted = _take(supply, tokens, advance)
    if sum(map(len, fitted)) < _FEWEST_TOKENS:
        raise Error("There is too little text to fit a lens on. Give more, or none, and the model will write it.")

    last = model.info.blocks - 1
    by_layer = model.capture_by_layer(fitted, _every_token(fitted), [last, *range(last)])
    teacher = _Teacher(unembedding, np.ascontiguousarray(next(by_layer)), seed)
    translators = {}
    with progress.stage("Fitting", last) as advance:
        for layer, hidden in enumerate(by_layer):
            translators[layer] = teacher.translator(np.ascontiguousarray(hidden))
            advance(1)
    lens = Lens(translators, replace(model.info.metadata(), method="tuned lens", seed=seed))
    return LensFit(lens, *lens_divergence(model, held, [lens, Lens()], unembedding))


def lens_divergence(model: Backend, texts: Sequence[Tokens], lenses: Sequence[Lens], unembedding: Unembedding) -> Array:
    """KL from the model, [lenses, all layers but the last], in nats a token. No text's first token counts."""
    hidden = model.capture(texts, _every_token(texts)).swapaxes(0, 1)
    final = unembedding.logits(hidden[-1])
    return np.array(
        [
            [
                divergence(final, unembedding.logits(lens.translate(n, rows))).mean()
                for n, rows in enumerate(hidden[:-1])
            ]
            for lens in lenses
        ]
    )


def _every_token(texts: Sequence[Tokens]) -> Reads:
    """But the first, whose activations are huge and say nothing about the rest."""
    return Reads.spans(1, list(map(len, texts)), 0).apart()


def _take(supply: Iterator[Tokens], tokens: int, advance: Any = lambda count: None) -> list[Tokens]:
    taken = []
    while tokens > 0 and (text := next(supply, None)) is not None:
        if len(text) > 1:
            taken.append(text[: tokens + 1])
            tokens -= len(taken[-1]) - 1
            advance(len(taken[-1]) - 1)
    return taken


def _pieces(model: Backend, texts: Sequence[str], seed: int, longest: int) -> Iterator[Tokens]:
    """In a random order, cut so that one long text can supply both the fit and the held-out part."""
    length, start = (
        min(_LONGEST_TEXT, longest, model.context_length - 1),
        model.tokenizer.encode("")[: model.tokenizer.adds_bos],
    )
    for index in np.random.default_rng(seed).permutation(len(texts)).tolist():
        tokens = model.tokenizer.encode_part(texts[index])
        yield from (start + tokens[first : first + length] for first in range(0, len(tokens), length))


def _written(model: Backend, seed: int) -> Iterator[Tokens]:
    """A chat model answers everyday questions half of the time. The rest goes on from a common word."""
    tokenizer, random = model.tokenizer, np.random.default_rng(seed)
    questions, openings = (cycle(random.permutation(material()[key]).tolist()) for key in ("questions", "openings"))
    while True:
        asked = list(map(tokenizer.render, islice(questions, model.most_branches // 2 if tokenizer.template else 0)))
        prompts = [*asked, *islice(openings, model.most_branches - len(asked))]
        options: Any = {"temperature": 1.0, "top_k": 100, "top_p": 1.0, "min_p": 0.0, "max_tokens": _WRITTEN_TOKENS}
        replies = model.batch(prompts, raw=True, seed=int(random.integers(2**31)), **options)
        for index in random.permutation(len(prompts)).tolist():
            yield tokenizer.encode(prompts[index]) + [token.id for token in replies[index].tokens]


class _Teacher:
    """The model's own predictions, in batches that every layer's fit goes through once."""

    def __init__(self, unembedding: Unembedding, final: Array, seed: int) -> None:
        self._goal = unembedding.standardised(final)
        parts: list[Any] = [torch.from_numpy(part) if np.ndim(part) else part for part in vars(unembedding).values()]
        self._head = Unembedding(*parts)
        random = np.random.default_rng(seed)
        self._batches = []
        for rows in np.array_split(random.permutation(len(final)), -(-len(final) // _BATCH)):
            probabilities = np.exp(log_softmax(unembedding.logits(final[rows])))
            # The whole vocabulary would be nearly all of the work, so a sample stands in for the unlikely tokens.
            likely, rest = np.split(np.argsort(-probabilities.sum(0)), [_LIKELY])
            sampled = random.permutation(rest)[:_SAMPLED]
            stands_for = np.concatenate([np.ones(len(likely)), np.full(len(sampled), len(rest) / max(len(sampled), 1))])
            words = np.concatenate([likely, sampled])
            kept = probabilities[:, words] * stands_for
            batch = rows, words, np.log(stands_for).astype(np.float32), (kept / kept.sum(1)[:, None]).astype(np.float32)
            self._batches.append(tuple(map(torch.from_numpy, batch)))

    def translator(self, hidden: Array) -> tuple[Array, Array]:
        """The final norm ignores scale, so both steps work on rows of unit size."""
        sizes = np.sqrt((hidden**2).mean(1, keepdims=True)) + 1e-12
        typical = float(np.median(sizes))
        inputs = torch.from_numpy(np.hstack([hidden, np.full_like(sizes, typical)]) / sizes)
        whitening, start = self._regression(inputs)
        white, first_guess = inputs @ whitening, inputs @ start
        change = torch.zeros_like(start, requires_grad=True)
        optimizer = torch.optim.Adam([change], _LEARNING_RATE / len(start) ** 0.5)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, len(self._batches))
        for rows, words, offsets, probabilities in self._batches:
            head = replace(self._head, weight=self._head.weight[words], bias=self._head.bias[words])
            logits = head.logits(first_guess[rows] + white[rows] @ change, torch) + offsets
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, probabilities).backward()
            optimizer.step()
            schedule.step()
        whole = (start + whitening @ change.detach()).numpy()
        return whole[:-1].T - np.eye(hidden.shape[1], dtype=np.float32), typical * whole[-1]

    def _regression(self, inputs: Any) -> tuple[Any, Any]:
        """A whitening of the inputs, and the final state's regression on them, shrunk towards the logit lens."""
        variances, axes = torch.linalg.eigh((inputs.T @ inputs / len(inputs)).double())
        whitening = (axes / (variances + _RIDGE * variances.mean()).sqrt()).float()
        goal, same = torch.from_numpy(self._goal), inputs[:, :-1]
        share = (goal * same).mean()
        rest = whitening @ (whitening.T @ (inputs.T @ (goal - share * same))) / len(inputs)
        return whitening, share * torch.eye(*rest.shape) + rest
