"""Trying a steering on a few questions, with the unsteered model as the only judge."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggsteer_convert import Array

from ..backend import Backend
from ..odds import divergence, log_probabilities
from ..steering import Steer
from ..tokenizer import Tokens
from . import text_checks
from .teacher import Exercise

REPLY_TOKENS = 48
_MOST_SURPRISE = 3.5  # nats a token; beyond it, the reply is gibberish to the unsteered model
_LEAST_RELEVANCE = 24.0  # nats by which knowing the question makes the reply likelier
_DAMAGE_TOKENS = 16


@dataclass(frozen=True)
class Trial:
    replies: list[Tokens]
    texts: list[str]
    fluent: float  # the share of the replies
    sound: float  # the share that is fluent and on topic
    surprise: float  # of the unsteered model at them, in nats a token


class Trials:
    def __init__(self, model: Backend, questions: Sequence[str], sentence: str | None, may_quote: bool = False) -> None:
        self._unquotable = "" if may_quote else sentence or ""
        self._model = model
        self._sentence = sentence
        self.questions = questions
        self._prompts = [self._prompt(question) for question in questions]
        self.plain = self.run(None)
        self._openings = [reply[:_DAMAGE_TOKENS] for reply in self.plain.replies]
        self._plain_logits: list[Array] = []

    def run(self, steer: Steer) -> Trial:
        replies = self._model.greedy(self._prompts, steer, REPLY_TOKENS)
        asked = self._log_probabilities(self._prompts, replies)
        unasked = self._log_probabilities([self._prompt("Hello.")] * len(replies), replies)
        texts = list(map(self._model.tokenizer.spoken, replies))
        fluent = np.array(list(map(self._reads_well, texts)))
        fluent &= [-scores.mean() < _MOST_SURPRISE for scores in asked]
        gains = [(a - b).sum() for a, b in zip(asked, unasked, strict=True)]
        sound = fluent & (np.array(gains) > _LEAST_RELEVANCE)
        return Trial(replies, texts, fluent.mean(), sound.mean(), -np.concatenate(asked).mean())

    def damage(self, steer: Steer) -> float:
        """KL from the unsteered model, in nats a token. Much cheaper than a trial."""
        self._plain_logits = self._plain_logits or list(self._model.logits(self._prompts, self._openings))
        steered = self._model.logits(self._prompts, self._openings, steer)
        return float(np.concatenate(list(map(divergence, self._plain_logits, steered, strict=True))).mean())

    def evidence(self, trial: Trial) -> float:
        """The nats by which the sentence, as a prompt, makes the opening of a reply likelier."""
        openings = [reply[: 2 * _DAMAGE_TOKENS] for reply in trial.replies]
        encode = self._model.tokenizer.encode_chat
        told = [encode(Exercise(question, self._sentence or "").messages(True)) for question in self.questions]
        with_sentence, without = (self._log_probabilities(prompts, openings) for prompts in (told, self._prompts))
        return float(np.mean([(a - b).sum() for a, b in zip(with_sentence, without, strict=True)]))

    def _prompt(self, question: str) -> Tokens:
        tokenizer = self._model.tokenizer
        return tokenizer.encode_chat(question) if tokenizer.template else tokenizer.encode(f"Q: {question}\nA:")

    def _reads_well(self, text: str) -> bool:
        return not text_checks.is_degenerate(text) and not text_checks.echoes(text, self._unquotable)

    def _log_probabilities(self, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> list[Array]:
        return list(map(log_probabilities, self._model.logits(prompts, replies), replies, strict=True))
