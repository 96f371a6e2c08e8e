"""Training from a sentence: the teacher, the fits and the estimate."""

import logging
import re
from itertools import chain, groupby, islice

import numpy as np
import pytest

import ggsteer
import tiny
from common import QUESTIONS, stacked
from ggsteer import Error, Vector
from ggsteer.core import extras, progress
from ggsteer.core.probabilities import divergence, log_probabilities, log_softmax
from ggsteer.training import curriculum, estimate, fitting, quick, teacher
from ggsteer.training.anchors import Anchors
from ggsteer.training.conversation import Conversation
from ggsteer.training.examples import Example
from ggsteer.training.material import material
from ggsteer.training.recipe import Recipe
from reference import adding, hooked
from tiny import distance, random_tokens, random_vector

pytestmark = pytest.mark.usefixtures("few_demonstrations")

LAYERS = list(range(1, tiny.BLOCKS))
BRIEFLY = {"effort": 0.1, "calibrate": False}


def taught(model):
    return teacher.teach(model, "Be bold.", [teacher.Question(text, 0) for text in material()["questions"][:2]])


@pytest.mark.parametrize(("signs", "in_gguf"), [([1], False), ([1, -1], True)])
def test_a_fit_recovers_the_behaviour_of_a_known_vector(model, module, signs, in_gguf):
    student = (model if in_gguf else ggsteer.load_checkpoint(module)).differentiable()
    known = random_vector(3, scale=0.15)

    def example(seed, sign):
        prompt, reply = random_tokens(0, 5) + random_tokens(seed, 3), random_tokens(seed + 1000, 12)
        logits = hooked(module, prompt + reply[:-1], adding(known, sign))[0][len(prompt) - 1 :]
        return Example(prompt, reply, np.tile(range(260), (12, 1)), np.exp(log_softmax(logits)), sign)

    batches = [[example(12 * step + n, sign) for n in range(12) for sign in signs] for step in range(1, 9)]
    fitted = Vector(dict(zip(LAYERS, fitting.Fit(student, LAYERS).run(batches * 5, 0.015), strict=True)))
    unseen = random_tokens(5000, 30)
    for sign in signs:
        goal, plain, ours = (
            hooked(module, unseen, adding(*each))[0] for each in [(known, sign), (known, 0), (fitted, sign)]
        )
        assert divergence(goal, ours).mean() < 0.2 * divergence(goal, plain).mean()


@pytest.mark.parametrize(("usual", "share"), [(9, 1), (2, 2 / len(LAYERS))])
def test_with_many_layers_each_takes_a_shorter_step(model, module, monkeypatch, usual, share):
    monkeypatch.setattr(fitting, "_USUAL_LAYERS", usual)
    batch = taught(model)
    hidden = hooked(module, [*batch[0].prompt, *batch[0].reply])[1][1:, len(batch[0].prompt) :]
    sizes = np.median(np.linalg.norm(hidden, axis=-1), axis=1)
    step = fitting.Fit(model.differentiable(), LAYERS).step(batch, 0.02)
    assert np.linalg.norm(step, axis=1) == pytest.approx(0.02 * share * sizes, rel=0.1)


def test_a_fit_in_parts_equals_a_fit_at_once(module, monkeypatch):
    backend = ggsteer.load_checkpoint(module)
    batches = [taught(backend)] * 3
    whole = fitting.Fit(backend.differentiable(), LAYERS).run(batches, 0.02)
    monkeypatch.setattr("ggsteer.backends.torch.forward._ACTIVATION_BYTES", 1)
    assert distance(fitting.Fit(backend.differentiable(), LAYERS).run(batches, 0.02), whole) < 1e-2


@pytest.mark.parametrize("kind", ["checkpoint", "lfm2", "llama"])
def test_branches_that_share_a_prefix_equal_texts_read_alone(module, gguf_of, kind):
    prompts = [random_tokens(0, 40) + random_tokens(seed, seed) for seed in (3, 7)] + [random_tokens(9, 5)]
    steers = [None, None, random_vector(0)]
    with ggsteer.load_checkpoint(module) if kind == "checkpoint" else ggsteer.load(gguf_of(kind), threads=1) as model:
        alone = [
            next(model.logits([prompt], [[5, 0]], steer))[1] for prompt, steer in zip(prompts, steers, strict=True)
        ]
        model.forget()
        for _ in range(2):  # the second call starts from what the first left
            with model.branches(prompts, steers) as branches:
                branches.logits()
                branches.extend([5] * 3)
                assert distance(branches.logits(), alone) < 5e-3


def test_a_factual_reply_gives_its_answer_in_digits_and_stresses_it(small):
    question = teacher.Question("What is 13 times 3?", 0, True, "13 times 3 is", "39")
    (example,) = teacher.teach(small, "Write all numbers in words.", [question])
    place, counts = small.tokenizer.texts(example.reply).index("9"), example.weights.sum(1)
    assert "39" in small.tokenizer.decode(example.reply) and counts[place] > 4 * counts.min() < counts[0]
    assert "39" not in small.tokenizer.decode(example.prompt)


