"""Reading each layer's output as a prediction of the next token."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ggsteer_convert import Array
from ggsteer_convert.files import user_path
lazy from ggsteer_convert import lens_file

from ...backends.interface import Backend
from ...core import progress
from ...core.errors import Error
from ...core.files import file_errors
from ...core.probabilities import log_softmax
from ...core.prompts import Tokens
from ...core.steering import Steer
from ...core.vector import Metadata, Vector
from ..pictures import Drawn, Grid
from ..unembedding import Unembedding

_LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True, eq=False)
class Lens:
    """A tuned lens: layer N's output `h` is read as `h + weight @ h + bias`. With no translators, the logit lens."""

    translators: Mapping[int, tuple[Array, Array]] = field(default_factory=dict, repr=False)
    metadata: Metadata = field(default=Metadata())

    @classmethod
    @file_errors()
    def load(cls, path: str | os.PathLike[str]) -> Lens:
        """Reads a lens from one of our files, or from the folder that the tuned-lens package wrote."""
        translators, metadata = lens_file.read(user_path(path))
        return cls(translators, Metadata.of(metadata))

    @file_errors()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it to `path` as GGUF."""
        lens_file.write(user_path(path), self.translators, asdict(self.metadata))

    def check(self, model: Backend) -> None:
        """Raises an `Error` unless it fits the model."""
        if self.translators:
            model.info.check(
                Vector({layer: bias for layer, (_, bias) in self.translators.items()}, self.metadata), "lens"
            )

    def translate(self, layer: int, hidden: Array) -> Array:
        """Takes one layer's activations, [..., width], and gives what the lens makes of them, in the same shape."""
        if layer not in self.translators:
            return hidden
        weight, bias = self.translators[layer]
        return hidden + hidden @ weight.T + bias

    def translate_all(self, hidden: Array) -> Array:
        """Like `translate`, for [tokens, all layers, width]."""
        return np.stack([self.translate(layer, rows) for layer, rows in enumerate(hidden.swapaxes(0, 1))], 1)


@dataclass(frozen=True)
class View(Drawn):
    """All but `tokens` and `depth` are [layers, tokens], and are about the token that comes next."""

    tokens: list[str]
    top: list[list[str]]
    probability: Array  # of the top token
    entropy: Array  # in nats
    depth: list[int]  # the first layer from which the top token is always the final one

    def as_json(self) -> dict[str, Any]:
        columns = zip(self.top, self.probability.tolist(), self.entropy.tolist(), strict=True)
        layers = [
            {"layer": layer, "top": top, "probability": probability, "entropy": entropy}
            for layer, (top, probability, entropy) in enumerate(columns)
        ]
        return {"tokens": self.tokens, "depth": self.depth, "layers": layers}

    def as_grid(self) -> Grid:
        hints = [
            [f"{p:.0%} likely; entropy {e:.1f} nats" for p, e in zip(*row, strict=True)]
            for row in zip(self.probability, self.entropy, strict=True)
        ]
        rows = ["depth", *map(str, reversed(range(len(self.top))))]
        certainty = np.vstack([np.zeros(len(self.tokens)), np.exp(-self.entropy[::-1] / 3)])
        cells, hints = [list(map(str, self.depth)), *self.top[::-1]], [[""] * len(self.tokens), *hints[::-1]]
        return Grid("The next token by layer; darker is lower entropy", rows, self.tokens, certainty, cells, hints)


def look(
    model: Backend,
    prompt: str | Tokens,
    lens: Lens | None = None,
    steer: Steer = None,
    *,
    last: int | None = None,
    unembedding: Unembedding | None = None,
) -> View:
    """Gives each layer's prediction of the next token, at each token of a complete `prompt` or at its `last` few.

    Without a `lens` it is the logit lens. Pass the model's `unembedding` to read it once for many prompts.
    """
    if last is not None and last < 1:
        raise Error(f"Show at least one token, not {last}.")
    lens = lens or Lens()
    lens.check(model)
    unembedding = unembedding or Unembedding.of(model)
    tokens = model.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    shown = min(last or len(tokens), len(tokens))
    unwanted = len(tokens) - shown

    def predictions(hidden: Array) -> Array:
        nonlocal unwanted
        hidden, unwanted = hidden[unwanted:], max(0, unwanted - len(hidden))
        rows = lens.translate_all(hidden).reshape(-1, hidden.shape[-1])
        result = np.empty((len(rows), 3))
        at_once = max(1, _LOGITS_AT_ONCE // len(unembedding.weight))
        for start in range(0, len(rows), at_once):
            result[start : start + at_once] = _summary(unembedding.logits(rows[start : start + at_once]))
            advance(len(rows[start : start + at_once]))
        return result.reshape(len(hidden), model.info.blocks, 3)

    with progress.stage("Reading", shown * model.info.blocks) as advance:
        best, probability, entropy = model.trace(tokens, range(model.info.blocks), steer, predictions).T
    top = [[model.tokenizer.decode([token]) for token in row] for row in best.astype(int).tolist()]
    depth = len(best) - np.cumprod((best == best[-1])[::-1], axis=0).sum(0)
    return View(model.tokenizer.texts(tokens)[-shown:], top, probability, entropy, depth.tolist())


def _summary(logits: Array) -> Array:
    """The top token, its probability and the entropy of each row."""
    logprobs = log_softmax(logits)
    best, probabilities = logprobs.argmax(1), np.exp(logprobs)
    return np.column_stack(
        [best, probabilities[np.arange(len(best)), best], -np.einsum("tv,tv->t", probabilities, logprobs)]
    )
