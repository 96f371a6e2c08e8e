import json

import numpy as np
import pytest
import torch

import ggsteer
from ggsteer import Error, Geometry, Shift
from ggsteer.contrast.datasets import load_word_pairs
from ggsteer.core.probabilities import log_softmax
from ggsteer.interpret.unembedding import Unembedding
from ggsteer.interpret.words.word_lists import bundled_pairs
from reference import hooked
from tiny import all_logits, distance, random_tokens


@pytest.fixture(scope="module")
def geometry(small):
    return Geometry(small)


def test_a_shift_is_the_papers_intervention_after_the_final_norm(model, module, monkeypatch):
    monkeypatch.setattr(Geometry, "token", lambda self, word: model.tokenizer.encode_part(word)[0])
    geometry, tokens = Geometry(model), random_tokens(0, 8)
    concept, rows = geometry.concept(list(zip("abcd", "ABCD", strict=True))), module.lm_head.weight.numpy()
    mean = (rows[model.tokenizer.encode_part("ABCD")] - rows[model.tokenizer.encode_part("abcd")]).mean(0)
    dual = np.linalg.solve(np.cov(rows.T, bias=True), mean)
    change = torch.tensor(0.5 * 8 * dual / (dual @ mean), dtype=torch.float32)
    with module.model.norm.register_forward_hook(lambda norm, inputs, output: output + change):
        expected = hooked(module, tokens)[0]
    assert distance(all_logits(model, tokens, geometry.shift(concept, 0.5)), expected) < 1e-2


def test_a_shift_comes_before_the_soft_cap(gguf_of):
    with ggsteer.load(gguf_of("gemma3"), threads=1) as model:
        head, tokens, change = Unembedding.of(model), random_tokens(0, 8), np.ones(64, np.float32)
        expected = 3 * np.tanh((head.normed(model.trace(tokens, [5])[:, 0]) + change) @ head.weight.T / 3)
        assert distance(all_logits(model, tokens, Shift(head.weight @ change, cap=head.cap)), expected) < 1e-2
        with pytest.raises(Error, match="260 tokens"):
            model.chat("a", Shift(change))


def test_king_becomes_queen_and_capitalisation_stays(small, geometry):
    assert ("king", "queen") not in bundled_pairs()["male-female"]
    prompt, words = "In the old castle there lived a wise", ["king", "queen", "King", "Queen"]
    before, after = (
        log_softmax(next(small.logits([small.tokenizer.encode(prompt)], [[0]], steer))[0])[
            list(map(geometry.token, words))
        ]
        for steer in (None, ggsteer.rule("words:male-female", small))
    )
    assert (before.argmax(), after.argmax()) == (0, 1)
    moved = after - before
    assert abs(moved[2] - moved[0]) < (moved[1] - moved[0]) / 3


def test_pairs_share_a_direction_and_unrelated_ones_do_not(geometry):
    assert len(bundled_pairs()) >= 20
    assert geometry.subspace(geometry.concept("verb-ing")).auroc > 0.99
    nouns = [base for base, _ in bundled_pairs()["singular-plural"] + bundled_pairs()["thing-part"]]
    assert geometry.subspace(geometry.concept(list(zip(nouns[::2], nouns[1::2], strict=True)))).auroc < 0.7


def test_overlaps_and_measuring(geometry):
    overlaps = geometry.overlaps([geometry.concept(name) for name in ("verb-ing", "verb-past", "male-female")])
    assert overlaps[0, 1] > 0.2 > 0.1 > overlaps[0, 2] and overlaps[0, 0] == pytest.approx(1)
    french, spanish = geometry.measure(geometry.concept("french-spanish"), ["Je pense que la vie", "Creo que la vida"])
    assert french < 0 < spanish


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("[man - woman].txt", "man\twoman\nboy\tgirl\n"),
        ("d.csv", '\ufeffGender words\r\nTarget;Base\r\n"woman";man\r\n;\r\ngirl; boy\r\n'),
        ("excel.csv", "sep=;\r\nman;woman\r\nboy;girl\r\n"),
        ("d.json", '[["man", "woman"], ["boy", "girl"]]'),
        ("d.jsonl", '{"base": "man", "target": "woman"}\n{"Base": "boy", "Target": "girl"}'),
    ],
)
def test_files_of_pairs(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8", newline="")
    assert load_word_pairs(tmp_path / name) == [("man", "woman"), ("boy", "girl")]


def test_a_title_of_two_words_is_no_pair(tmp_path):
    (tmp_path / "d.csv").write_text("Gender words,\nman,woman\nboy,girl\n")
    with pytest.raises(Error, match=r"Gender words.* is not a base and a target"):
        load_word_pairs(tmp_path / "d.csv")


def test_commands(cli, small, tmp_path):
    (pairs := tmp_path / "pairs.txt").write_text("man woman\nboy girl\nfather mother\nzorblax zorblaxette\n")
    on = ["-m", small.weights.path, "--json"]
    out, notes = cli("words", "subspace", pairs, "-o", tmp_path / "pairs.png", *on)
    assert json.loads(out)[0]["dropped"] == [["zorblax", "zorblaxette"]] and "zorblax/zorblaxette" in notes
    overlap = json.loads(cli("words", "overlap", pairs, "male-female", "-o", tmp_path / "overlap.html", *on)[0])
    assert overlap["causal"][0][1] > 0.5
    assert json.loads(cli("words", "measure", pairs, "-p", "She is a", *on)[0])["contexts"][0]["nats"] > 0
    rows = json.loads(cli("words", "intervene", pairs, "-p", "He is a good", "--strengths", "0,1", *on)[0])
    assert rows[0]["top"][0]["text"] != rows[1]["top"][0]["text"]
    pairs.write_text("man woman child\n")
    assert "not a base and a target" in cli("words", "subspace", pairs, *on, fails=True)
    assert "only a strength" in cli("run", "-p", "a", "--steer", "words:male-female:reply", *on, fails=True)
