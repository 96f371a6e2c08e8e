"""Steering written as text, as `--steer` takes it: NAME_OR_PATH[:STRENGTH][:OPTION]..."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ggsteer_convert.files import user_path

from .. import cache
from ..backend import Backend
from ..errors import Error, is_installed
from ..progress import note
from ..steering import Gate, Reading, Rule, When
from ..vector import Vector, parse_layers
from . import recipes
from .recipes import Recipe

OPTIONS = (
    "remove, clamp=V, cap=V, floor=V, piecewise, keep-norm, prompt, reply, first=N, ramp=N, fade=N, "
    "layers=A-B, layer=N, if=VECTOR[@LAYER]>T (or <T), latch"
)
_FLAGS = ("remove", "piecewise", "keep-norm", "prompt", "reply", "latch")
_VALUED = ("clamp", "cap", "floor", "first", "ramp", "fade", "layers", "layer")
_NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|\.\d+|nan|inf(?:inity)?)"
_SUFFIX = re.compile(
    rf":(?:(?P<strength>{_NUMBER})|(?P<flag>{'|'.join(_FLAGS)})|(?P<name>{'|'.join(_VALUED)})=(?P<value>[^:]*)"
    rf"|if=(?P<gate>.+)(?P<side>[<>])(?P<threshold>{_NUMBER}))$",
    re.IGNORECASE,
)


def rule(spec: str, model: Backend) -> Rule:
    """For example "pirate", "happy.gguf:-0.5" or "dogs:1.2:reply:layers=10-20"."""
    source, options = _split(spec)
    operators = [name for name in ("remove", "clamp", "cap", "floor", "piecewise") if name in options]
    times = [name for name in ("prompt", "reply", "first", "ramp", "fade") if name in options]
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

    vector = find_vector(source, model, number("layer", int) if "layer" in options else None)
    if "layers" in options:
        vector = vector.only(parse_layers(options["layers"]))
    settings: dict[str, Any] = {"keep_norm": "keep-norm" in options, "operator": vector.facts.operator or "add"}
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
        gauge, side, threshold = options["if"]
        settings["gate"] = Gate(reading(gauge, model), float(threshold), below=side == "<", latch="latch" in options)
    result = Rule(vector, number("strength") if "strength" in options else 1.0, **settings)
    model.shape.check_rule(result)
    return result


def source_of(spec: str) -> str:
    """The name or path, without the strength and the options."""
    return _split(spec)[0]


def reading(spec: str, model: Backend) -> Reading:
    """VECTOR[@LAYER]: the projection onto its direction there."""
    match = re.fullmatch(r"(.+)@(\d{1,4})", spec)
    source, layer = (match[1], int(match[2])) if match and not Path(spec).is_file() else (spec, None)
    vector = find_vector(source, model)
    model.shape.check(vector)
    return Reading.along(vector, layer)


def find_vector(source: str, model: Backend, layer: int | None = None) -> Vector:
    """A file, or a recipe: its bundled vector if there is one for this model, else one that is trained once."""
    path = user_path(source)
    in_library = not path.is_file() and source.casefold() in recipes.library()
    if not in_library and path.suffix.lower() != ".toml":
        if not path.exists() and re.search(r"..:[^\\/]*$", source):
            raise Error(f"{source!r} is not a file, nor a vector with a strength and options ({OPTIONS}).")
        if not path.exists() and not path.suffix:
            raise Error(f"{source!r} is neither a file nor in the library: {', '.join(recipes.library())}.")
        return Vector.load(path, layer, model.shape.blocks)
    for file in recipes.bundled(source.casefold()) if in_library else []:
        vector = Vector.load(file)
        if vector.facts.model_id == model.shape.identity:
            return vector

    recipe = Recipe.load(source if in_library else path)
    key = hashlib.sha256(repr((recipe, model.shape.identity, model.shape, is_installed("train"))).encode()).hexdigest()[
        :16
    ]
    trained = cache.path("vectors", f"{path.stem.casefold()}-{key}.gguf")

    def make() -> None:
        from .trainer import train

        note(f"Training {path.stem} for {model.shape.name}, once.")
        train(model, recipe).save(trained)

    return Vector.load(cache.made(trained, make))


def _split(spec: str) -> tuple[str, dict[str, Any]]:
    """Options come off the end, so a path may hold colons."""
    options: dict[str, Any] = {}
    while not user_path(spec).is_file() and (match := _SUFFIX.search(spec)):
        value: Any
        if match["gate"]:
            name, value = "if", match.group("gate", "side", "threshold")
        else:
            name, value = (match["flag"] or match["name"] or "strength").lower(), match["strength"] or match["value"]
        if name in options:
            raise Error(f"{spec!r} gives {name} twice.")
        options[name], spec = value, spec[: match.start()]
    return spec, options
