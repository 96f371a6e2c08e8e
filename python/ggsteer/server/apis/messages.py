"""Anthropic's /v1/messages."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from ..bodies import Body, Name
from ..service import Service
from .answer import Json, new_id
from .blocks import Block, Blocks
from .conversing import (
    MOST_MESSAGES,
    MOST_TOOLS,
    AnswerFormat,
    Conversing,
    Function,
    TextPart,
    Texts,
    ToolResult,
    joined,
    tool_call,
    tool_options,
)

# One client heads its system prompt with this. It differs in each request, and so would defeat the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:( ?\w+=[^;\n]*;)*\s*")


class Thought(Body):
    inert = "signature", "data", "cache_control"
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Body):
    inert = "cache_control", "caller"
    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any] = {}


class Result(Body):
    inert = "cache_control", "is_error"  # its text says so too
    type: Literal["tool_result"]
    tool_use_id: Name
    content: ToolResult = ""


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Annotated[TextPart | Thought | ToolUse | Result, Field(discriminator="type")]]

    def messages(self) -> Iterator[dict[str, Any]]:
        """The results of tools come first, since they answer the turn before."""
        parts = [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for result in (part for part in parts if isinstance(part, Result)):
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": joined(result.content)}
        more = {
            "reasoning_content": "".join(part.thinking for part in parts if isinstance(part, Thought)),
            "tool_calls": [tool_call(part.id, part.name, part.input) for part in parts if isinstance(part, ToolUse)],
        }
        if (texts := [part for part in parts if isinstance(part, TextPart)]) or any(more.values()):
            yield {"role": self.role, "content": joined(texts)} | {key: each for key, each in more.items() if each}


class Tool(Function):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's side
    parameters: dict[str, Any] = Field(default={}, alias="input_schema")


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    inert = ("display",)
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: int | None = None


class OutputConfig(Body):
    effort: Name | None = None
    format: AnswerFormat = AnswerFormat()


class Messages(Conversing):
    messages: list[Turn] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Texts = ""
    tools: list[Tool] = Field(default=[], max_length=MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    n: Literal[1] = 1

    def conversation(self, service: Service) -> list[dict[str, Any]]:
        system = _BILLING.sub("", joined(self.system))
        turns = [message for turn in self.messages for message in turn.messages()]
        return [{"role": "system", "content": system}, *turns] if system else turns

    def own_options(self) -> dict[str, Any]:
        choice = self.tool_choice
        own = tool_options(self.tools, choice.type.replace("any", "required"), choice.name) | {
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "reasoning": {"enabled": "on", "disabled": "off"}.get(self.thinking.type),
            "reasoning_budget": self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
            "json_schema": self.output_config.format.demanded,
        }
        return super().own_options() | {name: value for name, value in own.items() if value is not None}


class MessagesAnswer(Blocks[Messages]):
    @cached_property
    def _head(self) -> Json:
        return {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model_name}

    def whole(self) -> Json:
        self.fill()
        content = [_content(block, block.text) for block in self.blocks]
        readings = self.readings(self.jobs[0], self.jobs[0].written)
        return self._head | {"content": content, "usage": self._usage()} | self._stop() | readings

    def opening(self) -> Iterator[Json]:
        begun: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield {"type": "message_start", "message": self._head | begun}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def grown(self, block: Block, piece: str) -> Json:
        kind, key = {"thought": ("thinking", "thinking"), "text": ("text", "text")}.get(
            block.kind, ("input_json", "partial_json")
        )
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", key: piece}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            signature = {"type": "signature_delta", "signature": ""}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterator[Json]:
        readings = self.readings(self.jobs[0], self.jobs[0].written)
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()} | readings
        yield {"type": "message_stop"}

    def _stop(self) -> Json:
        job = self.jobs[0]
        asked = job.stop_text if job.stop_text in self.body.stop else None
        reason = {"stop": "stop_sequence" if asked else "end_turn", "length": "max_tokens", "alarm": "refusal"}
        return {"stop_reason": "tool_use" if job.reply().tool_calls else reason[job.finish], "stop_sequence": asked}

    def _usage(self) -> Json:
        prompt, cached, written = self.usage()
        return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": written}


def _content(block: Block, text: str) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": json.loads(text or "{}")}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
