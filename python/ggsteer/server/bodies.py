"""What the server's own requests may hold, and reading a body. Any other field is refused by name."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from starlette.requests import ClientDisconnect

from ..core.operators import OPERATORS
from ..core.steering import NamedTime
from .faults import Refusal

MOST_BYTES = 2**21
MOST_RULES = 32
Name = Annotated[str, Field(max_length=400)]
Layers = Annotated[list[int], Field(min_length=1, max_length=1024)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    inert: ClassVar[Collection[str]] = ()  # fields that are accepted, and change nothing

    @model_validator(mode="before")
    @classmethod
    def _without_the_inert(cls, fields: Any, info: ValidationInfo) -> Any:
        """The context has the fields, and the types of tools and of parts, that the server was told to ignore."""
        if not isinstance(fields, dict):
            return fields
        ignored = info.context or ()

        def kept(value: Any) -> Any:
            if not ignored or not isinstance(value, list):
                return value
            return [each for each in value if not isinstance(each, dict) or str(each.get("type")) not in ignored]

        unwanted = {*cls.inert, *ignored}
        return {name: kept(value) for name, value in fields.items() if value is not None and name not in unwanted}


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


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


OneOrMore = BeforeValidator(_listed)
Steering = Annotated[list[PartBody], Field(max_length=MOST_RULES), OneOrMore]


class Steered(Body):
    model: Name = ""
    steer: Steering | None = None


class MonitorBody(Body):
    probe: Name
    threshold: float | None = None  # by default, set for `false_alarms`
    false_alarms: float | None = Field(default=None, ge=0.01, le=0.5)
    stop: bool = False


class Looking(Steered):
    text: str
    chat: bool = False
    last: int = Field(default=24, ge=1, le=64)
    stop: int | None = Field(default=None, ge=1)  # only so many of the text's tokens are read


class NewDial(Body):
    sentence: str | None = None
    against: str | None = None
    recipe: Name | None = None
    name: Name | None = None
    effort: float = Field(default=1.0, ge=0.1, le=4)


class NewName(Body):
    name: Name


class Markdown(Body):
    texts: list[str] = Field(max_length=4096)


async def parse[Parsed: Body](request: Request, kind: type[Parsed], ignored: Collection[str] = ()) -> Parsed:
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
        return kind.model_validate_json(body, context=ignored)
    except ClientDisconnect as fault:
        raise Refusal(400, "The request ended early.") from fault
    except ValidationError as fault:
        raise _refusal(fault) from fault


def _refusal(fault: ValidationError) -> Refusal:
    first = max(fault.errors(), key=lambda error: len(error["loc"]))  # of a union, the branch that got furthest
    place = ".".join(str(step) for step in first["loc"] if "[" not in str(step) and step != "numbers")[:200]
    reason = first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        reason = "this server does not support it"
    elif first["type"] == "union_tag_invalid":
        reason = f"this server does not support {first['ctx']['tag']!r:.60} here"
    return Refusal(400, f"{place or 'The body'}: {reason}.", place.partition(".")[0] or None)
