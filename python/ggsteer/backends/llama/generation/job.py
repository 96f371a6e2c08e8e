"""One sequence in the generation loop."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ggsteer_convert import Array

from ....core.prompts import Tokens
from ....core.replies import ReplyPart
from ....core.steering import Reading
from ..batch import ScaledTerms
from ..context import Context
from ..plan import Plan, Rules, projection_of


class Job(ABC):
    """Keeps its tokens and how each was steered, so the loop may drop it from the cache and evaluate it again."""

    def __init__(self, prompt: Tokens, rules: Rules, watch: Sequence[Reading] = ()) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.terms: list[ScaledTerms] = []
        self.plan = Plan(rules)
        self.projections = [projection_of(reading) for reading in watch]
        self.next_output = len(prompt) - 1  # the first position whose logits it has yet to receive
        self.may_reuse = True  # what the cache holds of its prompt
        self.cached_tokens = 0
        self.progress: list[tuple[int, float]] = []  # how much of the prompt had been read, and when
        self.writing: ReplyPart | None = "answer"  # the part that its next token belongs to
        self.checkpoint_at = 0  # the start of the prompt that a conversation's next turn is sure to share
        self.wanted = True  # someone is waiting for it
        self.finished = False
        self.fault: Exception | None = None

    def keep_steering(self, end: int, rules: Rules) -> None:
        """The prompt's tokens up to `end` take these rules instead. Its last one never does."""
        start, stop = len(self.terms) - self.prompt_length + 1, min(end - self.prompt_length + 1, 0)
        self.terms += Plan(rules).terms(range(start, stop))

    def note_read(self, length: int) -> None:
        if not self.progress or self.progress[-1][0] < self.prompt_length:
            self.progress.append((min(length, self.prompt_length), time.perf_counter()))

    def settle_terms(self) -> None:
        """As late as possible, so that a change of steering reaches the very next token."""
        first_step = len(self.terms) - self.prompt_length + 1
        self.terms += self.plan.terms(range(first_step, len(self.tokens) - self.prompt_length + 1), self.writing)

    def fail(self, fault: Exception) -> None:
        self.fault = fault
        self.finished = True

    @abstractmethod
    def receive(self, context: Context, row: int, logits: Array, likeliest: int) -> None:
        """Takes the output of one position. `logits` is valid only during the call."""


class Scoring(Job):
    """Gathers the logits of a given continuation, and pauses at its end."""

    def __init__(self, prompt: Tokens, continuation: Tokens, rules: Rules) -> None:
        super().__init__(prompt, rules)
        self.tokens += continuation
        self.logits: list[Array] = []

    def receive(self, context: Context, row: int, logits: Array, likeliest: int) -> None:
        self.logits.append(logits.copy())
        self.wanted = self.next_output < len(self.tokens)
