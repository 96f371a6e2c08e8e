"""Steering written as text, as `--steer` takes it: NAME_OR_PATH[:STRENGTH][:OPTION]..."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from ..core.errors import Error
from ..core.operators import OPERATORS
from ..core.steering import Gate, NamedTime, Rule, Shift, When
from ..core.vector import parse_layers
from .lookup import WORDS, Lookup, is_file

_OPERATORS = {name: operator.takes_value for name, operator in OPERATORS.items() if name != "add"}
_TIMES = [name for name in get_args(NamedTime) if name != "always"]
OPTIONS = (
    "".join(f"{name}{'=V' * takes_value}, " for name, takes_value in _OPERATORS.items())
    + f"keep-norm, {', '.join(_TIMES)}, first=N, ramp=N, fade=N, layers=A-B, layer=N, "
    + "if=PROBE_OR_VECTOR[@LAYER]>T (or <T), latch"
)
_FLAGS = (*(name for name in _OPERATORS if not _OPERATORS[name]), "keep-norm", *_TIMES, "latch")
_VALUED = (*filter(_OPERATORS.get, _OPERATORS), "first", "ramp", "fade", "layers", "layer")
NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan|inf(?:inity)?)"
_SUFFIX = re.compile(
    rf":(?:(?P<strength>{NUMBER})|(?P<flag>{'|'.join(_FLAGS)})|(?P<name>{'|'.join(_VALUED)})=(?P<value>[^:]*)"
    rf"|if=(?P<gate>.+)(?P<side>[<>])(?P<threshold>{NUMBER}))$",
    re.IGNORECASE,
)


def parse(spec: str, lookup: Lookup) -> Rule | Shift:
    source, options = _split(spec, lookup.is_file)
    operators = [name for name in _OPERATORS if name in options]
    times = [name for name in (*_TIMES, "first", "ramp", "fade") if name in options]
    for chosen in (operators, times):
        if len(chosen) > 1:
            raise Error(f"{spec!r} cannot be both {chosen[0]} and {chosen[1]}. Give the vector twice.")
    if "latch" in options and "if" not in options:
        raise Error(f"{spec!r} has latch but no if=.")

    def number(name: str, kind: Any = float) -> Any:
        try:
            return kind(options[name])
        except ValueError as fault:
            raise Error(f"In {spec!r}, {name} needs a {'whole ' * (kind is int)}number.") from fault

    strength = number("strength") if "strength" in options else 1.0
    if source.startswith(WORDS) and not lookup.is_file(source):
        if set(options) - {"strength"}:
            raise Error(f"{spec!r} acts after the last layer, and takes only a strength.")
        return replace(lookup.shift(source.removeprefix(WORDS)), strength=strength)
    if not lookup.is_file(source) and re.search(r"..:[^\\/]*$", source):
        raise Error(f"{source!r} is not a file, nor a vector with a strength and options ({OPTIONS}).")
    vector = lookup.vector(source, number("layer", int) if "layer" in options else None)
    if "layers" in options:
        vector = vector.only(parse_layers(options["layers"]))
    settings: dict[str, Any] = {"keep_norm": "keep-norm" in options}
    for name in operators:
        settings.update(operator=name, value=number(name) if name in _VALUED else 0.0)
    for time in times:
        timed: dict[str, Callable[[int], When]] = {
            "first": When.first,
            "ramp": When.ramp,
            "fade": lambda tokens: When.ramp(tokens, 1.0, 0.0),
        }
        settings["when"] = timed[time](number(time, int)) if time in timed else time
    if "if" in options:
        projection, side, threshold = options["if"]
        settings["gate"] = Gate(
            lookup.reading(projection), float(threshold), below=side == "<", latch="latch" in options
        )
    result = Rule(vector, strength, **settings)
    lookup.model.info.check_rule(result)
    return result


def source_of(spec: str) -> str:
    """The name or path, without the strength and the options."""
    return _split(spec, is_file)[0]


def _split(spec: str, names_a_file: Callable[[str], bool]) -> tuple[str, dict[str, Any]]:
    """Options come off the end, so a path may hold colons."""
    options: dict[str, Any] = {}
    while not names_a_file(spec) and (match := _SUFFIX.search(spec)):
        value: Any
        if match["gate"]:
            name, value = "if", match.group("gate", "side", "threshold")
        else:
            name, value = (match["flag"] or match["name"] or "strength").lower(), match["strength"] or match["value"]
        if name in options:
            raise Error(f"{spec!r} gives {name} twice.")
        options[name], spec = value, spec[: match.start()]
    return spec, options
