"""A conversation in a file: OpenAI's `messages`, with the dials that were on."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..contrast.tables import read_text
from ..core.errors import Error
from ..core.files import replacing
from ..core.prompts import conversation


@dataclass
class Conversation:
    system: str | None = None
    steer: list[str] | None = None  # as --steer takes them; None where a file does not say
    messages: list[dict[str, Any]] = field(default_factory=list)  # a reply's `steer` is what it was written under

    def save(self, path: Path) -> None:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        content = {"steer": self.steer, "messages": [*system, *self.messages]}
        with replacing(path) as partial:
            partial.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")

    @classmethod
    def load(cls, path: Path) -> Conversation:
        """A bare list of messages will do too."""
        text = read_text(path, "a conversation")
        try:
            content = json.loads(text)
            content = {"messages": content} if isinstance(content, list) else content
            if not isinstance(content, dict) or not isinstance(content.get("messages"), list):
                raise Error('It has no list of "messages".')
            messages = conversation(content["messages"]) if content["messages"] else []
            for names in (each["steer"] for each in [content, *messages] if each.get("steer") is not None):
                if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                    raise Error(f'"steer" is a list of dials, not {names!r:.60}.')
            if strange := {each["role"] for each in messages} - {"system", "user", "assistant", "tool"}:
                raise Error(f"A role is system, user, assistant or tool, not {min(strange)!r:.60}.")
        except (ValueError, RecursionError) as fault:
            raise Error(f"{path} is not a saved conversation. {fault!s:.300}") from fault
        system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None
        return cls(system, content.get("steer"), messages)
