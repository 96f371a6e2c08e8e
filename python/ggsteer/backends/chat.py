"""Chat templates and the parsing of replies, through llama.cpp's chat layer, for both back ends."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from ..core.errors import Error
from ..core.replies import PartialCall, ReplyPart, ToolCall
from ..core.sampling import Sampling
from .llama.generation.schemas import as_enforced
lazy from .llama.native import bridge, builtin_templates

# llama.cpp learns a call's form from how a template writes past ones. SmolLM3's asks for this form, but omits them.
_WRITING_CALLS = """{%- set rewritten = namespace(messages=[]) -%}{%- for message in messages -%}
{%- if message.tool_calls -%}{%- set written -%}
{{- message.content or "" -}}
{%- for call in message.tool_calls -%}
{{- "\\n" if message.content or not loop.first else "" -}}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' -}}
{{- call.function.arguments | tojson -}}{{- "}\\n</tool_call>" -}}
{%- endfor -%}{%- endset -%}
{%- set rewritten.messages = rewritten.messages + [{"role": message.role, "content": written}] -%}
{%- else -%}{%- set rewritten.messages = rewritten.messages + [message] -%}{%- endif -%}
{%- endfor -%}{%- set messages = rewritten.messages -%}"""


class Template:
    def __init__(self, source: str, model: int = 0, is_own: bool = False, bos: str = "", eos: str = "") -> None:
        """`source` is Jinja or the name of one of llama.cpp's. If it `is_own`, the model's variants of it count too.
        `bos` and `eos` are for want of a `model`."""
        is_name = "{" not in source
        source = source.strip() if is_name else source
        if is_name and source not in builtin_templates():
            known = ", ".join(builtin_templates())
            raise Error(f"The chat template {source!r:.60} is neither Jinja nor one of llama.cpp's: {known}.")
        self._is_jinja = not is_name or source == "chatml"  # which llama.cpp has as Jinja too
        if "<tool_call>" in source and '"arguments' in source and "tool_calls" not in source:
            source, is_own = _WRITING_CALLS + source, False
        with _explained("llama.cpp cannot read the chat template"):
            self._native = bridge().Template(model, "" if is_own else source, self._is_jinja, bos, eos)

    @cached_property
    def capabilities(self) -> dict[str, Any]:
        return json.loads(self._native.capabilities)

    def session(self, messages: Sequence[Mapping[str, Any]], options: Sampling, continues: bool) -> Session:
        """If it `continues`, the reply goes on from the last message."""
        tools, reasoning = list(options.get("tools") or ()), options.get("reasoning", "auto")
        if tools and not self._is_jinja:
            raise Error("Tools need a Jinja chat template. Give one with --chat-template-file.")
        variables = {"preserve_reasoning": True, **options.get("chat_template_kwargs", {})}  # as in llama-server
        if effort := options.get("reasoning_effort"):
            variables |= self._with_effort(effort)
        if reasoning != "auto" and effort != "none":
            variables["enable_thinking"] = reasoning == "on"
        if not isinstance(variables.get("enable_thinking", True), bool):
            raise Error(f"enable_thinking is true or false, not {variables['enable_thinking']!r:.60}.")
        begun = messages[-1]["content"] if continues and not self._is_jinja else None
        schema = options.get("json_schema")
        with _explained("The chat template refused this conversation"):
            native = bridge().Session(
                self._native,
                json.dumps(messages if begun is None else messages[:-1]),
                json.dumps(tools or None),
                options.get("tool_choice", "auto"),
                "" if schema is None else as_enforced(schema),
                {name: json.dumps(value) for name, value in variables.items()},
                thinks=variables.get("enable_thinking", self._native.can_think),
                continues=continues and begun is None,
                opens_reply=begun is not None or options.get("add_generation_prompt", True),
                calls_in_parallel=options.get("parallel_tool_calls", True),
            )
            return Session(native, begun or "", continues)

    def _with_effort(self, effort: str) -> dict[str, Any]:
        levels = self.capabilities["reasoning_effort_levels"]
        if effort == "none":
            return {"enable_thinking": False} | ({"reasoning_effort": effort} if effort in levels else {})
        if effort in self.capabilities["reasoning_effort_rejected"]:
            raise Error(f"This model's reasoning_effort is one of {', '.join(levels)}, not {effort!r:.60}.")
        return {"reasoning_effort": effort}


class Session:
    """One prompt, and the parser of the reply to it."""

    def __init__(self, native: Any, begun: str, continues: bool) -> None:
        self.native = native
        self._parts = [*native.prompt, (begun, True)]
        self._start, self._ends = native.thinking_start, native.thinking_ends
        self._opening, self._written = native.opening, ""
        self._unparsed = ""
        self._unbegun = {"thinking", "answer"} if self._ends and not continues else set()
        self._ids: list[str] = []
        self.has_failed = False

    def prompt(self, as_text: Callable[[str], str]) -> str:
        """With `as_text` applied to each part that came from a message."""
        return "".join(as_text(text) if is_input else text for text, is_input in self._parts)

    @property
    def part(self) -> ReplyPart | None:
        """Which part the next token belongs to. None while the model has yet to show whether it will think."""
        if not self._ends:
            return "answer"
        text = self._opening + self._written
        opened, closed = text.rfind(self._start) if self._start else 0, max(map(text.rfind, self._ends))
        if opened > closed:
            return "thinking"
        return None if closed < 0 and self._start.startswith(self._written.lstrip()) else "answer"

    def feed(self, text: str, token: int, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that this adds. `token` is −1 unless the text is exactly its piece."""
        self._written += text
        self._unparsed += text
        thought = answer = ""
        if not self.has_failed:
            try:
                thought, answer = self.native.feed(text, token)
                self._unparsed = "" if thought or answer else self._unparsed
                rest = self.native.finish() if last else ("", "")
                return self._trimmed("thinking", thought + rest[0]), self._trimmed("answer", answer + rest[1])
            except RuntimeError:  # the model has left its format, as strong steering can make it; lose no text
                self.has_failed = True
        answer, self._unparsed = answer + self._unparsed, ""
        return thought, answer

    def _trimmed(self, part: ReplyPart, text: str) -> str:
        """The line breaks that follow a thought's tags belong to neither part."""
        if part in self._unbegun and (text := text.lstrip()):
            self._unbegun.remove(part)
        return text

    @property
    def calls_so_far(self) -> list[PartialCall]:
        """Each keeps its id from token to token."""
        calls = self.native.tool_calls
        # Nine letters or digits are the only ids that Mistral's templates take.
        self._ids += [secrets.token_hex(5)[:9] for _ in calls[len(self._ids) :]]
        pairs = zip(calls, self._ids, strict=False)
        return [PartialCall(name, arguments, own or made) for (name, arguments, own), made in pairs]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that are complete."""
        calls = []
        for call in self.calls_so_far:
            with suppress(ValueError):
                calls.append(ToolCall(call.name, json.loads(call.arguments), call.id))
        return calls


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError) as fault:
        reason = re.sub(r"^Error: (Jinja Exception: )?", "", str(fault).strip().rpartition("\n")[2])
        raise Error(f"{what}: {reason:.300}") from fault
