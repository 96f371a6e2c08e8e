"""What the three APIs for conversations share: a template's options, tools, and the form of the answer."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from ...core.prompts import Message
from ..bodies import Body, Name
from ..faults import Refusal
from ..service import Service
from .generating import Generating

MOST_MESSAGES = 4096
MOST_TOOLS = 512


class Schema(Body):
    inert = "name", "description", "strict"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class AnswerFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    @property
    def demanded(self) -> dict[str, Any] | None:
        return None if self.type == "text" else (self.json_schema or self).schema_ or {}


class Function(Body):
    inert = "strict", "cache_control", "eager_input_streaming", "input_examples", "output_schema"
    name: Name
    description: str = ""
    parameters: dict[str, Any] = {}
    defer_loading: bool = False  # until a tool's result refers to it

    def as_tool(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function | ({"defer_loading": True} if self.defer_loading else {})}


class Conversing(Generating):
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Name | None = None
    reasoning_budget: int = -1
    parallel_tool_calls: bool = True

    @abstractmethod
    def conversation(self, service: Service) -> list[dict[str, Any]]: ...

    def prompts(self, service: Service) -> list[Sequence[Message]]:
        messages = self.conversation(service)
        service.check_size(sum(len(str(each["content"])) + len(str(each.get("tool_calls"))) for each in messages))
        return [messages]

    def own_options(self) -> dict[str, Any]:
        own = self.model_dump(include={"chat_template_kwargs", "reasoning_effort", "parallel_tool_calls"})
        if isinstance(thinks := self.chat_template_kwargs.get("enable_thinking"), bool):
            own["reasoning"] = "on" if thinks else "off"  # whatever the server was started with
        budget = None if self.reasoning_budget == -1 else self.reasoning_budget
        return super().own_options() | own | {"reasoning_budget": budget}


def tool_options(functions: Sequence[Function], choice: str, only: str | None) -> dict[str, Any]:
    """With `only`, the model has to call that one."""
    if only is not None and not (functions := [each for each in functions if each.name == only]):
        raise Refusal(400, f"tool_choice names {only!r:.80}, which is not among the tools.", "tool_choice")
    if not functions:
        return {}
    return {"tools": [each.as_tool() for each in functions], "tool_choice": choice if only is None else "required"}


def tool_call(identity: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """As an assistant's message holds it."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": text or "{}"}}


class TextPart(Body):
    inert = "cache_control", "citations", "annotations", "logprobs", "parsed", "parsed_output"
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


class ToolReference(Body):
    inert = ("cache_control",)
    type: Literal["tool_reference"]
    name: Name = Field(validation_alias=AliasChoices("name", "tool_name"))


Texts = str | list[Annotated[TextPart, Field(discriminator="type")]]
ToolResult = str | list[Annotated[TextPart | ToolReference, Field(discriminator="type")]]


def joined(content: str | Sequence[TextPart | ToolReference]) -> Any:
    """One text, unless the template has tools to spell out in it."""
    if isinstance(content, str):
        return content
    texts = [part.text for part in content if isinstance(part, TextPart)]
    return "\n".join(texts) if len(texts) == len(content) else [part.model_dump() for part in content]