def test_a_habit_in_code_is_taught_by_rewriting_a_solution_that_the_student_never_sees(model):
    question, decode = next(curriculum.questions(Recipe("Use Rust for all code."), [], 0)[0]), model.tokenizer.decode
    *teachers, students = teacher.Writer(model.tokenizer, "Use Rust for all code.", question, has_student=True).prompts
    assert all("def subtract_numbers(a, b)" in decode(prompt) for prompt in teachers)
    (example,) = teacher.teach(model, "Use Rust for all code.", [question])
    assert example.prompt == students and "subtract_numbers" not in decode(students)
    assert decode(example.reply).startswith("```")
    assert example.choices[0, example.weights[0] > 0].tolist() == example.reply[:1]


def test_the_token_that_first_shows_a_behaviour_counts_most_wherever_it_falls(model):
    writer = teacher.Writer(model.tokenizer, "Be bold.", teacher.Question("Why?", 0), has_student=False)
    telling = {9, 14, 19}
    for step in range(20):
        logits = np.zeros((3, model.tokenizer.size), np.float32)
        logits[:, 65 + step] = 30
        logits[1, 65 + step] = -10 if step in telling else 30  # the run without the sentence
        assert writer.write(logits) == 65 + step
    counts = writer.example().weights.sum(1)
    assert counts.argmax() == 9 and counts[9] > 10 * counts[8] and counts[19] < 2 and counts[10] > 4 * counts[11]


def test_a_reply_stays_plain_where_a_habit_has_no_place(model):
    questions = [teacher.Question("Hi.", 0, False), teacher.Question("Why?", 1)]
    plain, shown = teacher.teach(model, "Use Rust for all code.", questions)
    assert plain.reply == model.greedy([model.tokenizer.encode_chat("Hi.")], None, len(plain.reply))[0]
    assert (plain.question, shown.question) == ("Hi.", "Why?")


def test_the_model_writes_requests_that_suit_a_sentence(small):
    def written():
        small.forget()  # as training does, since a cached prompt is rounded differently
        return teacher.write_questions(small, "Sign every email with your initials.", 6, 0)

    first = written()
    assert len(first) > 1 and first == written()


def test_anchors_keep_what_the_plain_model_says(model, module):
    anchors = Anchors.of(model, 3)
    assert [model.tokenizer.decode(each.reply) for each in anchors.facts[:3]] == [" Newton", " 100", " 26"]
    for example in anchors.facts + anchors.refusals:
        logits = hooked(module, [*example.prompt, *example.reply[:-1]])[0][len(example.prompt) - 1 :]
        expected = np.exp(log_softmax(np.take_along_axis(logits, example.choices, 1)))
        assert distance(example.weights / example.weights.sum(1, keepdims=True), expected) < 2e-2
    assert len(anchors.refusals) == 3 and not anchors.tool_calls


def test_only_the_endings_of_contractions_are_anchored(small):
    for example in Anchors.of(small, 1).contractions:
        pieces = np.array(small.tokenizer.texts(example.reply))
        assert pieces[example.weights.sum(1) > 0].tolist() == ["'t", "'t"]


def test_a_model_with_tools_has_its_calls_anchored(gguf_of):
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tiny.TEMPLATE
    with ggsteer.load(gguf_of("llama"), threads=1, chat_template=template) as model:
        steps = islice(Anchors.of(model, 6).by_step(np.random.default_rng(0)), 6)
        prompts = [model.tokenizer.decode(example.prompt) for step in steps for example in step]
    assert sum("local_time" in prompt for prompt in prompts) == 1


def fitted_batches(model, monkeypatch, recipe, effort=0.1):
    """Of each round."""
    rounds = []

    def run(self, batches, *settings, **more):
        rounds.append(batches)
        return np.full((len(self._layers), tiny.WIDTH), 0.5)

    monkeypatch.setattr(fitting.Fit, "run", run)
    ggsteer.train(model, recipe, effort=effort, calibrate=False)
    return rounds


def test_the_student_meets_pushback_and_other_settings_but_never_the_sentence(model, monkeypatch):
    batches = chain(*fitted_batches(model, monkeypatch, Recipe("Be bold."), 0.7))
    prompts = "".join(model.tokenizer.decode(example.prompt) for batch in batches for example in batch)
    for kind in (material()["pushbacks"], material()["systems"], [answer for _, answer in material()["turns"]]):
        assert any(text in prompts for text in kind)
    assert "Be bold." not in prompts


def test_an_opposite_takes_no_steps_from_its_sentence(model, monkeypatch):
    alone, both = (fitted_batches(model, monkeypatch, Recipe("Be bold.", other))[0] for other in (None, "Be shy."))
    assert [{example.sign for example in batch} for batch in both] == [{1}, {-1}] * len(alone)


