"""Choosing a vector's layers and scale, so that strength 1 is the strongest that stays fluent and on topic."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile

import numpy as np

from ..backends.interface import Backend
from ..core import progress
from ..core.errors import Error, warn
from ..core.vector import Metadata, Vector, spell_layers
from .conversation import Conversation
from .estimate import Speed
from .material import material
from .recipe import Recipe
from .trials import REPLY_TOKENS, Trial, Trials

_BANDS = [(0.35, 0.75), (0.2, 0.55), (0.55, 0.9)]  # shares of the depth; the first is the default
_STARTING_KL = 0.6  # nats a token, at which an unscaled vector's search begins
_STEP = 1.2
_MOST_STEPS = 12
_USUAL_TRIALS = 6
# Shares of the unsteered model's fluent, or fluent and on-topic, replies.
_FLUENT = 0.6
_ON_TOPIC = 0.4
_WELL = 0.7
_MOST_ADDED_NLL = 1.1  # nats a token
ENDS_AT_SCALE = ("distill", "like")  # methods that need only `confirm`
_FITTED = (*ENDS_AT_SCALE, "quick", "preference")  # methods whose vectors come with layers and a scale
_CONFIRMING = 5, 4  # questions and trials
_LEAST_KL = 0.02
_LEAST_EVIDENCE = 2.0
_ONLY_A_GUESS = "Even unsteered, this model's replies are not fluent, so the scale is only a guess."


def calibrate(
    model: Backend,
    vector: Vector,
    *,
    layers: Iterable[int] | None = None,
    recipe: Recipe | None = None,
    benefit: Callable[[Vector], float] | None = None,
) -> Vector:
    """Gives a copy of `vector` whose layers and scale make strength 1 suit this model, with its usable range.

    It needs no other model, and logs one reply before and after. `layers` overrides the choice of layers. The
    `recipe`'s questions join the everyday ones that are tried. `benefit` scores a choice of layers at equal KL
    divergence.
    """
    model.info.check(vector.described(model_id=None))
    metadata = vector.metadata
    if metadata.operator:
        raise Error("This vector is meant to be projected out, so it has no scale to set.")
    has_scale = metadata.usable_range is not None or metadata.method in _FITTED
    wanted = vector if layers is None else vector.only(model.info.layers(layers))
    acting = {layer: direction for layer, direction in wanted.directions.items() if direction.any()}
    if not acting:
        raise Error("The vector is all zeros, so it has no effect at any strength.")
    vector = Vector(acting)
    metadata = replace(
        model.info.metadata(),
        method=metadata.method,
        sentence=metadata.sentence,
        against=metadata.against,
        seed=metadata.seed,
    )
    model.forget()
    with progress.stage("Calibrating", _USUAL_TRIALS) as advance:
        trials = _trials(model, metadata.sentence, recipe, None)
        advance(1)
        if not has_scale or layers is not None:
            choices = [vector] if layers is not None else _bands(vector, model.info.blocks)
            scaled = [at_starting_kl(choice, trials) for choice in (choices if benefit else choices[:1])]
            vector = max(scaled, key=benefit) if benefit and len(scaled) > 1 else scaled[0]
        if not trials.plain.fluent:
            warn(_ONLY_A_GUESS)
            return Vector(vector.directions, metadata)
        up = _Search(vector, trials, advance)
        # A model that is weak in the wanted language is most on topic where the vector no longer works.
        is_needed = (
            (lambda this, next_: trials.evidence(next_) < 0.75 * trials.evidence(this)) if metadata.sentence else None
        )
        scale = 1.0
        # A lower scale would lose written answers, and a higher one would spread them.
        is_exact = recipe and recipe.written and metadata.method == "distill"
        if not is_exact and trials.kl_divergence(vector) >= _LEAST_KL:
            scale = up.descend_until_lasting(up.descend(up.climb(scale), is_needed))
        return _with_range(up, scale, metadata, trials.evidence if metadata.sentence else None)


def confirm(model: Backend, vector: Vector, recipe: Recipe | None) -> Vector:
    """For a fit that ends at the right scale: lowers that only if replies do not stay fluent, and finds the range."""
    model.forget()
    questions, usual_trials = _CONFIRMING
    with progress.stage("Calibrating", usual_trials) as advance:
        trials = _trials(model, vector.metadata.sentence, recipe, questions)
        advance(1)
        if not trials.plain.fluent:
            warn(_ONLY_A_GUESS)
            return vector
        up, scale = _Search(Vector(vector.directions), trials, advance), 1.0
        while not (recipe and recipe.written) and not up.lasts(scale) and scale > 0.5:
            scale /= _STEP
        if scale == 1:
            up.trial(_STEP)
        return _with_range(up, scale, vector.metadata, None)


def _trials(model: Backend, sentence: str | None, recipe: Recipe | None, count: int | None) -> Trials:
    checks = material()["checks"][:count]
    written = recipe.written.get(1, []) if recipe else []
    own: list[str | Conversation] = [*written, *recipe.questions] if recipe else []
    return Trials(model, [*own[: len(checks) // 2], *checks][: len(checks)], sentence, bool(written))


def _with_range(up: _Search, scale: float, metadata: Metadata, evidence: Callable[[Trial], float] | None) -> Vector:
    """`evidence` tells whether replies follow the sentence."""
    down = up.opposite()
    has_far_side = metadata.against or metadata.method not in ENDS_AT_SCALE
    opposite = scale if has_far_side else scale / 4
    while not down.is_fluent(opposite) and opposite > scale / 8:
        opposite /= _STEP if metadata.against else 2
    if metadata.against and down.is_fluent(opposite) and opposite > scale / 2:
        scale = opposite  # both ends are promised
    lowest = -opposite / scale if down.is_fluent(opposite) else 0.0
    if up.report(scale, evidence):
        metadata = replace(metadata, lowest=lowest, highest=up.last_fluent(scale) / scale)
        layers = spell_layers(up.vector.layers)
        progress.note(f"Layers {layers}; usable from strength {metadata.lowest:.2g} to {metadata.highest:.2g}.")
    return Vector((up.vector * scale).directions, metadata)


def seconds(speed: Speed, only_confirms: bool = False) -> float:
    """About how long `calibrate` or `confirm` takes. A trial reads its questions, answers, and scores the answers."""
    replies, trials = _CONFIRMING if only_confirms else (len(material()["checks"]), _USUAL_TRIALS)
    reading = speed.read * replies * (2 if only_confirms else 3) * REPLY_TOKENS
    return trials * (speed.writing(replies, REPLY_TOKENS) + reading)


def _bands(vector: Vector, blocks: int) -> list[Vector]:
    """A direction at every layer counts the same difference many times, and spoils the first and last blocks."""
    if len(vector.layers) < 0.75 * blocks:
        return [vector]
    bands = [range(max(1, int(start * blocks)), int(stop * blocks) + 1) for start, stop in _BANDS]
    return [vector.only(band) for band in bands if set(band) & set(vector.layers)] or [vector]


def at_starting_kl(vector: Vector, trials: Trials) -> Vector:
    """KL divergence grows about as the square of the strength, between rounding noise and saturation."""
    vector *= 1 / max(float(np.linalg.norm(direction.astype(float))) for direction in vector.directions.values())
    for _ in range(10):
        ratio = _STARTING_KL / max(trials.kl_divergence(vector), 1e-9)
        vector *= float(np.clip(ratio**0.45, 0.1, 10))
        if 0.6 < ratio < 1.6:
            break
    return vector


class _Search:
    """Along one side of a vector."""

    def __init__(self, vector: Vector, trials: Trials, advance: Callable[[int], object]) -> None:
        self.vector = vector
        self._trials = trials
        self._advance = advance
        self._tried: dict[float, Trial] = {}
        self._lasting: dict[float, float] = {}

    def opposite(self) -> _Search:
        return _Search(-self.vector, self._trials, self._advance)

    def trial(self, strength: float) -> Trial:
        strength = round(strength, 6)
        if strength not in self._tried:
            self._tried[strength] = self._trials.run(self.vector * strength)
            self._advance(1)
        return self._tried[strength]

    def is_fluent(self, strength: float) -> bool:
        return self.trial(strength).fluent >= _FLUENT * self._trials.plain.fluent

    def is_sound(self, strength: float) -> bool:
        sound = self._trials.sound
        return self.is_fluent(strength) and sound(self.trial(strength)) >= _ON_TOPIC * sound(self._trials.plain)

    def climb(self, strength: float) -> float:
        """A few replies are a noisy test, so a step up must leave them clearly well."""
        for _ in range(_MOST_STEPS):
            if not self._is_well(strength) or not self._is_well(strength * _STEP):
                break
            strength *= _STEP
        return strength

    def descend(self, strength: float, is_needed: Callable[[Trial, Trial], bool] | None) -> float:
        """To a sound strength; or to a fluent one that `is_needed`, compared with the next."""
        for _ in range(_MOST_STEPS):
            if self.is_sound(strength):
                break
            if is_needed and self.is_fluent(strength) and is_needed(self.trial(strength), self.trial(strength / _STEP)):
                break
            strength /= _STEP
        return strength

    def lasts(self, strength: float) -> bool:
        """Whether replies stay fluent past a trial's length too."""
        if strength not in self._lasting and self.is_fluent(strength):
            self._lasting[strength] = self._trials.lasting(self.vector * strength, self.trial(strength))
        return self._lasting.get(strength, -1) >= _FLUENT * self._trials.plain.fluent

    def descend_until_lasting(self, strength: float) -> float:
        for _ in range(_MOST_STEPS):
            if self.lasts(strength) or not self.is_fluent(strength):
                break
            strength /= _STEP
        return strength

    def last_fluent(self, scale: float) -> float:
        """Past the scale, replies drift off the topic before they stop being fluent."""
        return max(
            takewhile(self.is_fluent, sorted(tried for tried in self._tried if tried > scale + 1e-5)), default=scale
        )

    def report(self, scale: float, evidence: Callable[[Trial], float] | None) -> bool:
        """Whether the vector is usable."""
        trial, trials = self.trial(scale), self._trials
        before, after = (" ".join(each.texts[0].split()) for each in (trials.plain, trial))
        progress.note(f"\n  {trials.questions[0]}\n  before: {before}\n  after:  {after}\n")
        if not self.lasts(scale):
            fault = "At every strength that was tried, the replies loop, decline or make no sense."
        elif trial.replies == trials.plain.replies or trials.kl_divergence(self.vector * scale) < _LEAST_KL:
            fault = "The vector has no measurable effect at any strength that stays fluent."
        elif evidence and evidence(trial) - evidence(trials.plain) < _LEAST_EVIDENCE:
            fault = "The vector has no measurable effect: its replies follow the sentence no more than plain ones."
        else:
            return True
        warn(f"{fault} It gets no usable range.")
        return False

    def _is_well(self, strength: float) -> bool:
        trial, plain = self.trial(strength), self._trials.plain
        is_familiar = trial.nll <= plain.nll + _MOST_ADDED_NLL
        return (
            is_familiar
            and self.is_fluent(strength)
            and self._trials.sound(trial) >= _WELL * self._trials.sound(plain) > 0
        )
