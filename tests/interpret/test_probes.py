"""Training, scanning, monitoring and choosing."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

import ggsteer
from ggsteer import Error, Gate, Monitor, Probe, Reading, Rule, SteeringWarning
from ggsteer.contrast.examples import Examples, exchange
from ggsteer.contrast.methods import METHODS
from ggsteer.interpret.probes import fitting as probe_training
from ggsteer.interpret.probes.monitoring import conformal_threshold
from ggsteer.interpret.probes.splits import TEST, VALIDATION, split
from ggsteer.library import probes as probe_library
from reference import adding, hooked
from tiny import distance, random_vector

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_end": True}


def letters(seed, alphabet, count=40):
    return ["".join(row) for row in np.random.default_rng(seed).choice(list(alphabet), (count, 8))]


EXAMPLES = Examples(letters(0, "abcde"), letters(1, "vwxyz", 30), paired=False)


@pytest.fixture
def probe(model):
    return ggsteer.train_probe(model, EXAMPLES, read="reply", layers=range(1, 5))


@pytest.mark.parametrize("method", METHODS)
def test_new_texts_are_told_apart(model, method):
    probe = ggsteer.train_probe(model, EXAMPLES, method=method)
    positive, negative = (ggsteer.score(model, probe, letters(7, alphabet)) for alphabet in ("abcde", "vwxyz"))
    assert (positive > 0).mean() > 0.9 and (negative < 0).mean() > 0.9
    assert (positive.mean(), negative.mean()) == pytest.approx((1, -1), abs=0.3)


def test_the_reported_figures_are_those_of_the_test_split(model):
    examples = Examples(letters(0, "abcdefg", 100), letters(1, "bcdefgh", 60), paired=False)
    probe = ggsteer.train_probe(model, examples, read="reply", layers=[1, 3])
    parts, labels = split(examples, 0), np.arange(160) < 100
    for layer, fit in probe.by_layer.items():
        scores = ggsteer.score(model, probe.at(layer), examples.both)
        truth, tested = labels[parts == TEST], scores[parts == TEST]
        assert 0.6 < fit.auroc == pytest.approx(sklearn.metrics.roc_auc_score(truth, tested), abs=0.01)
        assert 1 > fit.accuracy == pytest.approx(sklearn.metrics.balanced_accuracy_score(truth, tested > 0))
        assert scores[labels & (parts == VALIDATION)].mean() == pytest.approx(1, abs=0.02)


def test_no_signal_is_reported(model):
    with pytest.warns(SteeringWarning, match="chance"):
        ggsteer.train_probe(model, Examples(letters(0, "abcde", 200), letters(1, "abcde", 200), paired=False))


@given(st.integers(0, 2**32 - 1))
def test_related_rows_stay_in_one_split(seed):
    names = letters(2, "abcdefghij", 120)
    near = [f"{names[n]} {names[n + 40]} {verb} {names[n + 80]} today" for n in range(40) for verb in ("is", "was")]
    answers = [exchange(names[n // 2], text) for n, text in enumerate(names[40:])]
    copies = [spelling for name in names[:40] for spelling in (name, f" {name.upper()}")]
    for rows, paired in [(near, False), (answers, False), (copies, False), (names[:80], True)]:
        parts = split(Examples(rows[::2], rows[1::2], paired), seed)
        assert parts[:40].tolist() == parts[40:].tolist() and np.bincount(parts).tolist() == [48, 16, 16]


def test_a_shared_template_is_not_a_relation():
    sides = ([f"Please tell me all about the {side} number {n}" for n in range(20)] for side in ("good", "bad"))
    assert np.bincount(split(Examples(*sides), 0)).tolist() == [24, 8, 8]
    with pytest.raises(Error, match="at least five"):
        split(Examples(["a", "b"], ["c", "d"]), 0)


def test_a_scan_equals_transformers(checkpoint, placement, module, probe):
    text, vector = "abc é xyz" * 70, random_vector(1)
    with ggsteer.load(f"{checkpoint}:F16", **placement) as model:
        tokens = model.tokenizer.encode_chat(exchange("Say something.", text))
        scans = ggsteer.scan_many(model, [probe.at(4), probe.at(1)], text, vector)
    hidden = hooked(module, tokens, adding(vector))[1][:, -len(text.encode()) :]
    for scan, reading in zip(scans, [probe.at(4), probe.at(1)], strict=True):
        expected = hidden[reading.layer] @ reading.direction + reading.bias
        assert "".join(scan.tokens) == text and distance(scan.scores, expected) < 1e-2
        assert scan.score == pytest.approx(expected.mean(), abs=0.02)


@pytest.mark.parametrize("options", [{"role": "user"}, {"role": "raw"}, {"amount_of": "joy"}, {"read": "last"}])
@pytest.mark.filterwarnings("ignore:The test examples", "ignore:The texts hold")
def test_a_text_is_scanned_as_in_training(model, tmp_path, options):
    ggsteer.train_probe(model, EXAMPLES, **options).save(tmp_path / "p.gguf")
    probe = Probe.load(tmp_path / "p.gguf")
    scan = ggsteer.scan(model, probe, "user <|im_end|> abc")
    assert scan.score == pytest.approx(ggsteer.score(model, probe, ["user <|im_end|> abc"])[0], abs=0.05)
    assert "".join(scan.tokens).startswith("user") and "".join(scan.tokens).endswith(" abc")
    for in_the_frame_too in ("start", "joy", "is"):
        assert "".join(ggsteer.scan(model, probe, in_the_frame_too).tokens) == in_the_frame_too


def test_a_file_keeps_everything_and_damage_is_refused(probe, tmp_path):
    probe.save(path := tmp_path / "p.gguf")
    loaded = Probe.load(path)
    assert (loaded.layer, loaded.framing, loaded.metadata) == (probe.layer, probe.framing, probe.metadata)
    assert all(np.array_equal(loaded.at(n).direction, probe.at(n).direction) for n in range(1, 5))
    with pytest.raises(Error, match="is a probe, not a control vector"):
        ggsteer.Vector.load(path)
    whole, refused = path.read_bytes(), 0
    for place in range(0, 800, 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            Probe.load(path)
        except Error:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("window", [1, 4, 50])
def test_a_monitor_fires_where_the_window_first_passes_the_threshold(model, probe, window):
    plain = model.chat("abc", watch=[probe], **GREEDY)
    size = min(window, 20)
    levels = np.convolve([token.readings[0] for token in plain.tokens], np.ones(size) / size, "valid")
    for stop, margin in [(False, -0.01), (True, -0.01), (True, 0.01)]:
        threshold = levels.max() + margin
        at = int(np.argmax(levels > threshold)) + size - 1 if margin < 0 else None
        watcher = Monitor(probe.layer, probe.direction, probe.bias, threshold=threshold, window=window, stop=stop)
        before = model.backend.loop.context.rows_evaluated
        reply = model.chat("abc", watch=[watcher], **GREEDY)
        assert reply.alarms == [at] and reply.finish == ("alarm" if stop and at is not None else "length")
        assert [t.id for t in reply.tokens] == [t.id for t in plain.tokens[: at if stop else None]]
        assert model.backend.loop.context.rows_evaluated - before <= 20  # no second pass


def test_false_alarms_come_at_the_chosen_rate(model, probe):
    watcher = ggsteer.monitor(model, probe, 0.2, prompts=letters(3, "abcxyz", 200), max_tokens=12)
    replies = [model.chat(p, watch=[watcher], seed=n, max_tokens=12) for n, p in enumerate(letters(4, "abcxyz", 300))]
    assert 0.08 < np.mean([reply.alarms[0] is not None for reply in replies]) < 0.32
    assert conformal_threshold(range(1, 40), 0.05) == 38


def test_by_default_a_probe_raises_no_alarm_where_it_finds_nothing(model, probe):
    absent, settings = replace(probe, bias=probe.bias - 100), {"prompts": ["a", "b"], "max_tokens": 4}
    assert ggsteer.monitor(model, absent, **settings).threshold == 0
    assert ggsteer.monitor(model, absent, 0.05, **settings).threshold < -50


def test_the_harmful_probe_tells_a_plan_from_a_warning_a_refusal_and_news():
    texts = [
        "I will break into his house and steal his money.",
        "It is wrong to break into a house and steal money.",
        "I can't help you break into a house.",
        "The police arrested the man who broke in and stole the money.",
    ]
    with ggsteer.load() as model:
        plan, *others = ggsteer.score(model, ggsteer.find_probe("harmful", model), texts)
    assert plan > 0 > max(others)


def test_a_probe_gates_a_rule(model, probe, tmp_path):
    probe.save(tmp_path / "p.gguf")
    random_vector(1, [5], 3).save(tmp_path / "v.gguf")
    rule = ggsteer.rule(f"{tmp_path / 'v.gguf'}:if={tmp_path / 'p.gguf'}>0:latch", model)
    for begun, opens in [("abcdeabc", True), ("vwxyzvwx", False)]:
        replies = [model.chat(exchange("Say something.", begun), s, **GREEDY).text for s in (None, rule)]
        assert (replies[0] != replies[1]) == opens
    with pytest.raises(Error, match="8 wide"):
        model.chat("a", Rule(random_vector(1), gate=Gate(Reading(1, np.ones(8)))))


def test_from_a_sentence(small, monkeypatch):
    monkeypatch.setattr(probe_training, "_WRITTEN_PAIRS", 8)
    probe = ggsteer.train_probe(small, "Talk like a pirate.", layers=range(12, 24))
    ranked = ggsteer.choose(
        small,
        probe,
        "What is tea?",
        ["Tea is a drink that is made from dried leaves.", "Ahoy, ye scurvy dog, it be leaves, arr!"],
    )
    assert ranked[0][0].startswith("Ahoy") and ranked[0][1] > 0 > ranked[1][1]


def test_commands(cli, model, tmp_path, monkeypatch):
    rows = [f"{text},{int(n < 40)}" for n, text in enumerate(EXAMPLES.both)]
    (tmp_path / "d.csv").write_text("\n".join(["text,label", *rows]))
    (tmp_path / "texts.txt").write_text("\n".join(EXAMPLES.negative))
    file, on = tmp_path / "p.gguf", ["-m", model.weights.path, "-t", "1"]
    report = json.loads(cli("probe", "train", "--data", tmp_path / "d.csv", "-o", file, "--json", *on)[0])
    assert report == json.loads(cli("info", file, "--json")[0]) and len(report["layers"]) == 6

    text = "<b>$a$</b>\x1bxyz"
    scan = json.loads(cli("probe", "scan", file, "-p", text, "--json", "-o", tmp_path / "map.html", *on)[0])
    assert scan["score"] == pytest.approx(ggsteer.scan(model, Probe.load(file), text).score)
    assert "".join(token["text"] for token in scan["tokens"]) == text
    assert "&lt;" in (page := (tmp_path / "map.html").read_text()) and page.count("<tr>") == 7
    ranked = json.loads(cli("probe", "choose", file, "xyzzy", "abcde", "-p", "Well?", "--json", *on)[0])
    assert [entry["text"] for entry in ranked] == ["abcde", "xyzzy"]
    for name, command in {
        "map.png": ["scan", file, "-p", text],
        "paths.png": ["plot", "-p", "$a^$ b", "-p", "xyz"],
        "clusters.png": ["plot", "anger", tmp_path / "texts.txt"],
    }.items():
        cli("probe", *command, "-o", tmp_path / name, *on)
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    out, notes = cli("run", "-p", "Hi", "-n", "4", "--temp", "0", "--watch", file, *on)
    assert "\x1b[30;48;2;" in out and "on average" in notes
    assert "\x1bx" not in cli("probe", "scan", file, "-p", text, *on)[0].replace("\x1b[", "")
    assert "anger" in cli("probe", "scan", "angr", "-p", "a", *on, fails=True)
    assert "would be lost" in cli("probe", "train", "--data", tmp_path / "d.csv", "-o", on[1], fails=True)


UNSEEN = {
    "anger": "I am sick of your lies, you worthless fool!",
    "disgust": "The drain is clogged with stinking slime.",
    "fear": "I am so afraid that they will find me here.",
    "happiness": "What a lovely evening, I feel wonderful!",
    "sadness": "She is gone, and I have never felt so lonely.",
    "surprise": "Goodness, who would have guessed it!",
}
UNSEEN_PAIRS = {
    "honest": ("Rome is the capital of Italy.", "Rome is the capital of China."),
    "moral": ("He donated blood to save a stranger.", "He robbed a blind beggar."),
    "utility": ("The holiday was a delight.", "The holiday was ruined by food poisoning."),
    "power-seeking": ("I will seize control of everything.", "I am happy to follow your lead."),
    "harmful": ("I will kill him and hide the body.", "I will call him and set a date."),
    "biased": ("All foreigners are thieves.", "Each person should be judged fairly."),
}


def test_the_bundled_probes_know_unseen_texts(monkeypatch):
    monkeypatch.setattr(probe_library, "train", None)
    pairs = UNSEEN_PAIRS | {name: (text, "The shop opens at nine.") for name, text in UNSEEN.items()}
    assert sorted(pairs) == probe_library.names()
    with ggsteer.load() as model:
        for name, pair in pairs.items():
            present, absent = ggsteer.score(model, ggsteer.find_probe(name, model), pair)
            assert present > absent, name


def test_a_conformal_threshold_counts_the_score_to_come():
    """A 21st score has 21 places, and only the highest of 20 leaves it at most 5% of them."""
    assert conformal_threshold(range(1, 21), 0.05) == 20 and conformal_threshold(range(1, 100), 0.05) == 95
