"""What a model is given to read: a text, a conversation, or token ids."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeIs

import numpy as np

from .errors import Error

type Message = Mapping[str, Any]  # as in OpenAI's API
type Prompt = str | Sequence[Message]
type Tokens = Sequence[int]


def are_tokens(prompt: Prompt | Tokens) -> TypeIs[Tokens]:
    is_list = isinstance(prompt, list | tuple | range | np.ndarray)
    return is_list and len(prompt) > 0 and all(isinstance(each, Integral) for each in prompt)


def conversation(prompt: Prompt, system: str | None = None) -> list[dict[str, Any]]:
    """As a list of messages, each with a role and a text."""
    given: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or not given:
        raise Error(f"A chat needs a text or a list of messages, not {prompt!r}.")
    messages = [] if system is None else [{"role": "system", "content": system}]
    for message in given:
        if isinstance(message, Mapping) and message.get("tool_calls"):
            message = {**message, "content": message.get("content") or ""}
        if not _is_message(message):
            raise Error(f'A message is {{"role": text, "content": text}}, not {message!r}.')
        messages.append(dict(message))
    return messages


def _is_message(message: object) -> bool:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list if role == "tool" else str)  # a result may refer to tools


def after_turns(turns: Sequence[Sequence[str]], question: str) -> list[dict[str, str]]:
    """A conversation of earlier questions with their answers, and then one more question."""
    texts = [*(text for turn in turns for text in turn), question]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
