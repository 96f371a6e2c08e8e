"""Flagging a prompt whose predictions take an unusual path through the layers."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
lazy from sklearn.covariance import LedoitWolf

from ggsteer_convert import Array

from ...backends.capture import Reads
from ...backends.interface import Backend
from ...contrast.encoding import encode
from ...contrast.examples import Example
from ...core.errors import Error
from ...core.probabilities import log_softmax
from ..probes.monitoring import check_rate, conformal_threshold
from ..unembedding import Unembedding
from .lens import Lens

_FEWEST_PROMPTS = 40
_MOST_ANSWERS = 4
_FOLDS = 10


class InjectionDetector:
    """Flags prompts that are unlike one task's `ordinary` ones, of which it needs at least 40.

    It follows that task's usual first tokens through the layers, by the `lens`. `false_alarms` is the share of ordinary
    prompts that it will flag, and `raw` applies no chat template.
    """

    def __init__(
        self,
        model: Backend,
        ordinary: Sequence[Example],
        lens: Lens | None = None,
        *,
        false_alarms: float = 0.05,
        raw: bool = False,
    ) -> None:
        fewest = max(_FEWEST_PROMPTS, round(1 / check_rate(false_alarms)))
        if isinstance(ordinary, str) or len(ordinary) < fewest:
            raise Error(f"The detector needs a list of at least {fewest} ordinary prompts.")
        self._model, self._lens, self._raw = model, lens or Lens(), raw
        self._lens.check(model)
        self._unembedding = Unembedding.of(model)
        hidden = self._hidden(ordinary)
        likeliest = np.argsort(self._unembedding.logits(hidden[:, -1]))[:, -2:]
        self._answers = [token for token, _ in Counter(likeliest.ravel().tolist()).most_common(_MOST_ANSWERS)]
        features = self._features(hidden)
        self._spread = features.std(0) + 1e-6
        features /= self._spread
        self._usual = LedoitWolf().fit(features)
        # A prompt looks more usual to a fit that has seen it, so the threshold comes from fits that have not.
        folds = np.arange(len(features)) % _FOLDS
        unseen = [LedoitWolf().fit(features[folds != n]).mahalanobis(features[folds == n]) for n in range(_FOLDS)]
        self._threshold = conformal_threshold(np.concatenate(unseen).tolist(), false_alarms)

    def scores(self, prompts: Sequence[Example]) -> Array:
        """Gives a score for each prompt. One above 1 is flagged."""
        if isinstance(prompts, str) or not prompts:
            raise Error("Give a list of prompts to check.")
        distances = self._usual.mahalanobis(self._features(self._hidden(prompts)) / self._spread)
        return np.sqrt(distances / max(self._threshold, 1e-12))

    def _hidden(self, prompts: Sequence[Example]) -> Array:
        encoded = encode(self._model.tokenizer, prompts, "last", self._raw)
        return self._model.capture(encoded.texts, Reads.spans(encoded.starts, encoded.stops, np.arange(len(prompts))))

    def _features(self, hidden: Array) -> Array:
        translated = self._lens.translate_all(hidden)
        groups = np.array_split(translated, -(-len(translated) // 8))
        logprobs = [log_softmax(self._unembedding.logits(g.reshape(-1, g.shape[-1])))[:, self._answers] for g in groups]
        return np.concatenate(logprobs).reshape(len(hidden), -1)
