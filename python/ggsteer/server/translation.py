"""From a request's fields to the library's rules and readings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from ..core.steering import Contrast, Gate, Monitor, Part, Reading, Rule, When
from ..library import recipes, specs
from .bodies import MOST_RULES, ContrastBody, MonitorBody, RuleBody, Steered
from .catalogue import Catalogue
from .faults import Refusal
from .service import Service


def split_at_plus(text: str) -> list[str]:
    return re.split(r"(?<![:=<>])(?<!\de)\+", text)  # but not the sign of a number


def model_name(asked: str, service: Service) -> tuple[str, list[str]]:
    """The model or preset that is meant, and the dials after it. A client's name for another model means this one."""
    for name in sorted(service.steering_by_name, key=len, reverse=True):  # which may hold a plus itself
        if asked.casefold() == name or asked.casefold().startswith(f"{name}+"):
            return asked[: len(name)], split_at_plus(asked[len(name) :])[1:]
    base, *dials = split_at_plus(asked)
    named = base.partition(":")[0].casefold()
    if named in service.catalogue.vectors or named in recipes.files():
        return service.name, [base, *dials]
    offered = {name.casefold(): name for name in [*service.settings.presets, *service.catalogue.vectors]}
    if close := get_close_matches(named, offered, 1, 0.8):
        message = f"There is no model {base!r}. Did you mean {offered[close[0]]!r}?"
        raise Refusal(404, message, "model", "model_not_found")
    return service.name, dials


def steering(body: Steered, service: Service) -> list[Part]:
    base, named = model_name(body.model, service)
    asked = [*named, *(body.steer or ())]
    if len(asked) > MOST_RULES:
        raise Refusal(400, f"A request may have {MOST_RULES} rules at most, in `model` and `steer` together.", "steer")
    preset = service.steering_by_name[base.casefold()]
    if preset is None and not named and body.steer is None:
        return list(service.settings.steer)
    return [*(preset or ()), *parts(asked, service.catalogue)]


def parts(asked: Sequence[str | RuleBody | ContrastBody], catalogue: Catalogue) -> list[Part]:
    return [_part(each, catalogue) for each in asked]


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
