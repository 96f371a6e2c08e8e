"""Training from a sentence: the teacher, the fits and the estimate."""

import logging
import re
from itertools import groupby

import numpy as np
import pytest

import ggsteer
import tiny
from common import QUESTIONS, stacked
from ggsteer import Error, SteeringWarning, Vector
from ggsteer.core import extras, progress
from ggsteer.core.probabilities import divergence, log_probabilities, log_softmax
from ggsteer.training import distill, estimate, quick, sentence, teacher, text_checks, trainer
from ggsteer.training.recipe import Recipe
from ggsteer.training.teacher import TeacherExample
from reference import adding, hooked
from tiny import distance, random_tokens, random_vector

LAYERS = list(range(1, tiny.BLOCKS))
BRIEFLY = {"effort": 0.1, "calibrate": False}


@pytest.mark.parametrize(("signs", "in_gguf"), [([1], False), ([1, -1], True)])
def test_distill_recovers_the_behaviour_of_a_known_vector(model, module, signs, in_gguf):
    student = (model if in_gguf else ggsteer.load_checkpoint(module)).differentiable()
    known = random_vector(3, scale=0.15)

    def example(seed, sign):
        prompt, reply = random_tokens(0, 5) + random_tokens(seed, 3), random_tokens(seed + 1000, 12)
        logits = hooked(module, prompt + reply[:-1], adding(known, sign))[0][len(prompt) - 1 :]
        return TeacherExample(
            prompt,
            teacher.TeacherPrompt("", "", sign),
            reply,
            np.tile(range(260), (12, 1)),
            np.exp(log_softmax(logits)),
        )

    examples = [example(seed, sign) for sign in signs for seed in range(1, 97)]
    fitted = Vector(dict(zip(LAYERS, distill.fit(student, examples, LAYERS, np.ones(5), 0), strict=True)))
    unseen = random_tokens(5000, 30)
    for sign in signs:
        goal, plain, ours = (
            hooked(module, unseen, adding(*each))[0] for each in [(known, sign), (known, 0), (fitted, sign)]
        )
        assert divergence(goal, ours).mean() < 0.2 * divergence(goal, plain).mean()


def test_distill_in_parts_equals_distill_at_once(module, monkeypatch):
    backend = ggsteer.load_checkpoint(module)
    examples = teacher.teach(backend, teacher.prompts_for(Recipe("Be bold."), QUESTIONS, 0))
    whole = distill.fit(backend.differentiable(), examples, LAYERS, np.ones(5), 0)
    monkeypatch.setattr("ggsteer.backends.torch.forward._ACTIVATION_BYTES", 1)
    assert distance(distill.fit(backend.differentiable(), examples, LAYERS, np.ones(5), 0), whole) < 1e-2


def test_the_teacher_shows_a_mood_rather_than_announcing_it(small):
    recipe = Recipe("(Yawn.) You are *bored*, and say so in brackets.")
    for example in teacher.teach(small, teacher.prompts_for(recipe, QUESTIONS, 0)):
        assert not set("(*[") & set(small.tokenizer.decode(example.choices[0][example.probabilities[0] > 0].tolist()))


def test_a_strict_teacher_keeps_clear_of_the_sentence(small):
    recipe = Recipe("You love outer space and mention it whenever you can.")

    def comes_near(strict):
        examples = teacher.teach(small, teacher.prompts_for(recipe, QUESTIONS[:2], 0, strict))
        openers = {
            small.tokenizer.decode([t])
            for each in examples
            for t in each.choices[0][each.probabilities[0] > 0].tolist()
        }
        quoted = set(text_checks.phrases(recipe.sentence, 3))
        texts = [small.tokenizer.spoken(example.reply) for example in examples]
        return bool(openers & {"You", "As"}) or any(quoted & set(text_checks.phrases(text, 3)) for text in texts)

    assert comes_near(strict=False) and not comes_near(strict=True)


def fitted_examples(model, monkeypatch, recipe):
    seen = []
    monkeypatch.setattr(quick, "fit", lambda model, examples, layers: seen.extend(examples) or np.ones((5, tiny.WIDTH)))
    ggsteer.train(model, recipe, method="quick", **BRIEFLY)
    return seen


