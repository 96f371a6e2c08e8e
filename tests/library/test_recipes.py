"""Recipes, their bundled vectors, and training one on first use."""

import json

import pytest

import ggsteer
from common import QUESTIONS
from ggsteer import Error
from ggsteer.library import recipes
from ggsteer.store import cache
from ggsteer.training import teacher, text_checks
from tiny import random_vector

FOR_LARGER_MODELS = "candid", "no-slop", "think-less"


@pytest.mark.parametrize("had_pytorch", [False, True])
def test_what_quick_left_in_the_cache_is_not_served(model, monkeypatch, tmp_path, had_pytorch):
    monkeypatch.setenv("GGSTEER_CACHE", str(tmp_path))
    key = cache.digest((recipes.load("pirate"), model.info.identity, model.info, (), had_pytorch))  # of 0.1.0
    (tmp_path / "trained").mkdir()
    random_vector(0).described(method="quick").save(tmp_path / "trained" / f"pirate-{key}.gguf")
    monkeypatch.setattr(
        "ggsteer.library.lookup.train", lambda model, recipe: random_vector(1).described(method="distill")
    )
    assert ggsteer.rule("pirate", model).vector.metadata.method == "distill"


def pirate_talk(model, steer):
    replies = model.batch(QUESTIONS, [steer], temperature=0, max_tokens=32)
    marks = {"arr", "arrr", "ahoy", "matey", "mateys", "ye", "yer", "hearty", "hearties", "aye"}
    return sum(not marks.isdisjoint(text_checks.words(reply.text)) for reply in replies)


@pytest.mark.filterwarnings("ignore::ggsteer.SteeringWarning")
def test_a_recipe_is_trained_once_for_a_model_without_a_bundled_vector(model, monkeypatch, tmp_path):
    monkeypatch.setenv("GGSTEER_CACHE", str(tmp_path))
    first = ggsteer.rule("Pirate:0.5", model)
    monkeypatch.setattr(teacher, "teach", None)
    assert ggsteer.rule("pirate", model).vector.digest == first.vector.digest
    assert (first.strength, first.vector.metadata.sentence) == (0.5, "Talk like a pirate.")


def test_every_recipe_has_its_vector_for_the_default_model(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path))  # without the dials of other tests
    monkeypatch.setattr(teacher, "teach", None)
    listed = json.loads(cli("list", "--json")[0])
    assert len(listed) == len(recipes.files()) >= 17
    with ggsteer.load() as model:
        for entry in (each for each in listed if each["name"] not in FOR_LARGER_MODELS):
            metadata = ggsteer.rule(entry["name"], model).vector.metadata
            assert (metadata.sentence, metadata.against) == (entry["sentence"], entry["against"])
        assert pirate_talk(model, ggsteer.rule("pirate", model)) >= 3


def test_each_bundled_vector_is_of_its_recipe_and_its_folders_model():
    for name in recipes.files():
        for path in recipes.bundled(name):
            metadata = ggsteer.Vector.load(path).metadata
            assert metadata.sentence == recipes.load(name).sentence and metadata.model.endswith(path.parent.name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('sentense = "a"', "it has sentense"),
        ("sentence = 1", "text"),
        ("sentence = ", "TOML"),
        ('sentence = "a"\nquestions = "b"', "may have"),
        ('sentence = "a"\nanswers = ["b"]', "answers cannot be"),
        ('sentence = "a"\n[answers]\nb = 1', "text, not 1"),
        ('sentence = "a"\n[answers]\nb = "c"\nagainst = "d"', "against stands among its answers"),
        ('sentence = "a"\n[against_answers]\nb = "c"', "needs `against`"),
        ('sentence = "a"\n[[conversations]]\nquestion = "b"', "text, not ''"),
        ('sentence = "a"\n[[conversations]]\nquestion = "b"\nreply = "c"', "has a question and an answer"),
        ('sentence = "a"\n[conversations]\nquestion = "b"\nanswer = "c"', "has a question and an answer"),
        ('sentence = "a"\n[[conversations]]\nearlier = ["b", "c"]\nquestion = "d"\nanswer = "e"', "list of pairs"),
        ('sentence = "a"\n[[conversations]]\nquestion = "b"\nreasoning = true\nanswer = "c"', "text, not True"),
    ],
)
def test_bad_recipes(tmp_path, text, cause):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(Error, match=cause):
        recipes.load(tmp_path / "r.toml")
