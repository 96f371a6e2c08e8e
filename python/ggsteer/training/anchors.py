"""Examples on which a dial should change nothing: the answers to facts, refusals, tool calls and contractions."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from ..backends.interface import Backend
from ..backends.tokenizer import Tokenizer
from ..core import progress
from ..core.prompts import Tokens
from .estimate import Speed
from .examples import Example, plain_replies, shuffled, unchanged, verbatim
from .material import material

_FACT_WEIGHT = 10.0
_FACTS_IN_A_STEP = 2
_REFUSAL_WEIGHT = 0.3  # low, since these also pull everyday replies towards a refusal's opening
_REFUSAL_TOKENS = 5
_ENDING_WEIGHT = 4.0
_CALL_TOKENS = 24
_STEPS_TO_A_CALL = 6  # its prompt is long


@dataclass(frozen=True)
class Anchors:
    facts: list[Example]
    refusals: list[Example]
    tool_calls: list[Example]
    contractions: list[Example]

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
            calls = plain_replies(model, tool_prompts, _CALL_TOKENS)
            return cls(facts, refusals, calls, _contractions(model.tokenizer))

    def by_step(self, random: np.random.Generator) -> Iterator[list[Example]]:
        kinds = self.facts, self.refusals, self.tool_calls, self.contractions
        facts, refusals, calls, contractions = (shuffled(kind, random) for kind in kinds)
        for step in count(1):
            due = (facts, _FACTS_IN_A_STEP), (refusals, 1), (calls, step % _STEPS_TO_A_CALL == 0), (contractions, 1)
            yield [example for kind, number in due for example in islice(kind, number)]


def _contractions(tokenizer: Tokenizer) -> list[Example]:
    """OLMo-2 all but empties its residual stream at the "don" of "don't", so any vector would garble that word."""
    examples = []
    for question, text in material()["contractions"]:
        reply = tokenizer.encode_part(text)
        is_ending = np.array([piece.startswith("'") for piece in tokenizer.texts(reply)])
        examples += [verbatim(tokenizer.encode_chat(question), reply).times(_ENDING_WEIGHT * is_ending)]
    return examples


def seconds(model: Backend, speed: Speed, steps: int) -> float:
    """About how long `Anchors.of` takes."""
    (begun, _), declinable, tool_prompts = _prompts(model, steps)
    refusals = speed.plain_replies(len(declinable), _REFUSAL_TOKENS)
    calls = speed.plain_replies(len(tool_prompts), _CALL_TOKENS)
    return speed.reading([*begun, *declinable, *tool_prompts]) + refusals + calls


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
