"""From a request's fields to the library's rules, readings and sampling options."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.sampling import Sampling, checked
from ..core.steering import Contrast, Gate, Monitor, Part, Reading, Rule, Shift, When
from ..library import specs
from ..model import Model
from .bodies import MOST_RULES, Chat, Completion, ContrastBody, Generating, MonitorBody, RuleBody, Steered
from .catalogue import Catalogue
from .faults import Refusal

_SAME_NAMES = {"temperature", "top_p", "top_k", "min_p", "repeat_penalty", "frequency_penalty", "presence_penalty"}


def steering(body: Steered, model: Model, catalogue: Catalogue) -> list[Part]:
    base, *named = re.split(r"(?<![:=<>])(?<!\de)\+", body.model)  # but not the sign of a number
    if base.casefold() not in ("default", model.info.name.casefold()):
        message = f"There is no model {base!r}. Ask for 'default', or with steering 'default+NAME:STRENGTH'."
        raise Refusal(404, message, "model", "model_not_found")
    if len(named) + len(body.steer) > MOST_RULES:
        raise Refusal(400, f"A request may have {MOST_RULES} rules at most, in `model` and `steer` together.", "steer")
    parts = [_part(part, catalogue) for part in [*named, *body.steer]]
    if isinstance(body, Generating) and body.logit_bias:
        bias = np.zeros(model.weights.vocabulary_size, np.float32)
        for token, change in body.logit_bias.items():
            model.tokenizer.check(token)
            bias[token] = change
        parts.append(Shift(bias))
    return parts


def _part(part: str | RuleBody | ContrastBody, catalogue: Catalogue) -> Part:
    if isinstance(part, str):
        return specs.parse(part, catalogue)
    if isinstance(part, ContrastBody):
        return Contrast(**part.model_dump())
    vector, gate = catalogue.vector(part.vector), part.gate
    return Rule(
        vector.only(part.layers) if part.layers else vector,
        part.strength,
        operator=part.operator or "",
        value=part.value,
        keep_norm=part.keep_norm,
        when=part.when if isinstance(part.when, str) else When(**part.when.model_dump(exclude_none=True)),
        gate=Gate(catalogue.reading(gate.reading), gate.threshold, below=gate.below, latch=gate.latch)
        if gate
        else None,
    )


def reading(entry: str | MonitorBody, catalogue: Catalogue) -> Reading:
    if isinstance(entry, str):
        return catalogue.reading(entry)
    if entry.threshold is None:
        return replace(
            catalogue.monitor(entry.probe, entry.false_alarms and round(entry.false_alarms, 2)), stop=entry.stop
        )
    probe = catalogue.reading(entry.probe)
    return Monitor(probe.layer, probe.direction, probe.bias, threshold=entry.threshold, stop=entry.stop)


def sampling(body: Chat | Completion) -> Sampling:
    options: Any = body.model_dump(include=_SAME_NAMES | {"seed", "stop"}, exclude_none=True)
    options.update(ignore_end=body.ignore_eos, max_tokens=body.max_tokens)
    if isinstance(body, Chat):
        options["logprobs"] = body.top_logprobs if body.logprobs else None
        if body.max_completion_tokens is not None:
            options["max_tokens"] = body.max_completion_tokens
    else:
        options["logprobs"] = body.logprobs
    if options["max_tokens"] is None:
        del options["max_tokens"]
    if body.response_format.type != "text":
        options["json_schema"] = body.response_format.json_schema.schema_
    return checked(options)