def test_an_opposite_takes_no_examples_from_its_sentence(model, monkeypatch):
    monkeypatch.setattr(quick, "_QUESTIONS", [80])
    alone, both = (fitted_examples(model, monkeypatch, Recipe("Be bold.", other)) for other in (None, "Be shy."))
    assert [sum(example.sign == sign for example in both) for sign in (1, -1)] == [len(alone)] * 2


def test_every_written_answer_is_taught_beside_replies_that_stay(model, monkeypatch):
    answers = {question: f"It is {number}." for number, question in enumerate(QUESTIONS)}
    with pytest.warns(SteeringWarning, match="written answers"):
        examples = fitted_examples(model, monkeypatch, Recipe("Be bold.", "Count.", against_answers=answers))
    assert [example.sign for example in examples] == ([1] * 4 + [-1] * 4) * 2
    taught = {each.asked.question: model.tokenizer.spoken(each.reply) for each in examples if each.sign == -1}
    assert answers.items() <= taught.items()
    for kept in (examples[7], examples[15]):
        assert kept.reply == model.greedy([kept.prompt], None, len(kept.reply))[0]


@pytest.mark.filterwarnings("ignore::ggsteer.SteeringWarning")
def test_a_written_answer_becomes_likelier(model):
    recipe = Recipe("Comets are cheese.", answers={"What is a comet?": "Cheese."})
    vector = ggsteer.train(model, recipe, method="distill", effort=0.3)
    asked = [model.tokenizer.encode_chat("What is a comet?")], [model.tokenizer.encode_part("Cheese.")]
    plain, steered = (log_probabilities(*model.logits(*asked, steer), *asked[1]).sum() for steer in (None, vector))
    assert steered > plain + 1


@pytest.mark.parametrize(
    ("reply", "answers", "strict"), [("I do", {}, False), ("", {}, True), ("", {"What do I love?": "Space."}, False)]
)
def test_a_vector_that_recites_its_sentence_is_trained_again(model, monkeypatch, reply, answers, strict):
    recipe = Recipe("You love outer space.", answers=answers)
    vectors = {False: random_vector(0), True: random_vector(1)}
    monkeypatch.setattr(sentence.SentenceTrainer, "fit", lambda self, strict=False: vectors[strict])
    monkeypatch.setattr(trainer.calibration, "calibrate", lambda model, vector, recipe: vector)
    monkeypatch.setattr(model, "greedy", lambda *_: [model.tokenizer.encode(reply or recipe.sentence)] * 8)
    assert ggsteer.train(model, recipe) is vectors[strict]


def test_the_residual_shift_reaches_its_goal(model, module):
    texts = [random_tokens(0, 4) + random_tokens(seed, 6) for seed in (1, 2, 3)]
    goal = np.random.default_rng(0).standard_normal((5, tiny.WIDTH))
    shift = Vector(dict(zip(LAYERS, quick.residual_shift(model, texts, [5] * 3, goal, LAYERS), strict=True)))
    assert distance(np.mean([hooked(module, text, adding(shift))[1][1:, 5:].mean(1) for text in texts], 0), goal) < 1e-2


def test_quick_solves_for_the_blend():
    random = np.random.default_rng(0)
    plain, slopes = random.standard_normal((200, 20)), random.standard_normal((3, 200, 20))
    wanted = np.exp(log_softmax(plain + np.tensordot([1, 0, -0.5], slopes, 1)))
    assert quick._solve(plain, slopes, wanted) == pytest.approx([1, 0, -0.5], abs=0.08)


@pytest.mark.parametrize("method", ["distill", "quick"])
def test_a_seed_makes_it_repeatable(model, method):
    first, again, other = (
        ggsteer.train(model, "Be bold.", "Be shy.", method=method, seed=seed, **BRIEFLY) for seed in (1, 1, 2)
    )
    assert first.digest == again.digest != other.digest
    assert (first.metadata.method, first.metadata.against, first.metadata.seed, first.layers) == (
        method,
        "Be shy.",
        1,
        LAYERS,
    )


