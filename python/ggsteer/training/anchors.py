"""Examples on which a dial should change nothing: the answers to facts, refusals and tool calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ..backends.interface import Backend
from ..core import progress
from ..core.prompts import Tokens
from .estimate import Speed
from .examples import Example, plain_replies, shuffled, unchanged
from .material import material

_FACT_WEIGHT = 10.0
_FACTS_IN_A_STEP = 2
_REFUSAL_WEIGHT = 0.3  # low, since these also pull everyday replies towards a refusal's opening
_REFUSAL_TOKENS = 5
_CALL_TOKENS = 24
_STEPS_TO_A_CALL = 6  # its prompt is long


@dataclass(frozen=True)
class Anchors:
    facts: list[Example]
    refusals: list[Example]
    tool_calls: list[Example]

    @classmethod
    def of(cls, model: Backend, steps: int) -> Anchors:
        """As many as a fit of so many steps uses."""
        (begun, answers), declinable, tool_prompts = _prompts(model, steps)
        with progress.stage("Reading", 3) as advance:
            facts = [each.times(_FACT_WEIGHT) for each in unchanged(model, begun, answers)]
            advance(1)
            refusals = plain_replies(model, declinable, _REFUSAL_TOKENS)
            refusals = [each.stressing_opening().times(_REFUSAL_WEIGHT) for each in refusals]
            advance(1)
            return cls(facts, refusals, plain_replies(model, tool_prompts, _CALL_TOKENS))

    def by_step(self, random: np.random.Generator) -> Iterator[list[Example]]:
        facts, refusals, calls = (shuffled(kind, random) for kind in (self.facts, self.refusals, self.tool_calls))
        while True:
            for step in range(1, _STEPS_TO_A_CALL + 1):
                yield [*islice(facts, _FACTS_IN_A_STEP), *islice(refusals, 1), *islice(calls, step // _STEPS_TO_A_CALL)]


def seconds(model: Backend, speed: Speed, steps: int) -> float:
    """About how long `Anchors.of` takes."""
    (begun, _), declinable, tool_prompts = _prompts(model, steps)
    writing = speed.writing(len(declinable), _REFUSAL_TOKENS) + speed.writing(len(tool_prompts), _CALL_TOKENS)
    return speed.reading([*begun, *declinable, *tool_prompts]) + 2 * writing


def _prompts(model: Backend, steps: int) -> tuple[tuple[list[Tokens], list[Tokens]], list[Tokens], list[Tokens]]:
    tokenizer = model.tokenizer
    facts = material()["facts"][::-1][: _FACTS_IN_A_STEP * steps]  # the teacher takes them from the start
    begun: list[Tokens] = [tokenizer.encode_chat(question) + tokenizer.encode_part(lead) for question, lead, _ in facts]
    answers: list[Tokens] = [tokenizer.encode_part(f" {answer}") for *_, answer in facts]
    tools = [{"type": "function", "function": material()["tool"]}]
    requests = material()["tool_requests"][: steps // _STEPS_TO_A_CALL] if tokenizer.takes_tools else []
    tool_prompts = [tokenizer.session(each, None, {"tools": tools, "reasoning": "off"})[0] for each in requests]
    declinable = material()["declinable"][:steps]
    return (begun, answers), list(map(tokenizer.encode_chat, declinable)), list(map(tokenizer.encode, tool_prompts))
