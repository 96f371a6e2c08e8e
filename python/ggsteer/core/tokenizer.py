"""Text and conversations to token ids, the same way for training and for generation, on both back ends."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from typing import Any, NoReturn

lazy import jinja2.sandbox

from .errors import Error

type Message = Mapping[str, str]
type Prompt = str | Sequence[Message]
type Tokens = Sequence[int]

_BREAK = "\ufdd0"  # a noncharacter; no token is matched across it
_MARKER = re.compile(r"<[^<>\s\ud800-\udfff]{1,60}>|\[[^\[\]\s\ud800-\udfff]{1,60}\]")  # or what looks like one
_LONG = 2000  # characters


def conversation(prompt: Prompt, system: str | None = None) -> list[dict[str, str]]:
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not messages:
        raise Error(f"A chat needs a text or a list of messages, not {prompt!r}.")
    for message in messages:
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise Error(f'A message is {{"role": text, "content": text}}, not {message!r}.')
    return ([] if system is None else [{"role": "system", "content": system}]) + [dict(m) for m in messages]


class Tokenizer(ABC):
    template: str | None
    bos: int | None
    eos: int | None
    adds_bos: bool

    @abstractmethod
    def _split(self, text: str) -> list[int]:
        """The ids of `text` with control tokens recognised and nothing added."""

    @abstractmethod
    def decode(self, tokens: Iterable[int]) -> str: ...

    @abstractmethod
    def is_control(self, token: int) -> bool: ...

    @abstractmethod
    def ends_reply(self, token: int) -> bool: ...

    def encode(self, text: str) -> list[int]:
        """A complete prompt, with one BOS if the model wants one."""
        return self._with_bos(self.encode_part(text))

    def encode_part(self, text: str) -> list[int]:
        try:
            text.encode()
        except (UnicodeEncodeError, AttributeError) as fault:
            raise Error(f"Expected valid Unicode text, not {text!r:.60}.") from fault
        # llama.cpp takes time that grows as the square of the markers in one text.
        parts = (part for piece in (self._turns(text) if len(text) > _LONG else [text]) for part in piece.split(_BREAK))
        return [token for part in parts if part for token in self._split(part)]

    def encode_many(self, texts: Sequence[str]) -> list[Tokens]:
        """Like `encode`, but a turn that the texts share is split only once."""
        encode_turn: Callable[[str], list[int]] = cache(self.encode_part)
        encoded: dict[str, Tokens] = {}
        for text in texts:
            if text not in encoded:
                tokens: list[int] = []
                for turn in self._turns(text):
                    tokens += encode_turn(turn)
                encoded[text] = self._with_bos(tokens)
        return [encoded[text] for text in texts]

    def encode_chat(self, prompt: Prompt, system: str | None = None) -> list[int]:
        return self.encode(self.render(prompt, system))

    def as_prompt(self, text_or_chat: Prompt) -> str:
        """A text as it is, or a conversation in the template."""
        return text_or_chat if isinstance(text_or_chat, str) else self.render(text_or_chat)

    def spoken(self, reply: Tokens) -> str:
        """A reply's text, without its control tokens."""
        return self.decode(token for token in reply if not self.is_control(token))

    def texts(self, tokens: Iterable[int]) -> list[str]:
        """A text for each token."""
        return [self.decode([token]) for token in tokens]

    def markers(self, text: str) -> list[str]:
        """The control tokens that are spelled out in `text`."""
        return [self.decode([token]) for token in sorted(set(self.encode_part(text))) if self.is_control(token)]

    def as_text(self, text: str) -> str:
        """Keeps a marker such as <|im_end|> in someone's text from acting as one."""
        for marker in self.markers(text) if "<" in text or "[" in text else []:
            text = text.replace(marker, marker[0] + _BREAK + marker[1:])
        return text

    def render(self, prompt: Prompt, system: str | None = None) -> str:
        """The conversation in the model's own template, ready for the reply. A last assistant turn is continued."""
        messages = [
            {**message, "content": self.as_text(message["content"])} for message in conversation(prompt, system)
        ]
        begun = messages.pop()["content"] if len(messages) > 1 and messages[-1]["role"] == "assistant" else ""
        try:
            if messages[0]["role"] == "system" and len(messages) > 1 and not self._takes_system:
                instruction = messages.pop(0)["content"]
                messages[0]["content"] = f"{instruction}\n\n{messages[0]['content']}"
            return self._render(messages) + begun
        except (jinja2.TemplateError, TypeError, LookupError, ArithmeticError) as fault:
            raise Error(f"The model's chat template refused this conversation: {fault}") from fault

    def _turns(self, text: str) -> list[str]:
        """The text, cut before each marker at which a cut changes no token."""
        cuts = [match.start() for match in _MARKER.finditer(text) if self._can_cut_before(match[0])]
        return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]

    @cached_property
    def _can_cut_before(self) -> Callable[[str], bool]:
        @lru_cache(4096)
        def can_cut(marker: str) -> bool:
            probe, alone = "a \n", self._split(marker)
            return (
                len(alone) == 1
                and self.is_control(alone[0])
                and self._split(probe + marker) == self._split(probe) + alone
            )

        return can_cut

    def _with_bos(self, tokens: list[int]) -> list[int]:
        if self.bos is not None and (not tokens or (self.adds_bos and tokens[0] != self.bos)):
            return [self.bos, *tokens]
        return tokens

    @cached_property
    def _takes_system(self) -> bool:
        try:
            return "\0" in self._render(conversation("Hello", system="\0"))
        except jinja2.TemplateError:
            return False

    @cached_property
    def _render(self) -> Callable[[list[dict[str, str]]], str]:
        if self.template is None:
            raise Error("This model has no chat template. Give it complete prompts: `complete`, or --raw.")

        def refuse(reason: str) -> NoReturn:
            raise jinja2.TemplateError(reason)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        names = {
            "raise_exception": refuse,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
            "bos_token": "" if self.bos is None else self.decode([self.bos]),
            "eos_token": "" if self.eos is None else self.decode([self.eos]),
            "add_generation_prompt": True,
            "enable_thinking": False,  # or a trainer's short replies would all be spent inside <think>
        }
        # transformers marks the assistant's text for training with this tag, which renders as nothing.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", self.template)
        template = sandbox.from_string(source, names)
        return lambda messages: template.render(messages=messages)
