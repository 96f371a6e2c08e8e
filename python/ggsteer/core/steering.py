"""Rules for applying a vector: the operator, the strength, when, and on what condition."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np

from ggsteer_convert import Array

from .errors import Error, finite
from .operators import OPERATORS
from .replies import ReplyPart
from .vector import Metadata, Vector, spell_layers


@dataclass(frozen=True)
class When:
    """The steps that a rule acts on. Step 0 is the prompt's last token, which yields the reply's first."""

    start: float = -math.inf
    stop: float = math.inf
    ramp_steps: int = 0
    ramp_from: float = 1.0
    ramp_to: float = 1.0
    part: ReplyPart | None = None  # only the steps that write this part of the reply

    @classmethod
    def first(cls, tokens: int) -> When:
        """A `When` that acts only on the first `tokens` of the reply."""
        return cls(0, _count(tokens))

    @classmethod
    def ramp(cls, tokens: int, start: float = 0.0, end: float = 1.0) -> When:
        """A `When` that goes from `start` times the strength in the prompt to `end` times it `tokens` into the
        reply."""
        return cls(ramp_steps=_count(tokens), ramp_from=finite(start, "A ramp"), ramp_to=finite(end, "A ramp"))

    def factor(self, step: int, part: ReplyPart | None = "answer") -> float:
        """What a rule's strength is multiplied by at this step, which writes that `part` of the reply."""
        if not self.start <= step < self.stop or self.part not in (None, part):
            return 0.0
        if step >= self.ramp_steps:
            return self.ramp_to
        return self.ramp_from + (self.ramp_to - self.ramp_from) * max(step, 0) / (self.ramp_steps or 1)


NamedTime = Literal["always", "prompt", "reply", "thinking", "answer"]
ALWAYS = When()
_NAMED_TIMES = {"always": ALWAYS, "prompt": When(stop=1), "reply": When(start=0)}
_NAMED_TIMES |= {part: When(start=0, part=part) for part in get_args(ReplyPart)}


