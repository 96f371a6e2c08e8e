"""The messages in a chat program's export, each with its speaker."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

USER = "user"  # the human in a chat with a model
# Exports differ in their nesting, but a message is always a record with one of each of these. The first present counts.
_SPEAKER_KEYS = ["role", "sender", "sender_name", "from", "user_profile", "author", "user", "name"]
_TEXT_KEYS = ["text", "content", "value", "mes"]
_NAME_KEYS = ["role", "real_name", "nickname", "name"]
_MODELS = {"assistant", "gpt", "model"}
_NOBODY = {"system", "developer", "tool", "function"}
_DEEPEST = 12
_WHATSAPP_STAMP = re.compile(
    r"^\u200e?\[?\d{1,4}[./-]\d{1,2}[./-]\d{1,4}\.?,? \d{1,2}[:.]\d\d(?:[:.]\d\d)?(?:\s?[ap]\.?\s?m\.?)?(?:\] | - )",
    re.MULTILINE | re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"\u200e.*|<[^<>\n]{1,60}>|(This message was|You) deleted( this message)?\.?")


@dataclass(frozen=True)
class Said:
    speaker: str
    text: str

    @property
    def is_by_a_model(self) -> bool:
        return self.speaker in _MODELS


def from_json(content: Any, depth: int = 0) -> Iterator[Said]:
    """As ChatGPT, Claude, SillyTavern, Telegram, Discord and Slack write them, and OpenAI's or ShareGPT's lists."""
    if isinstance(content, Mapping) and (speaker := _speaker(content)) and (text := _text(content, 0).strip()):
        if speaker not in _NOBODY:
            yield Said(speaker, text)
    elif isinstance(content, Mapping | list) and depth < _DEEPEST:
        for part in content.values() if isinstance(content, Mapping) else content:
            yield from from_json(part, depth + 1)


def from_whatsapp(text: str) -> list[Said]:
    """Empty if it is some other text."""
    before, *entries = _WHATSAPP_STAMP.split(text)
    if before.strip():
        return []
    parts = (entry.strip().partition(": ") for entry in entries)
    return [Said(name, said) for name, _, said in parts if said and not _PLACEHOLDER.fullmatch(said)]


def _speaker(message: Mapping[str, Any]) -> str | None:
    if isinstance(message.get("is_user"), bool):
        return USER if message["is_user"] else "assistant"
    name = next((message[key] for key in _SPEAKER_KEYS if message.get(key)), None)
    if isinstance(name, Mapping):
        name = next((name[key] for key in _NAME_KEYS if name.get(key)), None)
    if not isinstance(name, str):
        return None
    role = name.casefold()
    return USER if role in (USER, "human") else role if role in _MODELS | _NOBODY else name


def _text(value: Any, depth: int) -> str:
    """A text may come in parts, some of them with formatting."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return next(filter(None, (_text(value.get(key), depth + 1) for key in [*_TEXT_KEYS, "parts"])), "")
    return "".join(_text(part, depth + 1) for part in value) if isinstance(value, list) and depth < _DEEPEST else ""
