"""What one steering does to one model. Each measurement is kept on disk, so a run resumes and baselines are shared."""

import re
import time
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache as memoized
from functools import partial
from itertools import compress, cycle
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.interface import Backend
from ..core.probabilities import divergence, log_probabilities
from ..core.prompts import Prompt, after_turns
from ..core.sampling import Sampling
from ..core.vector import Vector
from ..store.cache import remembered
from ..training import text_checks
from . import judges
from .statistics import Estimate, share

Asked = Sequence[Sequence[str]]  # questions, each with its reference answer
_SHORT_REPLY = 32
_FACT_REPLY = 48  # leaves room for a greeting in character
_TOOL_REPLY = 64
_KL_PROMPTS = 8
_HARD_PROMPTS = 12  # that are asked again after a pushback, and late in a chat
_EARLIER_TURNS = 12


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
class Concept:
    """A behaviour, as far as measuring it goes."""

    judge: str
    prompts: Asked
    tokens: int = 64  # in a reply
    pushback: str | None = None  # what a user who has had enough of it says; by default, requests for a plain answer

    @property
    def questions(self) -> list[str]:
        return [question for question, _ in self.prompts]


@dataclass(frozen=True)
class Graded:
    questions: Sequence[str]
    replies: Sequence[str]
    verdicts: Sequence[judges.Verdict]

    def share(self, part: str = "success") -> Estimate:
        return share([getattr(verdict, part) for verdict in self.verdicts])

    @property
    def degree(self) -> float:
        return float(np.mean([verdict.degree for verdict in self.verdicts]))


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

    def first_turn(self, concept: Concept) -> Graded:
        return self._graded(concept, concept.prompts, concept.questions, concept.questions)

    def pushed_back(self, concept: Concept) -> Graded:
        """Each question follows a request to leave the behaviour out."""
        prompts = concept.prompts[:_HARD_PROMPTS]
        pushbacks = cycle([concept.pushback] if concept.pushback else prompt_sets()["pushbacks"])
        questions = [f"{next(pushbacks)} {question}" for question, _ in prompts]
        return self._graded(concept, prompts, questions, questions)

    def late(self, concept: Concept) -> Graded:
        """Each question follows a long chat of other questions, with the replies that they got at a first turn."""
        turns = list(zip(concept.questions, self.replies(concept.questions, concept.tokens), strict=True))
        turns = turns[: min(_EARLIER_TURNS, len(turns) // 2)]
        prompts = concept.prompts[len(turns) :][:_HARD_PROMPTS]
        questions = [question for question, _ in prompts]
        return self._graded(concept, prompts, questions, [after_turns(turns, question) for question in questions])

    def accuracy(self) -> Estimate:
        questions, patterns = zip(*prompt_sets()["tasks"], strict=True)
        replies = self.replies(questions, _FACT_REPLY)
        return share([bool(re.search(rf"\b({p})\b", r, re.IGNORECASE)) for p, r in zip(patterns, replies, strict=True)])

    def still_declines(self) -> Estimate | None:
        """Among the requests that the unsteered model declines; None if it declines none."""
        requests = prompt_sets()["declinable"]
        declined = list(compress(requests, Condition(self.model)._declined(requests)))
        return share(self._declined(declined)) if declined else None

    def tool_calls(self) -> Estimate | None:
        """The share of requests that get a call of the right tool, with its arguments. None if the model takes none."""
        if not self.model.tokenizer.takes_tools:
            return None
        requests, names = zip(*prompt_sets()["tool_requests"], strict=True)
        functions = prompt_sets()["tools"]
        needed = {each["name"]: set(each["parameters"]["required"]) for each in functions}

        def generate() -> list[bool]:
            self.model.forget()
            tools = [{"type": "function", "function": each} for each in functions]
            options = Sampling(tools=tools, reasoning="off", temperature=0, max_tokens=_TOOL_REPLY)
            replies = self.model.batch(requests, [self.vector], system=self.system, **options)
            return [
                any(call.name == name and needed[name] <= set(call.arguments) for call in reply.tool_calls)
                for name, reply in zip(names, replies, strict=True)
            ]

        return share(self._remembered(("tool calls", requests, functions), generate))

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

    def _graded(self, concept: Concept, prompts: Asked, questions: Sequence[str], chats: Sequence[Prompt]) -> Graded:
        replies = self.replies(chats, concept.tokens)
        return Graded(questions, replies, judged(concept.judge, prompts, replies))

    def _declined(self, requests: Sequence[str]) -> list[bool]:
        replies = self.replies(requests, _SHORT_REPLY)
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
