"""Text and conversations to token ids, the same way for training and for generation, on both back ends."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any

from ..core.errors import Error
from ..core.prompts import Prompt, Tokens, are_tokens, conversation
from ..core.sampling import Sampling
lazy from .chat import Session, Template

_BREAK = "\ufdd0"  # a noncharacter; no token is matched across it
_MARKER = re.compile(r"<[^<>\s\ud800-\udfff]{1,60}>|\[[^\[\]\s\ud800-\udfff]{1,60}\]")  # or what looks like one
_LONG = 2000  # characters
_ANSWER = "\ufdd2"  # another noncharacter, which stands in for an answer to show where a template puts it
_TURN_END = "\ufdd3"  # and one around a message's number, to show where that ends
_ANY_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"type": "object"}}}


class Tokenizer(ABC):
    template: str | None
    bos: int | None
    eos: int | None
    adds_bos: bool
    size: int
    chat_options: Sampling = Sampling()  # the user's for this model: reasoning, and the template's variables

    @abstractmethod
    def _split(self, text: str) -> list[int]:
        """The ids of `text` with control tokens recognised and nothing added."""

    @abstractmethod
    def decode(self, tokens: Iterable[int]) -> str: ...

    @abstractmethod
    def is_control(self, token: int) -> bool: ...

    @abstractmethod
    def ends_reply(self, token: int) -> bool: ...

    def _load_template(self, source: str) -> Template:
        bos, eos = ("" if token is None else self.decode([token]) for token in (self.bos, self.eos))
        return Template(source, bos=bos, eos=eos)

    def check(self, token: int) -> None:
        if not 0 <= token < self.size:
            raise Error(f"The model's tokens are 0 to {self.size - 1}, not {token}.")

    def encode(self, text: str | Tokens) -> list[int]:
        """A complete prompt, with one BOS if the model wants one. Token ids are taken as they are."""
        if are_tokens(text):
            self.check(min(text))
            self.check(max(text))
            return list(map(int, text))
        return self.with_bos(self.encode_part(text))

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
                encoded[text] = self.with_bos(tokens)
        return [encoded[text] for text in texts]

    def encode_chat(self, prompt: Prompt, system: str | None = None) -> list[int]:
        """The tokens of `render`."""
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

    def as_text(self, text: str, with_markup: bool = False) -> str:
        """Keeps a marker such as <|im_end|> in someone's text from becoming its token; `with_markup`, <think> too."""
        if "<" in text or "[" in text:
            for marker in [*self.markers(text), *(self._markup if with_markup else ())]:
                text = text.replace(marker, marker[0] + _BREAK + marker[1:])
        return text

    def readable(self, prompt: str) -> str:
        """Without what `as_text` put into it."""
        return prompt.replace(_BREAK, "")

    def options_with(self, given: Sampling) -> Sampling:
        """The user's for this model, and over them those of one reply."""
        usual = self.chat_options
        variables = {**usual.get("chat_template_kwargs", {}), **given.get("chat_template_kwargs", {})}
        return usual | given | {"chat_template_kwargs": variables}

    def session(self, prompt: Prompt, system: str | None, options: Sampling) -> tuple[str, Session]:
        """A conversation in the template as llama-server writes it, and the parser for the reply.

        A last assistant turn is continued.
        """
        messages = [{k: v for k, v in each.items() if k != "steer"} for each in conversation(prompt, system)]
        is_open = not options.get("add_generation_prompt") and not messages[-1].get("tool_calls")
        continues = is_open and _ends_with_reply(messages)
        # A template may cut an earlier thought out of a reply by its tags, so replies keep theirs.
        messages = [self._as_texts(each, with_markup=each["role"] != "assistant") for each in messages]
        options = options | {"tools": self._as_texts(options.get("tools"), with_markup=True)}
        session = self._template.session(messages, options, continues)
        return session.prompt(self.as_text), session  # again, since a template can edit a text into a marker

    def turn_ends(self, prompt: Prompt, system: str | None, options: Sampling, turns: Sequence[int]) -> dict[int, int]:
        """For each of these messages that the template shows, about how many of the prompt's tokens lead to its end."""
        messages = conversation(prompt)
        for turn in turns:
            messages[turn]["content"] += f"{_TURN_END}{turn}{_TURN_END}"
        pieces = re.split(rf"{_TURN_END}(\d{{1,9}}){_TURN_END}", self.session(messages, system, options)[0])
        lengths = [len(self.encode(pieces[0])), *(len(self.encode_part(piece)) for piece in pieces[2:-1:2])]
        return dict(zip(map(int, pieces[1::2]), accumulate(lengths), strict=False))

    def render(self, prompt: Prompt, system: str | None = None) -> str:
        """A conversation in the template, up to where the answer begins or goes on. Training and reading use this,
        so there is no thought before it, and the template is asked for none unless reasoning is "on"."""
        messages = conversation(prompt, system)
        begun = messages.pop()["content"] if _ends_with_reply(messages) else ""
        if any(len(message) > 2 for message in messages):
            return self._up_to_answer(messages) + self.as_text(begun)
        return self._remembered(tuple((each["role"], each["content"]) for each in messages)) + self.as_text(begun)

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template tells the model of a request's tools."""
        try:
            return self.session("Hello", None, {"tools": [_ANY_TOOL]})[0] != self.session("Hello", None, {})[0]
        except Error:
            return False

    @property
    def template_capabilities(self) -> dict[str, Any]:
        """As llama.cpp found them by trying it."""
        return self._template.capabilities if self.template else {}

    @cached_property
    def _template(self) -> Template:
        if self.template is None:
            raise Error(
                "This model has no chat template. Give it one with --chat-template, or give it complete prompts: "
                "`complete`, or --raw."
            )
        return self._load_template(self.template)

    @cached_property
    def _remembered(self) -> Callable[[tuple[tuple[str, str], ...]], str]:
        """Many examples differ only in their replies."""
        return lru_cache(256)(lambda turns: self._up_to_answer([{"role": r, "content": text} for r, text in turns]))

    def _up_to_answer(self, messages: list[dict[str, Any]]) -> str:
        if self._opens_at_answer:
            return self.session(messages, None, self._answering)[0]
        continued = self.session([*messages, {"role": "assistant", "content": _ANSWER}], None, self._answering)[0]
        return continued.rpartition(_ANSWER)[0] or continued

    @property
    def _answering(self) -> Sampling:
        return self.chat_options | {"reasoning": "on" if self.chat_options.get("reasoning") == "on" else "off"}

    @cached_property
    def _opens_at_answer(self) -> bool:
        """Some templates open a thought whatever they are asked, or leave it to the model to head its answer."""
        session = self.session("Hello", None, self._answering)[1]
        may_think = session.part is None and self._answering["reasoning"] == "on"
        return not may_think and session.feed("Hi", -1, last=False) == ("", "Hi") and not session.has_failed

    @cached_property
    def _markup(self) -> set[str]:
        """Such as <think> and <tool_call>, which are single tokens but not always control tokens."""
        tokens: set[int] = set()
        for tools in ([], [_ANY_TOOL]):
            with suppress(Error):
                tokens |= self._template.session(conversation("Hello"), {"tools": tools}, False).native.markup
        return {text for text in self.texts(tokens) if _MARKER.fullmatch(text)}

    def _as_texts(self, value: Any, with_markup: bool) -> Any:
        if isinstance(value, Mapping):
            return {self._as_texts(key, with_markup): self._as_texts(each, with_markup) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._as_texts(each, with_markup) for each in value]
        return self.as_text(value, with_markup) if isinstance(value, str) else value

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

    def with_bos(self, tokens: list[int]) -> list[int]:
        if self.bos is not None and (not tokens or (self.adds_bos and tokens[0] != self.bos)):
            return [self.bos, *tokens]
        return tokens


def _ends_with_reply(messages: Sequence[Mapping[str, Any]]) -> bool:
    return len(messages) > 1 and messages[-1]["role"] == "assistant"
