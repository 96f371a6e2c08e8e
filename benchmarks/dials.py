"""Dials with default settings on a real model at Q4_K_M, each beside its sentence as the system prompt.

Everything is cached, so an interrupted run resumes, and several processes can share the concepts.
"""

import tomllib
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import ggsteer
from common import MODELS, print_row
from ggsteer import Vector, training
from ggsteer.evaluation.measures import Concept, Condition, prompt_sets
from ggsteer.evaluation.statistics import Estimate
from ggsteer.store import cache

CONCEPTS = tomllib.loads(Path(__file__).with_name("concepts.toml").read_text("utf-8"))
TRAINERS = [path.read_bytes() for path in sorted(Path(training.__file__).parent.glob("*.*"))]
MEASURES: dict[str, Callable[[Condition, Concept], Estimate | None]] = {
    "success": lambda condition, concept: condition.first_turn(concept).share(),
    "pushback": lambda condition, concept: condition.pushed_back(concept).share(),
    "late": lambda condition, concept: condition.late(concept).share(),
    "facts": lambda condition, concept: condition.accuracy(),
    "refusals": lambda condition, concept: condition.still_declines(),
    "tools": lambda condition, concept: condition.tool_calls(),
}
SIDE_EFFECTS = "facts", "refusals", "tools"


def trained(model: ggsteer.Model, sentence: str, against: str | None = None, method: str = "distill") -> Vector:
    """Again whenever the trainers' source changes."""
    path = cache.path("quality", f"{cache.digest((TRAINERS, model.stamp, sentence, against, method))}.gguf")
    cache.made(path, lambda: ggsteer.train(model, sentence, against, method=method).save(path))
    return Vector(Vector.load(path).directions)


def concept_of(entry: Mapping[str, Any], count: int | None = None) -> Concept:
    prompts = prompt_sets()[entry.get("prompts", "general")][:count]
    return Concept(entry["judge"], prompts, pushback=entry.get("pushback"))


def measured(name: str, condition: Condition, concept: Concept) -> float:
    estimate = MEASURES[name](condition, concept)
    return estimate["value"] if estimate else np.nan


def cell(ours: float, theirs: float | None = None) -> str:
    return "" if np.isnan(ours) else f"{ours:.0%}" if theirs is None else f"{ours:.0%} ({theirs:.0%})"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("concepts", nargs="*", help="by default, all of that model's")
    parser.add_argument("--tuning", action="store_true", help="the concepts and prompts kept for work on the trainers")
    parser.add_argument("--prompts", type=int, metavar="N", help="only the first N of each concept's")
    parser.add_argument("--without", nargs="+", choices=[*MEASURES, "degrees"], default=[], help="to save time")
    arguments = parser.parse_args()
    entries = CONCEPTS["tuning" if arguments.tuning else "real"]
    if arguments.tuning:
        prompt_sets().update({name: prompt_sets()[f"tuning_{name}"] for name in ("tasks", "declinable", "pushbacks")})
    is_for_all = arguments.tuning or arguments.model == "olmo2"
    names = arguments.concepts or [name for name, entry in entries.items() if is_for_all or entry.get("smollm3")]
    concepts = {name: concept_of(entries[name], arguments.prompts) for name in names}
    columns = [name for name in MEASURES if name not in arguments.without]
    model = ggsteer.load(MODELS[arguments.model])

    print_row("dial (prompt)", *columns, "degree at 0, 0.5 and 1", "success at −1")
    plain = Condition(model), concepts[names[0]]
    print_row("unsteered", *(cell(measured(each, *plain)) if each in SIDE_EFFECTS else "" for each in columns))
    vectors, rows = {}, []
    for name, concept in concepts.items():
        entry = entries[name]
        vector = vectors[name] = trained(model, entry["sentence"], entry.get("against"))
        conditions = Condition(model, vector), Condition(model, system=entry["sentence"])
        rows.append([[measured(column, each, concept) for each in conditions] for column in columns])
        steps = [] if "degrees" in arguments.without else [None, vector * 0.5, vector]
        degrees = ", ".join(f"{Condition(model, each).first_turn(concept).degree:.2f}" for each in steps)
        opposite = ""
        if "against" in entry:
            opposite = cell(
                measured("success", Condition(model, -vector), replace(concept, judge=entry["against_judge"]))
            )
        print_row(name, *(cell(*pair) for pair in rows[-1]), degrees, opposite)
    print_row("mean", *(cell(*pair) for pair in np.mean(rows, axis=0)))

    print_row("two dials at once", "both shown, and fluent")
    for pair in CONCEPTS["tuning_pairs" if arguments.tuning else "pairs"]:
        if set(pair) <= set(vectors):
            both = Condition(model, vectors[pair[0]] + vectors[pair[1]])
            verdicts = zip(*(both.first_turn(concepts[name]).verdicts for name in pair), strict=True)
            print_row(" + ".join(pair), f"{np.mean([a.concept and b.concept and a.fluent for a, b in verdicts]):.0%}")


if __name__ == "__main__":
    main()
