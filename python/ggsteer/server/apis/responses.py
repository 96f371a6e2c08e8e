"""OpenAI's /v1/responses. The server keeps no conversations, so each request holds its whole input."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...core.replies import PartialCall
from ..bodies import Body, Name
from ..metrics import timings
from ..service import Service
from .answer import Json, new_id
from .blocks import Block, Blocks
from .conversing import (
    MOST_MESSAGES,
    MOST_TOOLS,
    AnswerFormat,
    Conversing,
    Function,
    Texts,
    joined,
    tool_call,
    tool_options,
)

_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"thought": "rs_", "text": "msg_", "call": "fc_"}


class Item(Body):
    inert = "id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"


class Said(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class Thought(Item):
    type: Literal["reasoning"]
    content: Texts = ""


class Call(Item):
    type: Literal["function_call"]
    call_id: Name
    name: Name
    namespace: Name = ""
    arguments: str


class Output(Item):
    type: Literal["function_call_output"]
    call_id: Name
    output: Texts


def _typed(item: Any) -> Any:
    return {"type": "message"} | item if isinstance(item, dict) else item


Input = Annotated[Said | Thought | Call | Output, Field(discriminator="type"), BeforeValidator(_typed)]


class Tool(Function):
    type: Literal["function"]


class Namespace(Body):
    inert = ("description",)
    type: Literal["namespace"]
    name: Name
    tools: list[Tool] = Field(max_length=MOST_TOOLS)


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class Reasoning(Body):
    inert = "summary", "generate_summary"
    effort: Name | None = None


class Text(Body):
    format: AnswerFormat = AnswerFormat()
    verbosity: Literal["medium"] = "medium"


class Responses(Conversing):
    input: str | Annotated[list[Input], Field(max_length=MOST_MESSAGES)]
    instructions: str = ""
    tools: list[Annotated[Tool | Namespace, Field(discriminator="type")]] = Field(default=[], max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "required", "none"] | Tool = "auto"
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    n: Literal[1] = 1

    def conversation(self, service: Service) -> list[dict[str, Any]]:
        """Thoughts, texts and calls that follow each other are one turn of the assistant's."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in (
            [Said(type="message", role="user", content=self.input)] if isinstance(self.input, str) else self.input
        ):
            if isinstance(item, Output):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)})
            elif isinstance(item, Said) and item.role == "user":
                messages.append({"role": "user", "content": joined(item.content)})
            else:  # many templates take one system message only, so those are joined too
                role = "system" if isinstance(item, Said) and item.role != "assistant" else "assistant"
                if not messages or messages[-1]["role"] != role:
                    messages.append({"role": role, "content": ""})
                _add(messages[-1], item)
        return messages

    def functions(self) -> dict[str, tuple[str, Tool]]:
        """By the name that the model sees, each with its namespace."""
        groups = (("", [each]) if isinstance(each, Tool) else (each.name, each.tools) for each in self.tools)
        return {_qualified(space, tool.name): (space, tool) for space, tools in groups for tool in tools}

    def own_options(self) -> dict[str, Any]:
        choice = self.tool_choice
        functions = [tool.model_copy(update={"name": name}) for name, (_, tool) in self.functions().items()]
        own = tool_options(functions, str(choice), choice.name if isinstance(choice, Tool) else None)
        own |= {"reasoning_effort": self.reasoning.effort, "json_schema": self.text.format.demanded}
        return super().own_options() | {name: value for name, value in own.items() if value is not None}


def _add(turn: dict[str, Any], item: Said | Thought | Call) -> None:
    if isinstance(item, Call):
        turn.setdefault("tool_calls", []).append(
            tool_call(item.call_id, _qualified(item.namespace, item.name), item.arguments)
        )
    elif text := joined(item.content):
        key = "content" if isinstance(item, Said) else "reasoning_content"
        turn[key] = f"{turn[key]}\n\n{text}" if turn.get(key) else text


class ResponsesAnswer(Blocks[Responses]):
    @cached_property
    def _head(self) -> Json:
        body = self.body
        head = {"id": new_id("resp_"), "object": "response", "created_at": self.created, "model": self.model_name}
        return head | body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}, exclude_none=True)

    @cached_property
    def _numbers(self) -> Iterator[int]:
        return count()

    def whole(self) -> Json:
        self.fill()
        return self._finished()

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._head | {"status": "in_progress", "output": []})
        yield from self.progressing(0)

    def progressing(self, index: int) -> Iterator[Json]:
        yield self._event("in_progress", response=self._head | {"status": "in_progress", "output": []})

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if not block.call:
            yield self._about(block, "content_part.added", part=_part(block))

    def grown(self, block: Block, piece: str) -> Json:
        return self._about(block, f"{_EVENTS[block.kind]}.delta", delta=piece)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.call:
            yield self._about(
                block, f"{_EVENTS['call']}.done", name=self._named(block.call)["name"], arguments=block.text
            )
        else:
            yield self._about(block, f"{_EVENTS[block.kind]}.done", text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def closing(self) -> Iterable[Json]:
        # As llama-server: clients take "response.incomplete" for a failure, and OpenAI's own gives no result after it.
        return [self._event("completed", response=self._finished(), timings=timings(self.jobs[0]))]

    def _finished(self) -> Json:
        job, (prompt, cached, written) = self.jobs[0], self.usage()
        thought = sum(bool(token.reasoning) for token in job.written)
        usage: Json = {"input_tokens": prompt, "output_tokens": written, "total_tokens": prompt + written}
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": thought}
        reason = {"length": "max_output_tokens", "alarm": "content_filter"}.get(job.finish)
        ending = {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
        }
        output = {"output": list(map(self._item, self.blocks)), "usage": usage}
        return self._head | ending | output | self.readings(job, job.written)

    def _item(self, block: Block, is_done: bool = True) -> Json:
        status = "in_progress" if not is_done else "incomplete" if block.is_cut else "completed"
        item: Json = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
        if call := block.call:
            return item | {"type": "function_call", "call_id": call.id, "arguments": block.text} | self._named(call)
        item["content"] = [_part(block)] if is_done else []
        return item | (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )

    def _named(self, call: PartialCall) -> Json:
        namespace, tool = self.body.functions().get(call.name, ("", call))
        return {"name": tool.name} | ({"namespace": namespace} if namespace else {})

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        place: Json = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
        place |= {} if block.call else {"content_index": 0}
        return self._event(kind, **place, **fields) | ({"logprobs": []} if kind.startswith("output_text") else {})


def _part(block: Block) -> Json:
    return {"type": _EVENTS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})
