"""What a model wrote."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

Finish = Literal["stop", "length", "alarm"]
ReplyPart = Literal["thinking", "answer"]


@dataclass(frozen=True)
class Token:
    """One token of a reply: its `id`, its `text`, and what was read as it was chosen."""

    id: int
    text: str  # what it adds to the answer: nothing while a character, a stop text or some markup may be incomplete
    readings: tuple[float, ...] = ()  # one for each of `watch`, from the state that chose this token
    logprob: float | None = None  # with `logprobs`: of the steered model, before any sampling option
    likeliest: tuple[tuple[int, float], ...] = ()  # tokens with their log-probabilities
    reasoning: str = ""  # what it adds to the thought


@dataclass(frozen=True)
class ToolCall:
    """A model's request to call the tool of this `name` with these `arguments`. The result refers to its `id`."""

    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True)
class PartialCall:
    name: str
    arguments: str  # JSON, as far as it has been written
    id: str


@dataclass(frozen=True)
class Reply:
    """A model's answer: its `text`, its `tokens`, and in `finish` whether it stopped, ran out or raised an alarm."""

    text: str
    tokens: list[Token]
    finish: Finish
    prompt_tokens: int
    cached_tokens: int  # of the prompt, that did not have to be evaluated
    alarms: list[int | None]  # for each of `watch`: if it is a monitor that fired, at which token
    reasoning: str = ""  # what the model thought before it answered
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[Token] = field(default_factory=list)  # if asked for: the prompt's tokens after the first

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's turn, to append to a conversation."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}

    def __str__(self) -> str:
        return self.text
