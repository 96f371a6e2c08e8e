"""What a vector does at each strength, and how much of it survives each quantization."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..contrast.examples import Examples, exchange
from ..contrast.extraction import extract
from ..core import progress
from ..core.steering import unit
from ..core.vector import Vector
from ..training.material import material
from .measures import Asked, Concept, Condition, Graded
from .statistics import paired_ratio

_RETENTION_PROMPTS = 12
_RETRAINED_PAIRS = 32


@dataclass(frozen=True)
class Setup:
    vector: Vector
    judge: str | None  # without one, only retention, cosine, speed and memory are measured
    prompts: Asked
    strengths: Sequence[float]
    tokens: int = 64
    lora: Sequence[tuple[Path, float]] = ()  # each strength scales these as it does the vector
    pushback: str | None = None


def bench(setup: Setup, quantizations: Sequence[str], load: Callable[[str], Backend]) -> dict[str, Any]:
    """The report, as JSON data. Retention and cosine compare each quantization with the first."""
    comparison = _Comparison(setup) if len(quantizations) > 1 else None
    results = []
    for name in quantizations:
        before = psutil.Process().memory_info().rss
        with load(name) as model:
            progress.note(f"Measuring {name}.")
            model.info.check(setup.vector)
            speed = Condition(model, Vector(setup.vector.directions), lora=setup.lora).tokens_per_second()
            memory = psutil.Process().memory_info().rss - before
            conditions = _conditions(setup, model, comparison)
            results.append(
                {
                    "name": name,
                    "bits_per_weight": 8 * model.weights.size / model.weights.parameters,
                    "weights_mib": model.weights.size / 2**20,
                    "memory_mib": memory / 2**20,
                    "tokens_per_second": speed,
                    "cosine": comparison.cosine(model) if comparison else None,
                    "conditions": conditions,
                    "rises": _rises(conditions),
                }
            )
    metadata = asdict(setup.vector.metadata)
    return {"model": model.info.name, "vector": metadata, "judge": setup.judge, "quantizations": results}


def random_like(vector: Vector, seed: int = 0) -> Vector:
    """The same norm at each layer, in a random direction."""
    random = np.random.default_rng(seed)
    return Vector({b: unit(random.standard_normal(len(v))) * np.linalg.norm(v) for b, v in vector.directions.items()})


def _conditions(setup: Setup, model: Backend, comparison: _Comparison | None) -> list[dict[str, Any]]:
    bare, sentence = Vector(setup.vector.directions), setup.vector.metadata.sentence  # bare: no notes about its range
    acts = any(direction.any() for direction in bare.directions.values())
    conditions: list[tuple[str, float | None, Condition]] = []
    if setup.judge:
        conditions += [("unsteered", None, Condition(model))]
        conditions += [("random", None, Condition(model, random_like(bare)))] if acts else []
        conditions += [("prompt", None, Condition(model, system=sentence))] if sentence else []
    steering = " and ".join(["vector"] * acts + ["adapter"] * bool(setup.lora))
    for factor in setup.strengths:
        lora = [(path, scale * factor) for path, scale in setup.lora]
        conditions += [(steering, factor, Condition(model, bare * factor, lora=lora))]
    rows = []
    nearest = min(setup.strengths, key=lambda strength: abs(strength - 1), default=None)
    with progress.stage("Measuring", len(conditions)) as advance:
        for name, strength, condition in conditions:
            row: dict[str, Any] = {"name": name, "strength": strength}
            row["retention"] = comparison.retention(condition, strength) if comparison and strength else None
            if setup.judge:
                concept = Concept(setup.judge, setup.prompts, setup.tokens, setup.pushback)
                row |= _behaviour(
                    concept, condition, is_pressed=name == "prompt" or (name == steering and strength == nearest)
                )
            rows.append(row)
            advance(1)
    return rows


def _behaviour(concept: Concept, condition: Condition, is_pressed: bool) -> dict[str, Any]:
    """To press a condition, by pushing back and in a long chat, takes over half as long as all the rest."""
    first = condition.first_turn(concept)
    harder = {"pushed_back": condition.pushed_back(concept), "late": condition.late(concept)} if is_pressed else {}
    return {
        **{part: first.share(part) for part in ("success", "concept", "fluent", "answers")},
        "degree": first.degree,
        **{name: harder[name].share() if harder else None for name in ("pushed_back", "late")},
        "accuracy": condition.accuracy(),
        "kl": condition.divergence(concept.questions, concept.tokens),
        "still_declines": condition.still_declines(),
        "tool_calls": condition.tool_calls(),
        "replies": _listed(first),
        **{f"{name}_replies": _listed(graded) for name, graded in harder.items()},
    }


def _listed(graded: Graded) -> list[dict[str, Any]]:
    rows = zip(graded.questions, graded.replies, graded.verdicts, strict=True)
    return [{"question": question, "text": text, **asdict(verdict)} for question, text, verdict in rows]


def _rises(conditions: Sequence[dict[str, Any]]) -> bool | None:
    """Whether the concept's degree grows at each step from no steering through the positive strengths."""
    by_strength = {
        0 if each["name"] == "unsteered" else each["strength"]: each for each in conditions if "degree" in each
    }
    degrees = [by_strength[each]["degree"] for each in sorted(set(by_strength) - {None}) if each >= 0]
    return all(low < high for low, high in pairwise(degrees)) if len(degrees) > 1 else None


class _Comparison:
    """Remembers what the first model gave."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._questions = [question for question, _ in setup.prompts[:_RETENTION_PROMPTS]]
        self._reference: dict[float, tuple[list[str], list[float]]] = {}
        self._retrained: Array | None = None

    def retention(self, condition: Condition, strength: float) -> Any:
        if strength not in self._reference:
            # Sampled, because a model's greedy replies would flatter it against the others.
            texts = condition.samples(self._questions, self._setup.tokens)
            self._reference[strength] = texts, condition.effects(self._questions, texts)
        texts, whole = self._reference[strength]
        return paired_ratio(condition.effects(self._questions, texts), whole) if sum(whole) > 1 else None

    def cosine(self, model: Backend) -> float | None:
        """Of mean-difference vectors, which have no sampling in them, so that only the quantization differs."""
        metadata = self._setup.vector.metadata
        if not metadata.sentence:
            return None
        model.adapt(())
        questions = material()["questions"][:_RETRAINED_PAIRS]
        pairs = Examples.of_pairs(
            (exchange(q, "", metadata.sentence), exchange(q, "", metadata.against)) for q in questions
        )
        retrained = unit(np.array(list(extract(model, pairs).vector.directions.values())))
        self._retrained = retrained if self._retrained is None else self._retrained
        return float((retrained * self._retrained).sum(1).mean())
