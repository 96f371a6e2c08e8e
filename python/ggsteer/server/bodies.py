"""What requests may hold. Any other field, or a value that cannot be honoured, is refused."""

from typing import Annotated, Any, Literal, Self

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from ..core.operators import OPERATORS
from ..core.steering import NamedTime
from .faults import Refusal

MOST_BYTES = 2**21
MOST_CHOICES = 16
MOST_RULES = 32
Name = Annotated[str, Field(max_length=400)]
Layers = Annotated[list[int], Field(min_length=1, max_length=1024)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class WhenBody(Body):
    start: int | None = None
    stop: int | None = None
    ramp_steps: int = Field(default=0, ge=0, le=2**24)
    ramp_from: float = 1.0
    ramp_to: float = 1.0


class GateBody(Body):
    reading: Name
    threshold: float = 0.0
    below: bool = False
    latch: bool = False


class RuleBody(Body):
    vector: Name
    strength: float = 1.0
    operator: Literal[*OPERATORS] | None = None  # type: ignore[valid-type]
    value: float | dict[int, float] = 0.0
    keep_norm: bool = False
    when: NamedTime | WhenBody = "always"
    gate: GateBody | None = None
    layers: Layers | None = None


class ContrastBody(Body):
    positive: str
    negative: str
    strength: float = 0.2
    layers: Layers | None = None
    last: int = Field(default=8, le=64)  # these tokens of both sides must go in one pass


def _kind(part: Any) -> str:
    return "text" if isinstance(part, str) else "contrast" if isinstance(part, dict) and "positive" in part else "rule"


PartBody = Annotated[
    Annotated[Name, Tag("text")] | Annotated[RuleBody, Tag("rule")] | Annotated[ContrastBody, Tag("contrast")],
    Discriminator(_kind),
]


class Steered(Body):
    model: Name = "default"
    steer: list[PartBody] = Field(default=[], max_length=MOST_RULES)

    @model_validator(mode="before")
    @classmethod
    def _one_is_a_list(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        alone = [name for name in ("steer", "watch", "stop", "prompt") if isinstance(fields.get(name), str | dict)]
        return fields | {name: [fields[name]] for name in alone}


class MonitorBody(Body):
    probe: Name
    threshold: float | None = None  # by default, set for `false_alarms`
    false_alarms: float | None = Field(default=None, ge=0.01, le=0.5)
    stop: bool = False


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    schema_: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()


class Generating(Steered):
    watch: list[Name | MonitorBody] = Field(default=[], max_length=32)
    max_tokens: int | None = Field(default=None, ge=0)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: list[Stop] = Field(default=[], max_length=16)
    ignore_eos: bool = False
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: int = Field(default=1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # asks for nothing


class TextPart(Body):
    type: Literal["text"]
    text: str


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    reasoning_content: str = ""
    annotations: list[Any] = Field(default=[], max_length=0)  # clients send our own messages back with these
    tool_calls: list[Any] = Field(default=[], max_length=0)

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        thought = {"reasoning_content": self.reasoning_content} if self.reasoning_content else {}
        return {"role": "system" if self.role == "developer" else self.role, "content": text, **thought}


class Chat(Generating):
    messages: list[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    tools: list[Any] = Field(default=[], max_length=0)
    tool_choice: Literal["none", "auto"] = "none"
    store: Literal[False] = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        return self


class Completion(Generating):
    prompt: list[str] = Field(min_length=1, max_length=MOST_CHOICES)
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class Looking(Steered):
    text: str
    chat: bool = False
    last: int = Field(default=24, ge=1, le=64)


class NewDial(Body):
    sentence: str | None = None
    against: str | None = None
    recipe: Name | None = None
    name: Name | None = None
    effort: float = Field(default=1.0, ge=0.1, le=4)


async def parse[Parsed: Body](request: Request, kind: type[Parsed]) -> Parsed:
    """Whatever content type the client names, since curl's default is a form's."""
    too_large = Refusal(413, f"A request may have {MOST_BYTES // 2**20} MiB at most.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                raise too_large
        return kind.model_validate_json(body)
    except ClientDisconnect as fault:
        raise Refusal(400, "The request ended early.") from fault
    except ValidationError as fault:
        first = max(fault.errors(), key=lambda error: len(error["loc"]))  # of a union, the branch that got furthest
        place = ".".join(map(str, first["loc"]))[:200]
        reason = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refusal(400, f"{place or 'The body'}: {reason}.", place.partition(".")[0] or None) from fault
