"""Trying a steering on a few questions, with the unsteered model as the only judge."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..core.probabilities import divergence, log_probabilities
from ..core.prompts import Tokens
from ..core.steering import Steer
from . import text_checks
from .conversation import Conversation
from .teacher import prompted

REPLY_TOKENS = 48
_MOST_NLL = 3.5  # nats a token; beyond it, the reply is gibberish to the unsteered model
_LEAST_RELEVANCE = 24.0  # nats by which knowing the question makes the reply likelier
_KL_TOKENS = 16


@dataclass(frozen=True)
class Trial:
    replies: list[Tokens]
    texts: list[str]
    are_fluent: Array
    likelihoods: list[float]  # of each reply to the unsteered model, in nats
    nll: float  # their negative log-likelihood to the unsteered model, in nats a token

    @property
    def fluent(self) -> float:
        return float(self.are_fluent.mean())


class Trials:
    def __init__(
        self, model: Backend, questions: Sequence[str | Conversation], sentence: str | None, may_quote: bool = False
    ) -> None:
        asked = [Conversation(each) if isinstance(each, str) else each for each in questions]
        self._unquotable = "" if may_quote else sentence or ""
        self._may_decline = bool(sentence and re.search(r"(?i)refus|declin|do(n.t| not) know", sentence)) or may_quote
        self._model = model
        self._sentence = sentence
        self.questions = [each.question for each in asked]
        self._prompts = list(map(self._prompt, asked))
        self.plain = self.run(None)
        self._openings = [reply[:_KL_TOKENS] for reply in self.plain.replies]
        self._plain_logits: list[Array] = []
        self._sound: dict[object, float] = {}

    def run(self, steer: Steer) -> Trial:
        replies = self._model.greedy(self._prompts, steer, REPLY_TOKENS)
        asked = self._log_probabilities(self._prompts, replies)
        texts = list(map(self._model.tokenizer.spoken, replies))
        fluent = np.array(list(map(self._reads_well, texts)))
        fluent &= [-scores.mean() < _MOST_NLL for scores in asked]
        return Trial(replies, texts, fluent, [scores.sum() for scores in asked], -np.concatenate(asked).mean())

    def sound(self, trial: Trial) -> float:
        """The share of its replies that are fluent and on topic."""
        key = tuple(map(tuple, trial.replies))
        if key not in self._sound:
            unasked = self._log_probabilities([self._prompt(Conversation("Hello."))] * len(key), trial.replies)
            gains = np.subtract(trial.likelihoods, [scores.sum() for scores in unasked])
            self._sound[key] = float((trial.are_fluent & (gains > _LEAST_RELEVANCE)).mean())
        return self._sound[key]

    def lasting(self, steer: Steer, trial: Trial) -> float:
        """The share of a trial's replies that still read well when twice as long. Loops often begin late."""
        ends, spoken = self._model.tokenizer.ends_reply, self._model.tokenizer.spoken
        room = self._model.context_length - 2 * REPLY_TOKENS
        pairs = list(zip(self._prompts, trial.replies, strict=True))
        unfinished = [
            index for index, (prompt, reply) in enumerate(pairs) if not ends(reply[-1]) and len(prompt) < room
        ]
        begun = [[*pairs[index][0], *pairs[index][1]] for index in unfinished]
        more = dict(zip(unfinished, self._model.greedy(begun, steer, REPLY_TOKENS) if begun else [], strict=True))
        texts = (spoken([*reply, *more.get(index, ())]) for index, reply in enumerate(trial.replies))
        return float(np.mean([self._reads_well(text) for text in texts]))

    def kl_divergence(self, steer: Steer) -> float:
        """KL from the unsteered model, in nats a token. Much cheaper than a trial."""
        self._plain_logits = self._plain_logits or list(self._model.logits(self._prompts, self._openings))
        steered = self._model.logits(self._prompts, self._openings, steer)
        return float(np.concatenate(list(map(divergence, self._plain_logits, steered, strict=True))).mean())

    def evidence(self, trial: Trial) -> float:
        """The nats by which the sentence, as a prompt, makes the opening of a reply likelier."""
        openings = [reply[: 2 * _KL_TOKENS] for reply in trial.replies]
        told = [prompted(self._model.tokenizer, question, self._sentence or "") for question in self.questions]
        with_sentence, without = (self._log_probabilities(prompts, openings) for prompts in (told, self._prompts))
        return float(np.mean([(a - b).sum() for a, b in zip(with_sentence, without, strict=True)]))

    def _prompt(self, asked: Conversation) -> Tokens:
        tokenizer = self._model.tokenizer
        return asked.prompt(tokenizer) if tokenizer.template else tokenizer.encode(f"Q: {asked.question}\nA:")

    def _reads_well(self, text: str) -> bool:
        is_refusal = text_checks.declines(text) and not self._may_decline
        return not (is_refusal or text_checks.is_degenerate(text) or text_checks.echoes(text, self._unquotable))

    def _log_probabilities(self, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> list[Array]:
        return list(map(log_probabilities, self._model.logits(prompts, replies), replies, strict=True))
