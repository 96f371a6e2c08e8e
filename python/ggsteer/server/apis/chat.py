"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ...core.replies import Token
from .. import translation
from ..bodies import Body, Name, Steering
from ..service import Service
from .answer import CallPiece, Json, text_of
from .choices import Choices, finish_reason
from .conversing import (
    MOST_MESSAGES,
    MOST_TOOLS,
    AnswerFormat,
    Conversing,
    Function,
    ToolResult,
    joined,
    tool_call,
    tool_options,
)


class Tool(Body):
    inert = ("cache_control",)
    type: Literal["function"]
    function: Function


class Called(Body):
    inert = ("parsed_arguments",)
    name: Name
    arguments: str | dict[str, Any] = ""


class Call(Body):
    inert = "index", "type"
    id: Name = ""
    function: Called


class Message(Body):
    inert = "annotations", "refusal", "parsed", "cache_control", "provider_specific_fields", "reasoning_details"
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: ToolResult | None = None
    name: Name = ""
    reasoning_content: str = Field(default="", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[Call] = []
    tool_call_id: Name = ""
    steer: Steering | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("a message needs content")
        return self

    def plain(self, service: Service) -> dict[str, Any]:
        message = {"role": "system" if self.role == "developer" else self.role, "content": joined(self.content or "")}
        more = self.model_dump(include={"name", "reasoning_content", "tool_call_id"})
        more["tool_calls"] = [
            tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls
        ]
        steer = {} if self.steer is None else {"steer": translation.parts(self.steer, service.catalogue)}
        return message | {key: value for key, value in more.items() if value} | steer


class Chat(Conversing):
    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: list[Annotated[Tool, Field(discriminator="type")]] = Field(default=[], max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "required", "none"] | Tool = "auto"
    response_format: AnswerFormat = AnswerFormat()
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=100)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False  # which a last assistant turn means anyway
    echo: bool = False  # the reply begins with the turn that it continues

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if self.continue_final_message and (self.add_generation_prompt or not self.continued):
            raise ValueError("continue_final_message needs a last assistant turn, and no add_generation_prompt")
        if self.continued and self.messages[-2].role == "assistant":
            raise ValueError("messages end with two assistant turns, so it is unclear what to continue")
        return self

    @property
    def continued(self) -> Message | None:
        last = self.messages[-1]
        is_open = len(self.messages) > 1 and not last.tool_calls and not self.add_generation_prompt
        return last if last.role == "assistant" and is_open else None

    def conversation(self, service: Service) -> list[dict[str, Any]]:
        return [message.plain(service) for message in self.messages]

    def own_options(self) -> dict[str, Any]:
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        options = super().own_options()
        options |= tool_options(functions, str(choice), choice.function.name if isinstance(choice, Tool) else None)
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        options["add_generation_prompt"] = self.add_generation_prompt
        if (schema := self.response_format.demanded) is not None:
            options["json_schema"] = schema or self.json_schema or {}
        return options


class ChatAnswer(Choices[Chat]):
    id_prefix = "chatcmpl-"
    kinds = "chat.completion", "chat.completion.chunk"

    def whole(self) -> Json:
        choices = []
        for index, job in enumerate(self.jobs):
            reply = job.reply()
            message = reply.message
            for key, begun in self._echoed().items():
                message[key] = begun + message.get(key, "")
            choice = {"index": index, "finish_reason": finish_reason(job), "message": message}
            choices.append(choice | {"logprobs": self._logprobs(reply.tokens)} | self.readings(job, reply.tokens))
        return self.listing(choices)

    def opening(self) -> Iterator[Json]:
        for index in range(len(self.jobs)):
            yield self.chunk(index, delta={"role": "assistant", "content": None} | self._echoed())

    def progressing(self, index: int) -> Iterator[Json]:
        yield self.chunk(index, delta={})

    def writing(self, index: int, tokens: Sequence[Token], calls: Sequence[CallPiece]) -> Iterator[Json]:
        parts = {"reasoning_content": "".join(token.reasoning for token in tokens), "content": text_of(tokens)}
        delta = {key: part for key, part in (parts | {"tool_calls": list(map(_call, calls))}).items() if part}
        if delta or self.body.logprobs or self.body.watch:
            readings = self.readings(self.jobs[index], tokens)
            yield self.chunk(index, delta=delta, logprobs=self._logprobs(tokens), **readings)

    def ending(self, index: int) -> Iterator[Json]:
        yield self.last_chunk(index, delta={})

    def _echoed(self) -> dict[str, str]:
        if not self.body.echo or not (begun := self.body.continued):
            return {}
        parts = {"reasoning_content": begun.reasoning_content, "content": joined(begun.content or "")}
        return {key: text for key, text in parts.items() if text}

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        return {"content": list(map(self.rated, tokens))} if self.body.logprobs else None


def _call(piece: CallPiece) -> Json:
    if not piece.is_first:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.call.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.call.id, "type": "function", "function": function}
