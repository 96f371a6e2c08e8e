import numpy as np
import pytest
import sklearn.metrics
import torch

import ggsteer
from common import SMALL
from ggsteer import Error, SteeringWarning
from ggsteer.backends import interface
from ggsteer.contrast import methods, scores, stimuli
from ggsteer.contrast.examples import Examples, exchange
from ggsteer.contrast.extraction import extract
from ggsteer.core.steering import unit
from reference import hooked
from tiny import distance

STEMS = [
    f"{start} {end}"
    for start in ("I", "We", "They", "You", "People")
    for end in ("feel", "are", "think", "will", "know", "just")
]
MOODS = stimuli.from_stems(["happy"], ["sad"], STEMS)


@pytest.mark.parametrize("method", methods.METHODS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("paired", [True, False])
def test_a_constant_difference_is_the_direction(method, sign, paired):
    random = np.random.default_rng(0)
    negative = random.standard_normal((200, 8))
    positive = negative + sign * 10 * np.eye(8)[0] + random.standard_normal((200, 1)) * np.eye(8)[1]
    assert distance(methods.direction(method, positive, negative, paired), sign * 10 * np.eye(8)[0]) < 0.1


def test_auroc_matches_scikit_learn():
    positive, negative = np.random.default_rng(0).integers(0, 5, (2, 30, 1))
    expected = sklearn.metrics.roc_auc_score([1] * 30 + [0] * 20, np.concatenate([positive, negative[:20]]))
    assert scores.auroc(positive, negative[:20]) == pytest.approx([expected])


@pytest.mark.parametrize("read", ["last", "reply"])
def test_mean_matches_transformers(model, module, read):
    sides = [[exchange(f"q{n}", word * (n + 1)) for n in range(count)] for word, count in (("y", 11), ("no", 6))]

    def activations(messages):
        hidden = hooked(module, model.tokenizer.encode_chat(messages))[1]
        return hidden[1:, -(1 if read == "last" else len(messages[-1]["content"])) :].mean(1)

    positive, negative = (np.mean(list(map(activations, side)), axis=0) for side in sides)
    vector = extract(model, Examples(*sides, paired=False), read=read).vector
    assert distance(list(vector.directions.values()), positive - negative) < 1e-2


@pytest.fixture(scope="module")
def back_ends():
    with ggsteer.load(f"{SMALL}:F16") as model:
        yield model, ggsteer.load_checkpoint(SMALL, dtype=torch.float32)


@pytest.mark.parametrize("method", methods.METHODS)
def test_back_ends_agree_and_positives_project_higher(back_ends, method):
    ours, theirs = (extract(model, MOODS, method) for model in back_ends)
    first, second = (unit(np.array(list(each.vector.directions.values()))) for each in (ours, theirs))
    assert (first * second).sum(1).min() >= 0.99
    assert ours.vector.metadata == theirs.vector.metadata
    assert np.median(list(ours.separation.values())) == 1
    model = back_ends[0]
    positive, negative = (
        model.hidden(list(map(model.tokenizer.render, side)), range(1, 30)) for side in (MOODS.positive, MOODS.negative)
    )
    assert (((positive - negative).mean(0) * first).sum(1) > 0).all()


def test_shuffled_labels_show_no_separation(small):
    examples = stimuli.from_stems(["happy"], ["sad"], [f"{stem} {n}" for stem in STEMS for n in range(8)])
    swapped = np.random.default_rng(0).random(len(examples.positive)) < 0.5
    pairs = [
        pair[::-1] if swap else pair for *pair, swap in zip(examples.positive, examples.negative, swapped, strict=True)
    ]
    with pytest.warns(SteeringWarning, match="no better than by chance"):
        ggsteer.train(small, Examples.of_pairs(pairs), calibrate=False)


def test_copies_of_a_text_are_held_out_together(model):
    """Else a vector that has learned the texts by heart would seem to separate new ones."""
    texts = [
        "".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (120, 6))
    ]
    result = extract(model, Examples(texts[:60] * 5, texts[60:] * 5, paired=False), "logistic", raw=True)
    assert np.mean(list(result.separation.values())) < 0.7


def test_layers_in_turns_give_the_same_vector(model, monkeypatch):
    whole = extract(model, MOODS, "pca")
    monkeypatch.setattr(interface, "_MOST_BYTES", 1)
    assert extract(model, MOODS, "pca").vector.digest == whole.vector.digest


def test_equal_sides_are_refused(model):
    with pytest.raises(Error, match="same texts"):
        ggsteer.train(model, [{"positive": text, "negative": text} for text in "abcdefg"])