@dataclass(frozen=True, eq=False)
class Reading:
    """A number read from one layer at each token: `hidden @ direction + bias`."""

    layer: int
    direction: Array
    bias: float = 0.0
    metadata: Metadata = field(default=Metadata(), kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "direction", Vector({self.layer: self.direction}).directions[self.layer])
        finite(self.bias, "A reading's bias")

    @classmethod
    def along(cls, vector: Vector, layer: int | None = None) -> Reading:
        """The projection onto the vector's unit direction at `layer`, by default its middle one."""
        layer = vector.layers[len(vector.layers) // 2] if layer is None else layer
        if layer not in vector.directions:
            raise Error(f"The vector has no layer {layer}, only {spell_layers(vector.layers)}.")
        return cls(layer, unit(vector.directions[layer]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Monitor(Reading):
    """A reading that raises an alarm once its mean over the last `window` tokens passes `threshold`."""

    threshold: float = 0.0
    window: int = 8
    stop: bool = False  # the alarm also ends the reply

    def __post_init__(self) -> None:
        super().__post_init__()
        finite(self.threshold, "A monitor's threshold")
        _count(self.window)

    def level(self, readings: Sequence[float], ended: bool) -> float:
        """The mean of the last `window` of a reply's `readings`, or −inf while there are too few and it has not
        `ended`."""
        recent = readings[-self.window :]
        return sum(recent) / len(recent) if len(recent) == self.window or (ended and recent) else -math.inf


@dataclass(frozen=True)
class Gate:
    """Lets a rule act only while a reading is above, or below, a threshold.

    The reading's layer and deeper ones obey it on the same token. Shallower ones have already run by then, so they
    follow one token later, and not in the prompt. With `latch`, the prompt's last token decides for the whole reply.
    """

    reading: Reading
    threshold: float = 0.0
    _: KW_ONLY
    below: bool = False
    latch: bool = False

    def __post_init__(self) -> None:
        finite(self.threshold, "A gate's threshold")


@dataclass(frozen=True)
class Rule:
    """A `vector` and how to apply it, for `steer=`.

    `strength` scales it. `operator` is "add", "remove", "clamp", "cap", "floor" or "piecewise", and `value` is the
    projection that clamp, cap and floor hold. `keep_norm` restores each activation's length afterwards. `when` chooses
    the tokens, and `gate` makes the rule depend on a reading.
    """

    vector: Vector
    strength: float = 1.0
    _: KW_ONLY
    operator: str = ""  # by default the vector's own, which is nearly always "add"
    value: float | Mapping[int, float] = 0.0  # for clamp, cap and floor: one for all layers, or one for each
    keep_norm: bool = False
    when: When | NamedTime = "always"
    gate: Gate | None = None

    __array_ufunc__ = None  # so that a NumPy scalar times a rule is a rule

    def __post_init__(self) -> None:
        if not isinstance(self.vector, Vector):
            raise Error(f"A rule needs a Vector, not {self.vector!r}.")
        finite(self.strength, "A strength")
        object.__setattr__(self, "operator", self.operator or self.vector.metadata.operator or "add")
        if self.operator not in OPERATORS:
            raise Error(f"There is no operator {self.operator!r}; there are {', '.join(OPERATORS)}.")
        if not isinstance(self.when, When) and self.when not in _NAMED_TIMES:
            raise Error(f"`when` is a When or one of {', '.join(_NAMED_TIMES)}, not {self.when!r}.")
        for layer in self.vector.layers if isinstance(self.value, Mapping) else self.vector.layers[:1]:
            self.bounds(layer)

    @property
    def timing(self) -> When:
        """`when` as a `When`, even if it was given by name."""
        return self.when if isinstance(self.when, When) else _NAMED_TIMES[self.when]

    @property
    def is_plain(self) -> bool:
        """Whether it adds one fixed vector everywhere, as stock llama.cpp can."""
        return self.operator == "add" and self.timing == ALWAYS and not self.keep_norm and self.gate is None

    @property
    def is_in_range(self) -> bool:
        """False if it adds more or less than calibration saw stay fluent."""
        lowest, highest = self.vector.metadata.usable_range or (-math.inf, math.inf)
        return self.operator != "add" or lowest - 1e-6 <= self.strength <= highest + 1e-6

    def as_vector(self) -> Vector:
        """A vector with the strength folded in. Only a rule that adds at every token has one."""
        if not self.is_plain:
            raise Error("A rule with an operator, a time or a gate is no plain vector. Combine such rules in a list.")
        return (self.vector.described(operator=None) if self.vector.metadata.operator else self.vector) * self.strength

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `as_vector()` to `path`."""
        self.as_vector().save(path)

    def __mul__(self, factor: float) -> Rule:
        return replace(self, strength=self.strength * finite(factor, "A strength"))

    __rmul__ = __mul__

    def __neg__(self) -> Rule:
        return self * -1

    def __add__(self, other: Rule | Vector) -> Vector:
        return (other.as_vector() if isinstance(other, Rule) else other) + self.as_vector()

    __radd__ = __add__

    def __sub__(self, other: Rule | Vector) -> Vector:
        return self + -other

    def bounds(self, layer: int) -> tuple[float, float]:
        """The lowest and highest projection that its operator allows at this layer."""
        operator = OPERATORS[self.operator]
        value = self.value.get(layer) if isinstance(self.value, Mapping) else self.value
        return operator.bounds(finite(value, f"The value for layer {layer}") if operator.takes_value else 0.0)


@dataclass(frozen=True)
class Contrast:
    """Steering worked out for each prompt, from a positive and a negative version of it.

    Each version is a text with `{prompt}` where the prompt goes; without that, the text follows the prompt.
    """

    positive: str
    negative: str
    strength: float = 0.2
    _: KW_ONLY
    layers: Sequence[int] | None = None  # every second one by default
    last: int = 8  # how many of the prompt's last tokens get their own difference

    def __post_init__(self) -> None:
        finite(self.strength, "A strength")
        _count(self.last)

    def versions(self, prompt: str) -> list[str]:
        """The positive and the negative version of `prompt`."""
        sides = (self.positive, self.negative)
        return [side.replace("{prompt}", prompt) if "{prompt}" in side else f"{prompt} {side}" for side in sides]


@dataclass(frozen=True, eq=False)
class Shift:
    """Steering after the final norm. From there on the model is linear, so it is a fixed change to each logit."""

    logits: Array
    strength: float = 1.0
    cap: float | None = None  # the model's soft cap on its logits, before which the change is made

    def __post_init__(self) -> None:
        finite(self.strength, "A strength")

    def apply(self, logits: Array, factor: float) -> None:
        """Changes one step's `logits` in place, by `factor` times the strength."""
        change = self.strength * factor * self.logits
        if self.cap:
            uncapped = np.arctanh(np.clip(logits / self.cap, -1 + 1e-6, 1 - 1e-6))
            logits[:] = self.cap * np.tanh(uncapped + change / self.cap)
        else:
            logits += change


Part = Rule | Contrast | Shift
type Steer = str | Vector | Part | Iterable[Steer] | Mapping[Any, float] | None


def flatten(steer: Steer, look_up: Callable[[str], Part] | None = None) -> list[Part]:
    if steer is None:
        return []
    if isinstance(steer, str) and look_up:
        return [look_up(steer)]
    if isinstance(steer, Vector):
        return [Rule(steer)]
    if isinstance(steer, Part):
        return [steer]
    if isinstance(steer, Mapping):
        return [part for each, strength in steer.items() for part in scaled(flatten(each, look_up), strength)]
    if isinstance(steer, str | bytes) or not isinstance(steer, Iterable):
        raise Error(f"Steer with a Vector, a Rule or a list of them, not {steer!r}. `ggsteer.rule` looks up names.")
    return [rule for part in steer for rule in flatten(part, look_up)]


def scaled(steer: Steer, factor: float) -> list[Part]:
    return [replace(rule, strength=rule.strength * finite(factor, "A strength")) for rule in flatten(steer)]


def unit(direction: Array) -> Array:
    """Along the last axis. Zero stays zero."""
    norm = np.linalg.norm(direction, axis=-1, keepdims=True)
    return direction / np.where(norm > 0, norm, 1)


def _count(tokens: int) -> int:
    if not isinstance(tokens, int) or not 1 <= tokens <= 2**24:
        raise Error(f"A number of tokens must be a whole number from 1 to {2**24:,}, not {tokens!r:.40}.")
    return tokens
