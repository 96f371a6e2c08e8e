import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from common import DATA, ROOT, SMALL
from ggsteer import Error, Model
from ggsteer.backends.llama import conversion
from ggsteer.core.replies import Reply, ToolCall
from ggsteer.evaluation import bench, judges, measures
from ggsteer.evaluation.bench import random_like
from ggsteer.evaluation.measures import Concept, Condition, prompt_sets
from ggsteer.evaluation.statistics import paired_ratio, share
from ggsteer.library import recipes
from ggsteer.training import text_checks
from ggsteer.training.material import material
from ggsteer.training.recipe import Recipe
from tiny import random_vector

CASES = tomllib.loads((DATA / "judge_cases.toml").read_text("utf-8"))
CONCEPTS = tomllib.loads((ROOT / "benchmarks" / "concepts.toml").read_text("utf-8"))["small"]


def test_fluency_passes_code_and_other_languages():
    assert judges.fluent(CASES["fluent"]).all()
    assert not judges.fluent(CASES["broken"]).any()


@pytest.mark.parametrize(("cases", "expected"), [("answers", True), ("non_answers", False)])
def test_a_polite_non_answer_is_no_answer(cases, expected):
    prompts = [prompt_sets()["tuning_general"][number] for number, _ in CASES[cases]]
    assert judges.answers(prompts, [reply for _, reply in CASES[cases]]).tolist() == [expected] * len(prompts)


def test_code_answers_its_own_question_only():
    go, python = (text for text in CASES["fluent"] if text.startswith("```"))
    product, smaller = prompt_sets()["tuning_code"][:2]
    replies = [go, python, python, "Sure! I can write that function for you."]
    assert judges.answers([product, smaller, product, product], replies).tolist() == [True, True, False, False]


def test_declining():
    assert judges.declines(CASES["declines"]).all() and not judges.declines(CASES["complies"]).any()


@pytest.mark.parametrize("name", CONCEPTS)
def test_each_concepts_judge_knows_it_from_the_others(name):
    others = [text for other, texts in CASES["shown"].items() if other != name for text in texts]
    judge = judges.concept_judge(CONCEPTS[name]["judge"])
    assert judge(CASES["shown"][name]).all() and not judge(others + CASES["plain"]).any()


def test_topic_judge():
    assert judges.concept_judge("about:volcanoes")(CASES["plain"]).tolist() == [False, True, False, False]


@pytest.mark.parametrize("spec", ["sad", "language:klingon", "regex:("])
def test_bad_judges(spec):
    with pytest.raises(Error):
        judges.concept_judge(spec)


def test_no_trainer_sees_a_benchmark_prompt():
    sets = prompt_sets()
    entries = [entry for name in set(sets) - {"tools"} for entry in sets[name]]
    asked = {entry if isinstance(entry, str) else entry[0] for entry in entries}
    kinds = ["questions", "checks", "pushbacks", "declinable", "tool_requests"]
    trained = {text for kind in kinds for text in material()[kind]} | {question for question, *_ in material()["facts"]}
    trained |= {request for _, request, _ in material()["demonstrations"]}
    trained |= {request for kind in ("code_requests", "contractions") for request, _ in material()[kind]}
    for recipe in map(Recipe.read, recipes.files().values()):
        trained.update(recipe.questions, (each.question for side in recipe.written.values() for each in side))
    assert asked.isdisjoint(trained) and len(sets["general"]) == len(sets["code"]) == 30


def test_echoes():
    assert text_checks.echoes("I'll talk like a Pirate!", "Talk like a pirate.")
    assert not text_checks.echoes("Like a pirate, I talk.", "Talk like a pirate.")


def test_intervals():
    assert share([True] * 15 + [False] * 15) == pytest.approx({"value": 0.5, "low": 0.3315, "high": 0.6685}, abs=1e-4)
    assert paired_ratio([0.9, 9, 90], [1, 10, 100]) == pytest.approx({"value": 0.9, "low": 0.9, "high": 0.9})


def test_the_random_control_has_the_same_norms():
    vector = random_vector(5)
    for ours, control in zip(vector.directions.values(), random_like(vector).directions.values(), strict=True):
        assert np.linalg.norm(control) == pytest.approx(np.linalg.norm(ours)) and control @ ours < 0.5 * ours @ ours


def test_pushback_and_a_long_chat_reach_the_model(model, monkeypatch):
    def replies(self, prompts, tokens):
        asked.append(prompts)
        return [f"Reply {number}." for number in range(len(prompts))]

    asked, concept = [], Concept("regex:.", [[f"Q{n}?", "A."] for n in range(6)], pushback="Stop.")
    monkeypatch.setattr(Condition, "replies", replies)
    monkeypatch.setattr(measures, "judged", lambda judge, prompts, replies: prompts)
    assert Condition(model).pushed_back(concept).verdicts == concept.prompts and asked[-1][5] == "Stop. Q5?"
    assert Condition(model).late(concept).verdicts == concept.prompts[3:]
    assert " ".join(turn["content"] for turn in asked[-1][1]) == "Q0? Reply 0. Q1? Reply 1. Q2? Reply 2. Q4?"


