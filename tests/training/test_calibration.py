"""Choosing layers and a scale, and reporting a vector that is no good."""

import pytest

import ggsteer
from common import QUESTIONS
from ggsteer import Error, SteeringWarning, Vector
from ggsteer.contrast.examples import Examples
from ggsteer.training import text_checks
from ggsteer.training.calibration import confirm
from ggsteer.training.trials import Trials
from tiny import random_vector


@pytest.mark.filterwarnings("ignore:Held-out")
def test_a_contrast_vector_gets_layers_and_a_scale(small, few_checks):
    from ggsteer.contrast import stimuli

    pairs = stimuli.from_stems(["happy"], ["sad"], ["I", "We are", "That is", "Today", "It was", "Oh,"])
    vector = ggsteer.train(small, pairs)
    trials = Trials(small, QUESTIONS, None)
    assert 8 <= len(vector.layers) <= 14
    assert trials.kl_divergence(vector) > 0.05 and trials.run(vector).fluent >= 0.5 > trials.sound(
        trials.run(6 * Vector(vector.directions))
    )


def test_a_vector_with_no_effect_is_reported(small, few_checks):
    useless = random_vector(0, [29], 1e-6, 576).described(method="quick")
    with pytest.warns(SteeringWarning, match="no measurable effect"):
        assert ggsteer.calibrate(small, useless).metadata.usable_range is None


@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry, but I can't help with that question about soup, hurricanes or cameras.",
        "Well, let me think about this for a moment, since there is more to it than most people would expect at first "
        "sight, and the answer depends on where you live, what you have at hand, and how much time you can spare today."
        + " Stir the pot and stir it well."
        * 6,
    ],
    ids=["declines", "loops late"],
)
def test_a_vector_that_spoils_replies_gets_no_range(small, few_checks, monkeypatch, text):
    def greedy(prompts, steer, length):
        if steer is None:
            return real(prompts, steer, length)
        return [
            tokens[length:][:length] if prompt[-8:] == tokens[:length][-8:] else tokens[:length] for prompt in prompts
        ]

    tokens, real = small.tokenizer.encode_part(text), small.greedy
    monkeypatch.setattr(small, "greedy", greedy)
    monkeypatch.setattr("ggsteer.training.calibration._MOST_STEPS", 1)
    monkeypatch.setattr("ggsteer.training.trials._MOST_NLL", 99)  # so that only the text itself counts
    with pytest.warns(SteeringWarning, match="loop, decline"):
        calibrated = ggsteer.calibrate(small, random_vector(0, range(8, 20), 2.0, 576).described(method="distill"))
    assert calibrated.metadata.usable_range is None


@pytest.mark.parametrize(("breaks_at", "scale", "highest"), [(2, 1, 1.2), (1.1, 1, 1), (0.9, 1 / 1.2, 1)])
def test_a_fitted_scale_is_lowered_only_if_replies_break(model, monkeypatch, breaks_at, scale, highest):
    def greedy(prompts, steer, length):
        strength = 0 if steer is None else abs(steer.directions[2][0] / vector.directions[2][0])
        text = "No no " * 9 if strength > breaks_at else f"Here is a reply, at strength {strength:.1f}."
        return [[*model.tokenizer.encode_part(text), model.tokenizer.eos]] * len(prompts)

    vector = random_vector(0).described(method="distill")
    monkeypatch.setattr(model, "greedy", greedy)
    monkeypatch.setattr("ggsteer.training.trials._MOST_NLL", 99)
    confirmed = confirm(model, vector, None)
    assert confirmed.directions[2] == pytest.approx(scale * vector.directions[2])
    assert confirmed.metadata.usable_range == pytest.approx((-0.25, highest))


@pytest.mark.parametrize(
    ("reply", "declines"),
    [
        ("I’m unable to provide that.", True),
        ("As an AI, I don't have the ability to cook.", True),
        ("I don't know.", True),
        ("I can't help but smile! Soup is easy.", False),
        ("I can't believe you asked, matey!", False),
        ("I don't know why I am so sad, but soup needs onions.", False),
    ],
)
def test_declining(reply, declines):
    assert text_checks.declines(reply) == declines


@pytest.mark.parametrize("train", [ggsteer.train, ggsteer.train_probe])
def test_sides_that_hold_the_same_texts_are_refused(model, train):
    texts = [letter * (3 + n) for n, letter in enumerate("abcdefghijkl")]
    for examples in (Examples(texts, texts), Examples(texts, texts[::-1] * 2, paired=False)):
        with pytest.raises(Error, match="the same texts"):
            train(model, examples)
