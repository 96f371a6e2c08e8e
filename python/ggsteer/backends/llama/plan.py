"""Rules, turned into the tap's terms and a strength for each token."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from ggsteer_convert import Array

from ...core.operators import OPERATORS
from ...core.replies import ReplyPart
from ...core.steering import ALWAYS, Gate, Reading, Rule, Shift, unit
from . import _tap
from .batch import ScaledTerms

type Rules = Sequence[Rule | Shift]

# Equal terms are one object, so comparing terms tells whether a cached token was steered the same way.
_terms: WeakValueDictionary[object, _tap.Term] = WeakValueDictionary()


def projection_of(reading: Reading) -> _tap.Projection:
    return _tap.Projection(reading.layer, reading.direction, reading.bias)


def _term(rule: Rule, layers: list[int], gate: Gate | None = None) -> _tap.Term:
    edit = OPERATORS[rule.operator].edit
    bounds = tuple(map(rule.bounds, layers))
    projection = condition = None
    if gate:
        reading, sign = gate.reading, -1.0 if gate.below else 1.0
        direction, bias = sign * reading.direction, sign * (reading.bias - gate.threshold)
        projection, condition = (
            _tap.Projection(reading.layer, direction, bias),
            (reading.layer, direction.tobytes(), bias),
        )
    operator = _tap.Operator[edit]
    key = (rule.vector.digest, tuple(layers), operator, bounds, rule.keep_norm, condition)
    term = _terms.get(key)
    if term is None:
        directions = rule.vector.directions
        edits = {
            layer: (unit(directions[layer]) if edit == "confine" else directions[layer], *bound)
            for layer, bound in zip(layers, bounds, strict=True)
        }
        term = _terms[key] = _tap.Term(operator, edits, rule.keep_norm, projection)
    return term


class _Part:
    """One rule of one sequence."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.timing = rule.timing
        layers = rule.vector.layers
        self.whole = _term(rule, layers)
        self.gate_open: bool | None = None  # not read yet
        if rule.gate:
            shallow = [layer for layer in layers if layer < rule.gate.reading.layer]
            self.shallow = _term(rule, shallow)
            self.gated = _term(rule, layers[len(shallow) :], rule.gate)

    def terms(self, step: int, part: ReplyPart | None, factor: float) -> ScaledTerms:
        strength = self.rule.strength * factor * self.timing.factor(step, part)
        gate = self.rule.gate
        if gate is None or (gate.latch and self.gate_open):
            return ((self.whole, strength),) if strength else ()
        if gate.latch and (step < 0 or self.gate_open is False):
            return ()
        return ((self.gated, strength), (self.shallow, strength)) if self.gate_open else ((self.gated, strength),)


class Plan:
    """The steering of one sequence."""

    def __init__(self, steering: Rules) -> None:
        rules = [part for part in steering if isinstance(part, Rule)]
        self._shifts = [part for part in steering if isinstance(part, Shift)]
        self._parts = [_Part(rule) for rule in rules]
        self.factor = 1.0  # multiplies every strength
        self.is_gated = any(rule.gate for rule in rules)
        self._is_constant = not self.is_gated and all(rule.timing == ALWAYS for rule in rules)

    def terms(self, steps: range, writing: ReplyPart | None = "answer") -> list[ScaledTerms]:
        if self._is_constant and len(steps) > 1:
            return self.terms(steps[:1]) * len(steps)
        return [
            tuple(term for part in self._parts for term in part.terms(step, writing, self.factor)) for step in steps
        ]

    def shift(self, logits: Array) -> None:
        for shift in self._shifts:
            shift.apply(logits, self.factor)

    def observe(self, terms: ScaledTerms, open_gates: list[bool]) -> None:
        """Takes note of what the gates read at the newest token."""
        read = {term: is_open for (term, _), is_open in zip(terms, open_gates, strict=True)}
        for part in self._parts:
            if part.rule.gate and part.gated in read and not (part.rule.gate.latch and part.gate_open is not None):
                part.gate_open = read[part.gated]