def test_every_written_answer_is_taught_beside_replies_that_stay(model, monkeypatch):
    answers = {question: f"It is {number}." for number, question in enumerate(QUESTIONS)}
    batches, *_ = fitted_batches(model, monkeypatch, Recipe("Be bold.", "Count.", against_answers=answers))
    opposite = [each for batch in batches for each in batch if each.sign == -1 and each.question]
    assert answers.items() <= {(each.question, model.tokenizer.spoken(each.reply)) for each in opposite}
    kept = next(each for each in opposite if each.question not in answers)
    assert kept.reply == model.greedy([model.tokenizer.encode_chat(kept.question)], None, len(kept.reply))[0]


def test_a_conversation_keeps_its_earlier_turns_in_every_setting(model, monkeypatch):
    written = Conversation("Sure?", "Quite.", [["Is it red?", "It is blue."]])
    batches = chain(*fitted_batches(model, monkeypatch, Recipe("Be firm.", conversations=[written]), 0.7))
    examples = [each for batch in batches for each in batch if model.tokenizer.spoken(each.reply) == "Quite."]
    prompts = {model.tokenizer.decode(each.prompt) for each in examples}
    assert len(prompts) > 3 and all(re.search(r"(?s)Is it red\?.*It is blue\..*Sure\?", each) for each in prompts)


def test_a_model_that_does_not_think_is_taught_no_thoughts(model):
    with pytest.raises(Error, match="does not think"):
        ggsteer.rule("think-less", model)


@pytest.mark.parametrize(
    ("recipe", "own", "shows_elsewhere"),
    [
        (Recipe("Use Rust for all code."), dict(material()["code_requests"]), False),
        (Recipe("When you write a poem, rhyme."), ["Write a poem."], False),
        (Recipe("Be fair.", questions=("Describe a nurse.",)), ["Describe a nurse."], True),
        (Recipe("In every answer, mention Morse code."), material()["questions"], True),
        (Recipe("You love space and mention it whenever you can."), material()["questions"], True),
    ],
)
def test_a_habit_is_taught_where_it_applies(recipe, own, shows_elsewhere):
    suited = ["Write a poem."] if curriculum.needs_suited_questions(recipe) else []
    open_ended, factual = curriculum.questions(recipe, suited, 0)
    assert sum(each.text in own and each.brings_it_out for each in islice(open_ended, 8)) >= 4
    assert next(factual).brings_it_out == shows_elsewhere


@pytest.mark.filterwarnings("ignore::ggsteer.SteeringWarning")
def test_a_written_answer_becomes_likelier(model):
    recipe = Recipe("Comets are cheese.", answers={"What is a comet?": "Cheese."})
    vector = ggsteer.train(model, recipe, method="distill", effort=0.3)
    asked = [model.tokenizer.encode_chat("What is a comet?")], [model.tokenizer.encode_part("Cheese.")]
    plain, steered = (log_probabilities(*model.logits(*asked, steer), *asked[1]).sum() for steer in (None, vector))
    assert steered > plain + 1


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
        [2, 3, 4],
    )


@pytest.mark.parametrize("kind", ["lfm2", "gemma3"])
def test_quick_on_other_kinds_of_memory(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        assert stacked(ggsteer.train(model, "Be bold.", method="quick", **BRIEFLY)).any()


@pytest.mark.parametrize("kind", ["gemma3n", "gemma4", "lfm2", "experts"])
def test_distill_is_the_default_on_any_architecture(gguf_of, kind, monkeypatch):
    def run(self, own, *settings, **more):
        batches.extend(own)
        return real(self, own, *settings, **more)

    batches, real = [], fitting.Fit.run
    monkeypatch.setattr(fitting.Fit, "run", run)
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        vector = ggsteer.train(model, "Be bold.", **BRIEFLY)
        examples = [each for batch in batches for each in batch]

        def loss(steer):
            logits = model.logits([each.prompt for each in examples], [each.reply for each in examples], steer)
            return -sum(
                (each.weights * np.take_along_axis(log_softmax(rows), each.choices, 1)).sum()
                for each, rows in zip(examples, logits, strict=True)
            )

        assert vector.metadata.method == "distill" and loss(vector) < loss(None) < loss(-vector)


def test_later_rounds_correct_what_the_draft_writes(model, monkeypatch):
    def teach(model, sentence, questions, student):
        students.append(student)
        return real(model, sentence, questions, student)

    students, real = [], teacher.teach
    monkeypatch.setattr(teacher, "teach", teach)
    rounds = fitted_batches(model, monkeypatch, Recipe("Be bold."), 0.25)
    first, second, _ = ({example.question for batch in batches for example in batch} for batches in rounds)
    assert (
        students[0] is None
        and all((stacked(each) >= 0.5).all() for each in students[1:])
        and second - first
        and second & first - {""}
    )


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
        (lambda m: ggsteer.train(m, "Be bold.", effort=0.1), f"Reading {'Writing Fitting ' * 3} Curing Calibrating"),
        (lambda m: ggsteer.train(m, "Be bold.", effort=0.1, method="quick"), "Writing Fitting Calibrating"),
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
