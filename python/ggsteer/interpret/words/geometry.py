"""Concepts as directions between words in the unembedding, under the causal inner product."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggsteer_convert import Array
from ggsteer_convert.files import user_path

from ...backends.interface import Backend
from ...contrast import scores
from ...contrast.datasets import load_word_pairs
from ...core.errors import Error
from ...core.steering import Shift, unit
from ..unembedding import Unembedding
from .word_lists import Pair, bundled_pairs

_NATS = 8.0  # by which strength 1 favours a pair's target over its base, on average
_RANDOM_PAIRS = 20_000


@dataclass(frozen=True)
class Concept:
    name: str
    pairs: list[Pair]
    dropped: list[Pair]  # a word of these is not one token
    differences: Array  # [pairs, width]: the target's row of the unembedding less the base's

    @property
    def mean(self) -> Array:
        return self.differences.mean(0)


@dataclass(frozen=True)
class Subspace:
    """Projections onto the concept's direction. A pair's own is onto the direction of the other pairs."""

    pairs: Array
    random: Array

    @property
    def mean_projection(self) -> float:
        """Of the pairs, in standard deviations of the random ones."""
        return float(self.pairs.mean() / self.random.std())

    @property
    def auroc(self) -> float:
        return float(scores.auroc(self.pairs[:, None], self.random[:, None])[0])


class Geometry:
    """Takes a model, and finds and compares concepts as directions between the words of its vocabulary."""

    def __init__(self, model: Backend) -> None:
        self._model = model
        self._unembedding = Unembedding.of(model)
        rows = self._unembedding.weight
        mean = rows.mean(0)
        moments = sum((block - mean).T @ (block - mean) for block in np.array_split(rows, -(-len(rows) // 8192)))
        variances, axes = np.linalg.eigh(np.asarray(moments, float) / len(rows))
        self._whitening = (axes / np.sqrt(np.maximum(variances, 1e-9 * variances[-1]))).astype(np.float32)

    def concept(self, source: str | Path | Sequence[Pair]) -> Concept:
        """Makes a concept from a bundled one's name, a file with a base and a target on each line, or such pairs."""
        if isinstance(source, str) and source.casefold() in bundled_pairs():
            name, pairs = source.casefold(), bundled_pairs()[source.casefold()]
        elif isinstance(source, str | Path):
            if not user_path(source).exists() and not user_path(source).suffix:
                raise Error(f"{source!r} is neither a file nor a bundled concept: {', '.join(bundled_pairs())}.")
            name, pairs = user_path(source).stem, load_word_pairs(user_path(source))
        else:
            name, pairs = "the concept", [(base, target) for base, target in source]
        tokens = {pair: [self.token(word) for word in pair] for pair in pairs}
        usable = {pair: ids for pair, ids in tokens.items() if None not in ids and ids[0] != ids[1]}
        if len(usable) < 2:
            raise Error(f"Of the {len(tokens)} pairs of {name}, fewer than two are of distinct single tokens.")
        base, target = self._unembedding.weight[np.array(list(usable.values())).T]
        return Concept(name, list(usable), [pair for pair in tokens if pair not in usable], target - base)

    def token(self, word: str) -> int | None:
        """The word's one token as it stands after a space, or None if it takes several."""
        encode = self._model.tokenizer.encode_part
        before, tokens = encode("a"), encode(f"a {word}")
        return tokens[-1] if tokens[:-1] == before else None

    def subspace(self, concept: Concept, seed: int = 0) -> Subspace:
        """Projects the concept's `pairs`, and `random` ones, onto its direction, to show whether they share one."""
        white = concept.differences @ self._whitening
        along = self._unembedding.weight @ self._dual(concept)
        first, second = np.random.default_rng(seed).choice(along, (2, _RANDOM_PAIRS))
        return Subspace((white * unit(white.sum(0) - white)).sum(1), first - second)

    def overlaps(self, concepts: Sequence[Concept], causal: bool = True) -> Array:
        """The absolute cosine between each two concepts, under the `causal` inner product or else the Euclidean."""
        means = np.array([concept.mean for concept in concepts])
        directions = unit(means @ self._whitening if causal else means)
        return np.abs(directions @ directions.T)

    def measure(self, concept: Concept, contexts: Sequence[str]) -> Array:
        """By how many nats each context favours the concept's targets over its bases as the next word."""
        hidden = self._model.hidden(contexts, [self._model.info.blocks - 1])[:, 0]
        return self._unembedding.normed(hidden) @ concept.mean

    def shift(self, concept: Concept, strength: float = 1.0) -> Shift:
        """Steering that moves the state after the final norm from the concept's bases to its targets."""
        dual = self._dual(concept)
        return Shift(self._unembedding.weight @ dual * (_NATS / (concept.mean @ dual)), strength, self._unembedding.cap)

    def _dual(self, concept: Concept) -> Array:
        """Σ⁻¹γ̄, for the concept's direction γ̄ of unit causal length."""
        return self._whitening @ unit(concept.mean @ self._whitening)
