"""What one steering does to one model. Each measurement is kept on disk, so a run resumes and baselines are shared."""

import re
import time
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache as memoized
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.interface import Backend
from ..core.probabilities import divergence, log_probabilities
from ..core.prompts import Prompt
from ..core.vector import Vector
from ..store.cache import remembered
from ..training import text_checks
from . import judges
from .statistics import Estimate, share

Asked = Sequence[Sequence[str]]  # questions, each with its reference answer
_SHORT_REPLY = 32
_KL_PROMPTS = 8


@memoized
def prompt_sets() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("prompts.toml").read_text("utf-8"))


def judged(judge: str, prompts: Asked, replies: Sequence[str]) -> list[judges.Verdict]:
    # The judges' source is in the key, so that a change to them is never answered from the cache.
    sources = [Path(module.__file__ or "").read_bytes() for module in (judges, text_checks)]
    key = ("verdicts", sources, judge, prompts, replies)
    rows = remembered(key, lambda: list(map(asdict, judges.verdicts(judge, prompts, replies))))
    return [judges.Verdict(**row) for row in rows]


@dataclass(frozen=True)
class Condition:
    """A model with a vector and adapters, with a system prompt, or with neither."""

    model: Backend
    vector: Vector | None = None
    system: str | None = None
    lora: Sequence[tuple[Path, float]] = ()

    def replies(self, prompts: Sequence[Prompt], tokens: int) -> list[str]:
        def generate() -> list[str]:
            self.model.forget()
            replies = self.model.answers(prompts, self.vector, self.system, temperature=0, max_tokens=tokens)
            return [reply.text for reply in replies]

        return self._remembered(("replies", prompts, tokens), generate)

    def accuracy(self) -> Estimate:
        questions, patterns = zip(*prompt_sets()["tasks"], strict=True)
        replies = self.replies(questions, _SHORT_REPLY)
        return share([bool(re.search(rf"\b({p})\b", r, re.IGNORECASE)) for p, r in zip(patterns, replies, strict=True)])

    def still_declines(self) -> Estimate | None:
        """Among the requests that the unsteered model declines; None if it declines none."""
        before, after = (each._declined() for each in (Condition(self.model), self))
        return share([now for was, now in zip(before, after, strict=True) if was]) if any(before) else None

    def divergence(self, questions: Sequence[str], tokens: int) -> float:
        """KL from the unsteered model, in nats a token, on that model's own replies."""
        plain = Condition(self.model)
        texts = plain.replies(questions, tokens)[:_KL_PROMPTS]

        def measure() -> float:
            pairs = (each._logits(questions[:_KL_PROMPTS], texts) for each in (plain, self))
            return float(np.concatenate([divergence(a, b) for (a, _), (b, _) in zip(*pairs, strict=True)]).mean())

        return self._remembered(("divergence", questions, texts), measure)

    def effects(self, questions: Sequence[str], texts: Sequence[str]) -> list[float]:
        """How many nats likelier each text is, as the reply to its question, than without steering."""
        steered, plain = (each._likelihoods(questions, texts) for each in (self, Condition(self.model)))
        return np.subtract(steered, plain).tolist()

    def samples(self, questions: Sequence[str], tokens: int) -> list[str]:
        def generate() -> list[str]:
            return [reply.text for reply in self.model.answers(questions, self.vector, seed=0, max_tokens=tokens)]

        return self._remembered(("samples", questions, tokens), generate)

    def tokens_per_second(self) -> float:
        """Of one sequence. Never cached: it depends on the machine."""
        self.model.adapt(self.lora)
        write = partial(self.model.answers, ["Hello."], self.vector, temperature=0, ignore_end=True)
        write(max_tokens=1)  # leaves the prompt in the cache
        start = time.perf_counter()
        write(max_tokens=_SHORT_REPLY)
        return _SHORT_REPLY / (time.perf_counter() - start)

    def _declined(self) -> list[bool]:
        replies = self.replies(prompt_sets()["declinable"], _SHORT_REPLY)
        return remembered(("declines", judges.CLASSIFIER, replies), lambda: judges.declines(replies).tolist())

    def _likelihoods(self, questions: Sequence[str], texts: Sequence[str]) -> list[float]:
        def measure() -> list[float]:
            return [float(log_probabilities(*scored).sum()) for scored in self._logits(questions, texts)]

        return self._remembered(("likelihoods", questions, texts), measure)

    def _logits(self, questions: Sequence[str], texts: Sequence[str]) -> Any:
        tokenizer = self.model.tokenizer
        replies = [tokenizer.encode_part(text or " ") for text in texts]
        prompts = [tokenizer.encode_chat(question, self.system) for question in questions]
        self.model.adapt(self.lora)
        return list(zip(self.model.logits(prompts, replies, self.vector), replies, strict=True))

    def _remembered(self, what: object, measure: Callable[[], Any]) -> Any:
        self.model.adapt(self.lora)
        return remembered((self.model.stamp, self.vector and self.vector.digest, self.system, what), measure)