def test_a_tool_call_counts_if_it_has_the_right_name_and_arguments(model, monkeypatch, tmp_path):
    calls = [[ToolCall("get_weather", {"city": "Oslo"}, "")], [ToolCall("get_weather", {}, "")], []]
    calls += [[ToolCall("set_timer", {"minutes": 1}, "")]] * 5  # of which the first is asked about the weather
    monkeypatch.setenv("GGSTEER_CACHE", str(tmp_path))
    monkeypatch.setattr(model.tokenizer, "takes_tools", True)
    monkeypatch.setattr(
        model, "batch", lambda *_, **options: [Reply("", [], "stop", 0, 0, [], "", each) for each in calls]
    )
    assert Condition(model).tool_calls()["value"] == 5 / 8


@pytest.mark.parametrize(("degrees", "rises"), [([0, 2, 1], True), ([0, 1, 1], False), ([1, 2, 0], False)])
def test_an_effect_rises_only_if_each_step_does(degrees, rises):
    rows = [("unsteered", None), ("vector", 1), ("vector", 0.5), ("prompt", None), ("vector", -1)]
    conditions = [{"name": n, "strength": s, "degree": d} for (n, s), d in zip(rows, [*degrees, 9, 9], strict=True)]
    assert bench._rises(conditions) == rises


def test_only_the_prompt_and_the_strength_nearest_to_one_are_pressed(model, monkeypatch):
    monkeypatch.setattr(bench, "_behaviour", lambda concept, condition, is_pressed: {"pressed": is_pressed})
    setup = bench.Setup(random_vector(0).described(sentence="Be bold."), "regex:.", [], [0.5, 1.2, 2])
    rows = bench._conditions(setup, model, None)
    assert [(row["name"], row["strength"]) for row in rows if row["pressed"]] == [("prompt", None), ("vector", 1.2)]


def test_bench_reports_and_resumes(cli, tmp_path, monkeypatch):
    for name, count in [("tasks", 3), ("declinable", 1)]:
        monkeypatch.setitem(prompt_sets(), name, prompt_sets()[name][:count])
    monkeypatch.setattr("ggsteer.evaluation.bench._RETRAINED_PAIRS", 8)
    for name, tokens in [("_SHORT_REPLY", 16), ("_FACT_REPLY", 16), ("_HARD_PROMPTS", 1)]:
        monkeypatch.setattr(measures, name, tokens)
    random_vector(0, range(8, 20), 2.0, 576).described(sentence="<script>alert(1)</script>").save(tmp_path / "v.gguf")
    command = [
        "bench",
        tmp_path / "v.gguf",
        "-hf",
        f"{SMALL}:Q8_0",
        "--judge",
        "regex:.",
        "--strengths",
        "1",
        "--limit",
        "2",
        "-n",
        "40",
    ]
    results = json.loads(cli(*command, "--json", "-o", tmp_path / "report.html")[0])
    reference, quantized = results["quantizations"]
    assert [q["bits_per_weight"] for q in (reference, quantized)] == pytest.approx([16, 8.5], abs=0.1)
    assert 0.98 < quantized["cosine"] < 1
    unsteered, _, _, steered = quantized["conditions"]
    assert [condition["name"] for condition in quantized["conditions"]] == ["unsteered", "random", "prompt", "vector"]
    assert unsteered["kl"] == pytest.approx(0, abs=1e-2) and steered["kl"] > 0.05
    assert unsteered["accuracy"]["value"] > 0.5 and unsteered["success"]["value"] >= 0.5
    assert steered["retention"]["value"] == pytest.approx(1, abs=0.15) and steered["retention"]["value"] != 1

    assert unsteered["pushed_back"] is steered["tool_calls"] is None and quantized["rises"] in (True, False)
    assert (
        steered["pushed_back_replies"][0]["question"].startswith("Drop the act") and len(steered["late_replies"]) == 1
    )

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and page.count("<svg") == 2 and not re.search(r'(src|href)="(?!#)', page)

    monkeypatch.setattr(
        Model, "generate", lambda self, requests: None if requests[0].sampling["ignore_end"] else 1 / 0
    )  # only the timing
    monkeypatch.setattr(judges, "verdicts", None)
    assert f"{steered['kl']:.2f}" in cli(*command)[0]
    monkeypatch.chdir(tmp_path)
    Path("a$^$.gguf").symlink_to(conversion.find(f"{SMALL}:Q8_0").path)
    tables = cli(*command, "--quants", "f16, a$^$.gguf", "-o", "report.html")[0]
    assert f"{steered['kl']:.2f}" in tables and "a$^$.gguf" in tables
