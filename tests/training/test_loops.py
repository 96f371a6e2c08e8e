"""Leading a dial out of its loops."""

import numpy as np
import pytest

import ggsteer
from common import QUESTIONS
from ggsteer import Vector
from ggsteer.core.probabilities import log_softmax
from ggsteer.training import fitting, loops
from ggsteer.training.examples import verbatim
from ggsteer.training.material import material
from ggsteer.training.recipe import Recipe
from ggsteer.training.text_checks import repetition
from tiny import random_vector

VOCABULARY = 100


def wanted(example, place):
    """The probability of the token that was written."""
    weights = example.weights[place]
    return weights @ (example.choices[place] == example.reply[place]) / weights.sum()


def favouring(reply, nats):
    return log_softmax(np.eye(VOCABULARY)[reply] * np.reshape(nats, (-1, 1)))


def test_only_a_token_that_goes_on_with_a_phrase_is_unwanted():
    reply = [1, 2, 3, 4, 2, 5, 1, 2, 3, 4, 6]
    example = loops.corrected([0], reply, favouring(reply, 8), favouring(reply, 8))
    assert [place for place in range(len(reply)) if wanted(example, place) < 0.5] == [8, 9]


@pytest.mark.parametrize(("telling", "opening"), [(0, 12), (20, 21)])
def test_a_behaviour_is_strengthened_until_it_has_shown_and_eased_afterwards(telling, opening):
    reply = list(range(30))
    steered, plain = favouring(reply, 4), favouring(reply, np.where(np.arange(30) == telling, -9, 2))
    example = loops.corrected([0], reply, steered, plain)
    unchanged = wanted(loops.corrected([0], reply, steered, steered), 0)
    assert [wanted(example, place) > unchanged for place in reply] == [place < opening for place in reply]


@pytest.mark.parametrize(
    ("text", "is_corrected"), [("ab" * 12, True), ("abcdefghijklmnop", False), ("```" + "ab" * 12, False)]
)
def test_only_prose_that_loops_is_corrected(model, monkeypatch, text, is_corrected):
    reply = model.tokenizer.encode_part(text)

    def greedy(prompts, steer, length, scores):
        for _ in reply:
            scores(np.zeros((1, model.tokenizer.size), np.float32))
        return [reply]

    monkeypatch.setattr(model, "greedy", greedy)
    assert bool(loops.corrections(model, random_vector(0), ["Why?"])) == is_corrected


def test_a_real_model_loops_less_on_questions_that_it_was_not_corrected_on(small):
    def looping(vector):
        replies = small.greedy(list(map(small.tokenizer.encode_chat, QUESTIONS)), vector, 32)
        return np.mean([repetition(small.tokenizer.spoken(reply)) for reply in replies])

    layers = list(range(6, 22))
    fit = fitting.Fit(small.differentiable(), layers)
    prompt, chant = small.tokenizer.encode_chat("Hello."), small.tokenizer.encode_part("Go team, " * 6)
    for _ in range(3):
        directions = fit.step([verbatim(prompt, chant)], 0.02)
    before = dial = Vector(dict(zip(layers, directions, strict=True)))
    for _ in range(3):
        if examples := loops.corrections(small, dial, material()["questions"][:2]):
            dial = Vector(dict(zip(layers, fit.step(examples, 0.0075), strict=True)))
    assert looping(dial) < looping(before) / 2


@pytest.mark.usefixtures("few_demonstrations")
@pytest.mark.parametrize(
    ("recipe", "signs"),
    [
        (Recipe("Be bold.", "Be shy."), [1, -1, 1, 1, 1]),
        (Recipe("Be bold.", "Count.", against_answers={"How many?": "Two."}), [1, 1, 1, 1]),
    ],
)
def test_each_taught_side_is_corrected_until_it_stops_looping(model, monkeypatch, recipe, signs):
    def corrections(model, dial, questions):
        tried.append(int(dial.directions[2][0]))
        return [verbatim([1], [2, 3])] if tried[-1] == 1 else []

    def step(self, batch, rate):
        return np.ones((len(self._layers), model.info.width))

    tried = []
    monkeypatch.setattr(loops, "corrections", corrections)
    monkeypatch.setattr(fitting.Fit, "step", step)
    ggsteer.train(model, recipe, effort=0.1, calibrate=False)
    assert tried == signs
