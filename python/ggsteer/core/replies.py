"""What a model is asked to write, and what it wrote."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .sampling import Sampling
from .steering import Reading, Steer
from .tokenizer import Tokens

Finish = Literal["stop", "length", "alarm"]


@dataclass(frozen=True)
class Request:
    tokens: Tokens
    steer: Steer
    watch: Sequence[Reading]
    sampling: Sampling  # with every option filled in


@dataclass(frozen=True)
class Token:
    """One token of a reply: its `id`, its `text`, and what was read as it was chosen."""

    id: int
    text: str  # empty while a character, or what may become a stop text, is incomplete
    readings: tuple[float, ...] = ()  # one for each of `watch`, from the state that chose this token
    logprob: float | None = None  # with `logprobs`: of the steered model, before any sampling option
    likeliest: tuple[tuple[int, float], ...] = ()  # tokens with their log-probabilities


@dataclass(frozen=True)
class Reply:
    """A model's answer: its `text`, its `tokens`, and in `finish` whether it stopped, ran out or raised an alarm."""

    text: str
    tokens: list[Token]
    finish: Finish
    prompt_tokens: int
    cached_tokens: int  # of the prompt, that did not have to be evaluated
    alarms: list[int | None]  # for each of `watch`: if it is a monitor that fired, at which token

    def __str__(self) -> str:
        return self.text
