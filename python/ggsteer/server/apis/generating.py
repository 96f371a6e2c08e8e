"""The fields that every request for a reply may have, whichever API it is in."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import llama_cpp
import numpy as np
from pydantic import Field, StrictBool, ValidationInfo, field_validator, model_validator

from ...core.prompts import Prompt, Tokens
from ...core.sampling import NUMBERS, Sampling, checked
from ...core.steering import Shift
from ...model import Model
from ..bodies import Body, MonitorBody, Name, OneOrMore, Steered
from ..fields import understood
from ..service import Service

MOST_CHOICES = 16
_BANNED = -1e4  # a logit's change
_WHOLE_CONTEXT = "repeat_last_n", "dry_penalty_last_n"  # what −1 means to these
_UNSET = {"max_tokens": [-1], "seed": [-1, llama_cpp.LLAMA_DEFAULT_SEED]}
_AS_GIVEN = {"grammar", "json_schema", "dry_sequence_breakers", "cache_prompt", "post_sampling_probs"}

Text = Annotated[str, Field(max_length=200)]
Bias = StrictBool | Annotated[float, Field(ge=-100, le=100)]  # false bans a token, and 0 leaves it alone


class StreamOptions(Body):
    inert = "include_obfuscation", "continuous_usage_stats"
    include_usage: bool = False


class Generating(Steered):
    is_raw: ClassVar[bool] = False  # its prompts get no chat template

    watch: Annotated[list[Name | MonitorBody], Field(max_length=32), OneOrMore] = []
    numbers: dict[str, int | float] = {}  # the samplers' own, which are fields like the others in a request
    max_tokens: int | None = Field(default=None, ge=-1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[Text], Field(max_length=256), OneOrMore] = []
    samplers: list[Text] | None = Field(default=None, max_length=32)
    dry_sequence_breakers: list[Text] | None = Field(default=None, max_length=64)
    logit_bias: dict[str, Bias] | list[tuple[int | str, Bias]] = []
    ignore_eos: bool = False
    grammar: str | None = Field(default=None, max_length=2**16)
    json_schema: dict[str, Any] | None = None
    cache_prompt: bool = True
    post_sampling_probs: bool = False
    n: int = Field(default=1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    timings_per_token: bool = False
    return_progress: bool = False
    verbose: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _understood(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        if isinstance(extra := given.get("extra_params"), dict):  # llama-server's place for its own fields
            given = given | extra | {"extra_params": None}
        fields = understood(given, cls.model_fields, info.context or ())
        numbers = {name: fields.pop(name) for name in NUMBERS if name in fields}
        whole = {name: int(value) for name, value in numbers.items() if isinstance(value, float) and value.is_integer()}
        return fields | {"numbers": numbers | whole}

    @field_validator("samplers", mode="before")
    @classmethod
    def _by_todays_names(cls, names: Any) -> Any:
        """Clients still list one that llama.cpp has dropped, and one under its old name too."""
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return names.split(";") if isinstance(names, str) else names
        return list(dict.fromkeys(name.replace("typical_p", "typ_p") for name in names if name != "tfs_z"))

    @abstractmethod
    def prompts(self, service: Service) -> Sequence[Prompt | Tokens]: ...

    def options(self, service: Service) -> Sampling:
        options: dict[str, Any] = {"max_tokens": None, **service.settings.sampling, **self.numbers}
        options |= {name: value for name, value in self.own_options().items() if value not in (None, "", [])}
        options |= {name: None for name, unset in _UNSET.items() if options.get(name) in unset}
        options |= {name: service.model.context_length for name in _WHOLE_CONTEXT if options.get(name) == -1}
        if options.get("top_k") == -1:
            options["top_k"] = 0
        if options.get("json_schema") == {}:
            options["json_schema"] = {"type": "object"}
        return checked(options)

    def own_options(self) -> dict[str, Any]:
        """Under the library's names. Where one is empty, the server's holds."""
        options = self.model_dump(include=_AS_GIVEN | {"max_tokens", "seed", "samplers"})
        return options | {"stop": list(filter(None, self.stop)), "ignore_end": self.ignore_eos}

    def biases(self, model: Model) -> dict[int, float | None]:
        """By token. None bans it."""
        pairs: list[tuple[int | str, Any]]
        if isinstance(self.logit_bias, dict):
            pairs = [(int(key) if key.isdecimal() and len(key) < 10 else key, b) for key, b in self.logit_bias.items()]
        else:
            pairs = self.logit_bias
        tokenizer = model.tokenizer
        return {
            token: None if bias is False else bias
            for key, bias in pairs
            for token in (tokenizer.encode([key]) if isinstance(key, int) else tokenizer.encode_part(key))
        }

    def shifts(self, model: Model) -> list[Shift]:
        if not (biases := self.biases(model)):
            return []
        changes = np.zeros(model.weights.vocabulary_size, np.float32)
        changes[list(biases)] = [_BANNED if bias is None else bias for bias in biases.values()]
        return [Shift(changes)]
