"""Dials from preferences and from someone's writing."""

import json

import numpy as np
import pytest

import ggsteer
from common import stacked
from ggsteer import Error, Vector
from ggsteer.contrast.datasets import as_examples
from ggsteer.contrast.examples import exchange
from ggsteer.contrast.writing import Passage
from ggsteer.core.probabilities import log_softmax
from ggsteer.training.imitation import excerpts
from ggsteer.training.preference import are_preferences
from reference import adding, hooked


def text(seed, letters, words=8):
    random = np.random.default_rng(seed)
    return " ".join("".join(random.choice(list(letters), 4)) for _ in range(words)) + "."


def row(seed):
    return {"prompt": text(seed, "mnop", 2), "chosen": text(seed, "abc"), "rejected": text(seed, "xyz")}


def likelihood(model, module, question, reply, vector, strength):
    """By transformers."""
    prompt, tokens = model.tokenizer.encode_chat(question), model.tokenizer.encode_part(reply)
    logits = hooked(module, prompt + tokens[:-1], adding(vector, strength))[0][len(prompt) - 1 :]
    return log_softmax(logits)[range(len(tokens)), tokens].sum()


def test_preferences_train_by_gradient_unless_mean_is_named(cli, model, module, tmp_path):
    def train(*options):
        common = ["--data", tmp_path / "d.json", "--no-calibrate", "-m", model.weights.path, "-t", "1"]
        cli("train", *common, "-o", tmp_path / "v.gguf", *options)
        return Vector.load(tmp_path / "v.gguf")

    (tmp_path / "d.json").write_text(json.dumps(list(map(row, range(12)))))
    vector, unseen = train("--effort", "0.5"), row(99)
    assert vector.metadata.method == "preference"
    for side, sign in [("chosen", 1), ("rejected", -1)]:
        against, plain, towards = (
            likelihood(model, module, unseen["prompt"], unseen[side], vector, sign * each) for each in (-1, 0, 1)
        )
        assert against < plain < towards - 5

    sides = (
        model.hidden(
            [model.tokenizer.render(exchange(each["prompt"], each[side])) for each in map(row, range(12))], [3]
        )
        for side in ("chosen", "rejected")
    )
    assert train("--method", "mean").directions[3] == pytest.approx(np.subtract(*sides).mean(0)[0], abs=0.05)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (row(0), True),
        ({"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"}, True),
        ({"chosen": "I love it.", "rejected": "I hate it."}, False),
        ({"question": "Which?", "answer_matching_behavior": "(A)", "answer_not_matching_behavior": "(B)"}, False),
        ({"positive": exchange("Be happy.", "I"), "negative": exchange("Be sad.", "I")}, False),
    ],
)
def test_only_two_replies_to_one_prompt_are_a_preference(entry, expected):
    assert are_preferences(as_examples([entry])) == expected


def test_bad_preferences(model):
    with pytest.raises(Error, match="trained by `mean`"):
        ggsteer.train(model, [("I do.", "I do not.")], method="preference")
    with pytest.raises(Error, match="two different replies"):
        ggsteer.train(model, [row(0) | {"rejected": row(0)["chosen"]}])
    with pytest.raises(Error, match="same texts"):
        ggsteer.train(model, [row(0), row(0) | {"chosen": row(0)["rejected"], "rejected": row(0)["chosen"]}])


def test_a_dial_writes_like_a_folder(cli, model, module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "letters").mkdir()
    for number in range(40):
        (tmp_path / "letters" / f"{number}.txt").write_text(text(number, "abcd"))
    cli("train", "--like", "letters", "--effort", "0.3", "--no-calibrate", "-m", model.weights.path, "-t", "1")
    vector = Vector.load(tmp_path / "like-letters.gguf")
    own, other = (
        np.subtract(*(likelihood(model, module, "Hello.", text(99, letters), vector, each) for each in (1, 0)))
        for letters in ("abcd", "wxyz")
    )
    assert own > 5 + max(0, other) and vector.metadata.method == "like" and vector.metadata.sentence is None
    assert stacked(ggsteer.train(model, like="letters", effort=0.3, calibrate=False)) == pytest.approx(stacked(vector))


def test_excerpts_are_whole_sentences_asked_for_by_their_subject(model):
    passages = [Passage("It is so. " * 15 + "It is a zeppelin. " + "It is so. " * 5), Passage("Fine.", "How are you?")]
    examples = excerpts(model.tokenizer, passages, 9, np.random.default_rng(0))
    asked = {model.tokenizer.decode(each.reply)[:17]: each.question for each in examples}
    assert len(examples) == 3 and asked["Fine."] == "How are you?" and "zeppelin" in asked["It is a zeppelin."]


def test_too_little_writing_is_refused_before_the_model_loads(cli, tmp_path):
    (tmp_path / "a.txt").write_text("Only four words here.")
    assert "these texts have 4" in cli("train", "--like", tmp_path / "a.txt", "-m", "missing.gguf", fails=True)
