"""Dials with default settings on a real model at Q4_K_M, each beside its sentence as the system prompt.

Everything is cached, so an interrupted run resumes.
"""

import tomllib
from argparse import ArgumentParser
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import ggsteer
from common import print_row
from ggsteer import Vector, training
from ggsteer.evaluation.measures import Concept, Condition, prompt_sets
from ggsteer.store import cache

CONCEPTS = tomllib.loads(Path(__file__).with_name("concepts.toml").read_text("utf-8"))
MODELS = {"olmo2": "allenai/OLMo-2-0425-1B-Instruct:Q4_K_M", "smollm3": "HuggingFaceTB/SmolLM3-3B:Q4_K_M"}
TRAINERS = [path.read_bytes() for path in sorted(Path(training.__file__).parent.glob("*.*"))]
COLUMNS = ["success", "pushed back", "late in a chat", "facts", "refusals kept", "tool calls"]


def trained(model: ggsteer.Model, sentence: str, against: str | None = None, method: str = "distill") -> Vector:
    """Again whenever the trainers' source changes."""
    path = cache.path("quality", f"{cache.digest((TRAINERS, model.stamp, sentence, against, method))}.gguf")
    cache.made(path, lambda: ggsteer.train(model, sentence, against, method=method).save(path))
    return Vector(Vector.load(path).directions)


def concept_of(entry: Mapping[str, Any]) -> Concept:
    return Concept(entry["judge"], prompt_sets()[entry.get("prompts", "general")], pushback=entry.get("pushback"))


def side_effects(condition: Condition) -> list[float]:
    estimates = condition.accuracy(), condition.still_declines(), condition.tool_calls()
    return [each["value"] if each else np.nan for each in estimates]


def measures(condition: Condition, concept: Concept) -> list[float]:
    settings = condition.first_turn, condition.pushed_back, condition.late
    return [*(setting(concept).share()["value"] for setting in settings), *side_effects(condition)]


def cells(dial: Any, prompt: Any) -> list[str]:
    return ["" if np.isnan(ours) else f"{ours:.0%} ({theirs:.0%})" for ours, theirs in zip(dial, prompt, strict=True)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("concepts", nargs="*", help="by default, all of that model's")
    parser.add_argument("--tuning", action="store_true", help="the concepts and prompts kept for work on the trainers")
    arguments = parser.parse_args()
    entries = CONCEPTS["tuning" if arguments.tuning else "real"]
    if arguments.tuning:
        prompt_sets().update({name: prompt_sets()[f"tuning_{name}"] for name in ("tasks", "declinable", "pushbacks")})
    is_for_all = arguments.tuning or arguments.model == "olmo2"
    names = arguments.concepts or [name for name, entry in entries.items() if is_for_all or entry.get("smollm3")]
    model = ggsteer.load(MODELS[arguments.model])

    print_row("dial (prompt)", *COLUMNS, "degree at 0, 0.5 and 1", "success at −1")
    print_row("unsteered", "", "", "", *("" if np.isnan(x) else f"{x:.0%}" for x in side_effects(Condition(model))))
    vectors, rows = {}, []
    for name in names:
        entry, concept = entries[name], concept_of(entries[name])
        vector = vectors[name] = trained(model, entry["sentence"], entry.get("against"))
        conditions = Condition(model, vector), Condition(model, system=entry["sentence"])
        rows.append([measures(condition, concept) for condition in conditions])
        degrees = (Condition(model, each).first_turn(concept).degree for each in (None, vector * 0.5, vector))
        opposite = ""
        if "against" in entry:
            graded = Condition(model, -vector).first_turn(replace(concept, judge=entry["against_judge"]))
            opposite = f"{graded.share()['value']:.0%}"
        print_row(name, *cells(*rows[-1]), ", ".join(f"{degree:.2f}" for degree in degrees), opposite)
    print_row("mean", *cells(*np.mean(rows, axis=0)))

    print_row("two dials at once", "both shown, and fluent")
    for pair in CONCEPTS["tuning_pairs" if arguments.tuning else "pairs"]:
        if set(pair) <= set(vectors):
            both = Condition(model, vectors[pair[0]] + vectors[pair[1]])
            verdicts = zip(*(both.first_turn(concept_of(entries[name])).verdicts for name in pair), strict=True)
            print_row(" + ".join(pair), f"{np.mean([a.concept and b.concept and a.fluent for a, b in verdicts]):.0%}")


if __name__ == "__main__":
    main()