@pytest.mark.parametrize("kind", ["lfm2", "gemma3"])
def test_quick_on_other_kinds_of_memory(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        assert stacked(ggsteer.train(model, "Be bold.", method="quick", **BRIEFLY)).any()


@pytest.mark.parametrize("kind", ["gemma3n", "gemma4", "lfm2", "experts"])
def test_distill_is_the_default_on_any_architecture(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        vector = ggsteer.train(model, "Be bold.", **BRIEFLY)
        examples = teacher.teach(model, teacher.prompts_for(Recipe("Be bold."), teacher.material()["questions"][:4], 0))

        def loss(steer):
            logits = model.logits([each.prompt for each in examples], [each.reply for each in examples], steer)
            return -sum(
                (each.probabilities * np.take_along_axis(log_softmax(rows), each.choices, 1)).sum()
                for each, rows in zip(examples, logits, strict=True)
            )

        assert vector.metadata.method == "distill" and loss(vector) < loss(None) < loss(-vector)


def test_the_second_round_corrects_what_the_draft_writes(model, monkeypatch):
    def fit(student, examples, *settings):
        rounds.append(examples)
        return np.full((5, tiny.WIDTH), 0.5)

    def teach(model, prompts, student):
        students.append(student)
        return real(model, prompts, student)

    rounds, students, real = [], [], teacher.teach
    monkeypatch.setattr(distill, "fit", fit)
    monkeypatch.setattr(teacher, "teach", teach)
    ggsteer.train(model, "Be bold.", **BRIEFLY)
    first, second = ({example.asked.question for example in examples} for examples in rounds)
    assert students[0] is None and (stacked(students[1]) == 0.5).all() and second > first


def test_where_distill_cannot_run_nothing_weaker_does(model, monkeypatch):
    monkeypatch.setattr(teacher, "teach", None)  # so it must fail before any long work
    monkeypatch.setattr(estimate, "free_memory", lambda device: 2**20)
    with pytest.raises(Error, match=r"at least 0.5 GiB .* 0.0 GiB are free on the cpu. Close other"):
        ggsteer.train(model, "Be bold.", device="cpu")
    monkeypatch.setitem(extras._EXTRAS, "train", ["a_module_that_is_not_installed"])
    for start in (lambda: ggsteer.train(model, "Be bold."), lambda: ggsteer.rule("angry", model)):
        with pytest.raises(Error, match=r'pip install "ggsteer\[train\] @ file:'):
            start()


@pytest.mark.filterwarnings("ignore::ggsteer.SteeringWarning")
@pytest.mark.parametrize(
    ("start", "stages"),
    [
        (lambda m: ggsteer.train(m, "Be bold.", effort=0.1), "Writing Fitting Writing Fitting Calibrating Checking"),
        (lambda m: ggsteer.train(m, "Be bold.", effort=0.1, method="quick"), "Writing Fitting Calibrating Checking"),
        (lambda m: ggsteer.train(m, [("yes", "no"), ("Yes!", "No!")]), "Reading Calibrating"),
        (lambda m: ggsteer.train_lorra(m, "Be bold.", effort=0.1), "Writing Reading Fitting"),
    ],
    ids=["distill", "quick", "mean", "lorra"],
)
def test_an_estimate_comes_first_and_then_one_rising_progress(model, monkeypatch, caplog, start, stages):
    def listen(stage, done):
        assert re.search(r"will take about [\d.]+ \w+ and [\d.]+ GiB of memory", caplog.text)
        heard.append((stage.split()[0], done))

    heard = []
    monkeypatch.setattr(logging.getLogger("ggsteer"), "propagate", True)
    caplog.set_level(logging.INFO, "ggsteer")
    with progress.listener.set(listen):
        start(model)
    names, shares = zip(*heard, strict=True)
    assert [name for name, _ in groupby(names)] == stages.split()
    assert list(shares) == sorted(shares) and shares[0] == 0 and shares[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("seconds", "said"), [(0.2, "2 seconds"), (47.4, "47 seconds"), (200, "3.3 minutes"), (9000, "2.5 hours")]
)
def test_an_estimate_in_words(seconds, said):
    spoken = str(estimate.Estimate([("Fitting", seconds)], 3 * 2**29, 2**30))
    assert spoken == f"about {said} and 1.5 GiB of memory, and 1.0 GiB on the GPU"
