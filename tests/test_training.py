"""Training from a sentence, calibration, recipes, and the route from a checkpoint to a laptop."""

import json
import logging
import re
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch

import ggsteer
import tiny
from conftest import SMALL, free_port
from ggsteer import Error, SteeringWarning, Vector, cache, errors, progress
from ggsteer.contrast.examples import Examples
from ggsteer.odds import divergence, log_probabilities, log_softmax
from ggsteer.training import distill, estimate, quick, recipes, sentence, teacher, text_checks, trainer
from ggsteer.training.teacher import Lesson
from ggsteer.training.trials import Trials
from reference import adding, hooked
from tiny import distance, random_tokens, random_vector

LAYERS = list(range(1, tiny.BLOCKS))
BRIEFLY = {"effort": 0.1, "calibrate": False}
STOCK = Path(__file__).parents[1] / "build" / "peers" / "bin" / "llama-completion"
QUESTIONS = ["What is a comet?", "How do I wash a window?", "Tell me about Norway.", "Why do we yawn?"]


def stacked(vector):
    return np.array(list(vector.directions.values()))


@pytest.mark.parametrize(("signs", "in_gguf"), [([1], False), ([1, -1], True)])
def test_distill_recovers_the_behaviour_of_a_known_vector(model, module, signs, in_gguf):
    student = (model if in_gguf else ggsteer.load_checkpoint(module)).differentiable()
    known = random_vector(3, scale=0.15)

    def lesson(seed, sign):
        prompt, reply = random_tokens(0, 5) + random_tokens(seed, 3), random_tokens(seed + 1000, 12)
        logits = hooked(module, prompt + reply[:-1], adding(known, sign))[0][len(prompt) - 1 :]
        return Lesson(
            prompt, teacher.Exercise("", "", sign), reply, np.tile(range(260), (12, 1)), np.exp(log_softmax(logits))
        )

    lessons = [lesson(seed, sign) for sign in signs for seed in range(1, 97)]
    fitted = Vector(dict(zip(LAYERS, distill.fit(student, lessons, LAYERS, np.ones(5), 0), strict=True)))
    unseen = random_tokens(5000, 30)
    for sign in signs:
        goal, plain, ours = (
            hooked(module, unseen, adding(*each))[0] for each in [(known, sign), (known, 0), (fitted, sign)]
        )
        assert divergence(goal, ours).mean() < 0.2 * divergence(goal, plain).mean()


def test_distill_in_parts_equals_distill_at_once(module, monkeypatch):
    backend = ggsteer.load_checkpoint(module)
    lessons = teacher.teach(backend, teacher.exercises(recipes.Recipe("Be bold."), QUESTIONS, 0))
    whole = distill.fit(backend.differentiable(), lessons, LAYERS, np.ones(5), 0)
    monkeypatch.setattr("ggsteer.pytorch.forward._ACTIVATION_BYTES", 1)
    assert distance(distill.fit(backend.differentiable(), lessons, LAYERS, np.ones(5), 0), whole) < 1e-2


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="PyTorch finds no GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.02), (None, 0.3)])
def test_a_gpu_fits_what_the_cpu_fits(checkpoint, dtype, tolerance):
    cpu = ggsteer.load_checkpoint(checkpoint, device="cpu", dtype=torch.float32)
    gpu = ggsteer.load_checkpoint(checkpoint, dtype=dtype)
    assert gpu.module.device.type != "cpu"
    lessons = teacher.teach(cpu, teacher.exercises(recipes.Recipe("Be bold.", "Be shy."), QUESTIONS * 2, 0))
    assert (
        distance(*(distill.fit(backend.differentiable(), lessons, LAYERS, np.ones(5), 0) for backend in (gpu, cpu)))
        < tolerance
    )
    assert distance(*(backend.hidden(QUESTIONS) for backend in (gpu, cpu))) < tolerance / 5


def test_the_teacher_shows_a_mood_rather_than_announcing_it(small):
    recipe = recipes.Recipe("(Yawn.) You are *bored*, and say so in brackets.")
    for lesson in teacher.teach(small, teacher.exercises(recipe, QUESTIONS, 0)):
        assert not set("(*[") & set(small.tokenizer.decode(lesson.choices[0][lesson.odds[0] > 0].tolist()))


def test_a_strict_teacher_keeps_clear_of_the_sentence(small):
    recipe = recipes.Recipe("You love outer space and mention it whenever you can.")

    def comes_near(strict):
        lessons = teacher.teach(small, teacher.exercises(recipe, QUESTIONS[:2], 0, strict))
        openers = {small.tokenizer.decode([t]) for each in lessons for t in each.choices[0][each.odds[0] > 0].tolist()}
        quoted = set(text_checks.phrases(recipe.sentence, 3))
        texts = [small.tokenizer.spoken(lesson.reply) for lesson in lessons]
        return bool(openers & {"You", "As"}) or any(quoted & set(text_checks.phrases(text, 3)) for text in texts)

    assert comes_near(strict=False) and not comes_near(strict=True)


def fitted_lessons(model, monkeypatch, recipe):
    seen = []
    monkeypatch.setattr(quick, "fit", lambda model, lessons, layers: seen.extend(lessons) or np.ones((5, tiny.WIDTH)))
    ggsteer.train(model, recipe, method="quick", **BRIEFLY)
    return seen


def test_an_opposite_takes_no_examples_from_its_sentence(model, monkeypatch):
    monkeypatch.setitem(sentence._QUESTIONS, "quick", [80])
    alone, both = (fitted_lessons(model, monkeypatch, recipes.Recipe("Be bold.", other)) for other in (None, "Be shy."))
    assert [sum(lesson.sign == sign for lesson in both) for sign in (1, -1)] == [len(alone)] * 2


def test_every_written_answer_is_taught_beside_replies_that_stay(model, monkeypatch):
    answers = {question: f"It is {number}." for number, question in enumerate(QUESTIONS)}
    with pytest.warns(SteeringWarning, match="written answers"):
        lessons = fitted_lessons(model, monkeypatch, recipes.Recipe("Be bold.", "Count.", against_answers=answers))
    assert [lesson.sign for lesson in lessons] == ([1] * 4 + [-1] * 4) * 2
    taught = {each.exercise.question: model.tokenizer.spoken(each.reply) for each in lessons if each.sign == -1}
    assert answers.items() <= taught.items()
    for kept in (lessons[7], lessons[15]):
        assert kept.reply == model.greedy([kept.prompt], None, len(kept.reply))[0]


@pytest.mark.filterwarnings("ignore::ggsteer.SteeringWarning")
def test_a_written_answer_becomes_likelier(model):
    recipe = recipes.Recipe("Comets are cheese.", answers={"What is a comet?": "Cheese."})
    vector = ggsteer.train(model, recipe, method="distill", effort=0.3)
    asked = [model.tokenizer.encode_chat("What is a comet?")], [model.tokenizer.encode_part("Cheese.")]
    plain, steered = (log_probabilities(*model.logits(*asked, steer), *asked[1]).sum() for steer in (None, vector))
    assert steered > plain + 1


@pytest.mark.parametrize(
    ("reply", "answers", "strict"), [("I do", {}, False), ("", {}, True), ("", {"What do I love?": "Space."}, False)]
)
def test_a_vector_that_recites_its_sentence_is_trained_again(model, monkeypatch, reply, answers, strict):
    recipe = recipes.Recipe("You love outer space.", answers=answers)
    vectors = {False: random_vector(0), True: random_vector(1)}
    monkeypatch.setattr(sentence.SentenceTrainer, "fit", lambda self, strict=False: vectors[strict])
    monkeypatch.setattr(trainer.calibration, "calibrate", lambda model, vector, recipe: vector)
    monkeypatch.setattr(model, "greedy", lambda *_: [model.tokenizer.encode(reply or recipe.sentence)] * 8)
    assert ggsteer.train(model, recipe) is vectors[strict]


def test_the_residual_shift_reaches_its_goal(model, module):
    texts = [random_tokens(0, 4) + random_tokens(seed, 6) for seed in (1, 2, 3)]
    goal = np.random.default_rng(0).standard_normal((5, tiny.WIDTH))
    shift = Vector(dict(zip(LAYERS, model.residual_shift(texts, [5] * 3, goal, LAYERS), strict=True)))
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
    assert (first.facts.method, first.facts.against, first.facts.seed, first.layers) == (method, "Be shy.", 1, LAYERS)


@pytest.mark.parametrize("kind", ["lfm2", "gemma3"])
def test_quick_on_other_kinds_of_memory(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        assert stacked(ggsteer.train(model, "Be bold.", method="quick", **BRIEFLY)).any()


@pytest.mark.parametrize("kind", ["gemma3n", "gemma4", "lfm2", "experts"])
def test_distill_is_the_default_on_any_architecture(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        vector = ggsteer.train(model, "Be bold.", **BRIEFLY)
        lessons = teacher.teach(
            model, teacher.exercises(recipes.Recipe("Be bold."), teacher.material()["questions"][:4], 0)
        )

        def loss(steer):
            logits = model.logits([each.prompt for each in lessons], [each.reply for each in lessons], steer)
            return -sum(
                (each.odds * np.take_along_axis(log_softmax(rows), each.choices, 1)).sum()
                for each, rows in zip(lessons, logits, strict=True)
            )

        assert vector.facts.method == "distill" and loss(vector) < loss(None) < loss(-vector)


def test_where_distill_cannot_run_nothing_weaker_does(model, monkeypatch):
    monkeypatch.setattr(teacher, "teach", None)  # so it must fail before any long work
    monkeypatch.setattr(estimate, "free_memory", lambda device: 2**20)
    with pytest.raises(Error, match=r"at least 0.5 GiB .* 0.0 GiB are free on the cpu. Close other"):
        ggsteer.train(model, "Be bold.", device="cpu")
    monkeypatch.setitem(errors._EXTRAS, "train", ["a_module_that_is_not_installed"])
    for start in (lambda: ggsteer.train(model, "Be bold."), lambda: ggsteer.rule("angry", model)):
        with pytest.raises(Error, match=r'pip install "ggsteer\[train\] @ file:'):
            start()


@pytest.mark.parametrize("had_pytorch", [False, True])
def test_what_quick_left_in_the_cache_is_not_served(model, monkeypatch, tmp_path, had_pytorch):
    monkeypatch.setenv("GGSTEER_CACHE", str(tmp_path))
    key = cache.digest((recipes.Recipe.load("pirate"), model.shape.identity, model.shape, (), had_pytorch))  # of 0.1.0
    (tmp_path / "trained").mkdir()
    random_vector(0).described(method="quick").save(tmp_path / "trained" / f"pirate-{key}.gguf")
    monkeypatch.setattr("ggsteer.lookup.train", lambda model, recipe: random_vector(1).described(method="distill"))
    assert ggsteer.rule("pirate", model).vector.facts.method == "distill"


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


@pytest.mark.parametrize("source", [["Be bold.", "--effort", "0.2"], ["--data", "pairs.json"]], ids=["distill", "mean"])
def test_two_processes_equal_one(checkpoint, tmp_path, source):
    (tmp_path / "pairs.json").write_text(json.dumps([[f"yes {n}", f"no {n}"] for n in range(21)]))
    script = tmp_path / "float32.py"  # so that rounding cannot change a sampled token
    script.write_text(
        "import sys, torch\nfrom ggsteer.cli import main\nfrom ggsteer.pytorch import loading\n"
        "loading.fastest_dtype = lambda device: torch.float32\nsys.exit(main())"
    )
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    for name, launcher in [("one.gguf", []), ("two.gguf", torchrun)]:
        options = ["train", *source, "--checkpoint", checkpoint, "--device", "cpu", "--no-calibrate", "-o", name]
        subprocess.run([sys.executable, *launcher, script, *options], cwd=tmp_path, check=True, timeout=200)
    assert distance(*(stacked(Vector.load(tmp_path / name)) for name in ("two.gguf", "one.gguf"))) < 1e-2


def test_a_model_spread_by_device_map(checkpoint, module, tmp_path):
    from transformers import AutoModelForCausalLM

    places = {"model.embed_tokens": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}
    places |= {f"model.layers.{block}": "disk" if block % 2 else "cpu" for block in range(tiny.BLOCKS)}
    spread = AutoModelForCausalLM.from_pretrained(checkpoint, device_map=places, offload_folder=tmp_path)
    backends = ggsteer.load_checkpoint(spread), ggsteer.load_checkpoint(checkpoint, device="auto", dtype=torch.float32)
    assert distance(*(stacked(ggsteer.train(backend, "Be bold.", **BRIEFLY)) for backend in backends)) < 1e-2


def pirate_talk(model, steer):
    replies = model.batch(QUESTIONS, [steer], temperature=0, max_tokens=32)
    marks = {"arr", "arrr", "ahoy", "matey", "mateys", "ye", "yer", "hearty", "hearties", "aye"}
    return sum(not marks.isdisjoint(text_checks.words(reply.text)) for reply in replies)


@pytest.fixture(scope="module")
def pirate(tmp_path_factory):
    """Trained with no GGUF model at hand."""
    path = tmp_path_factory.mktemp("pirate") / "pirate.gguf"
    ggsteer.train(ggsteer.load_checkpoint(SMALL), "Talk like a pirate: arr, matey!", effort=0.6).save(path)
    return path


def test_from_a_checkpoint_to_a_quantized_model(pirate, small, cli, tmp_path):
    assert pirate_talk(small, None) == 0 and pirate_talk(small, Vector.load(pirate)) >= 2
    (4 * Vector.load(pirate)).save(tmp_path / "overdose.gguf")
    _, notes = cli("calibrate", tmp_path / "overdose.gguf", "-m", small.weights.path, "-o", tmp_path / "tuned.gguf")
    tuned = Vector.load(tmp_path / "tuned.gguf")
    assert "before:" in notes and "after:" in notes
    assert 0.5 < np.linalg.norm(stacked(tuned)) / np.linalg.norm(stacked(Vector.load(pirate))) < 2
    assert tuned.facts.lowest < 0 < 1 <= tuned.facts.highest and pirate_talk(small, tuned) >= 2


@pytest.mark.skipif(not STOCK.exists(), reason="`make peers` builds stock llama.cpp")
def test_stock_llama_cpp_loads_our_file_and_writes_the_same(pirate, small, tmp_path):
    vector = Vector.load(pirate)
    (vector + Vector({0: np.zeros(vector.width)})).save(tmp_path / "v.gguf")
    prompt = small.tokenizer.render(QUESTIONS[0])
    command = [
        STOCK,
        "-m",
        small.weights.path,
        "--control-vector",
        tmp_path / "v.gguf",
        "-p",
        prompt,
        "-n",
        "4",
        "--temp",
        "0",
    ]
    stock = subprocess.run(
        [*command, "-no-cnv", "--no-display-prompt"], capture_output=True, text=True, check=True, timeout=60
    )
    steered, plain = (
        small.complete(prompt, steer, temperature=0, max_tokens=4).text.strip() for steer in (vector, None)
    )
    assert stock.stdout.strip() == steered != plain


@pytest.mark.filterwarnings("ignore:Held-out")
def test_a_contrast_vector_gets_layers_and_a_dose(small):
    from ggsteer.contrast import stimuli

    pairs = stimuli.from_stems(["happy"], ["sad"], ["I", "We are", "That is", "Today", "It was", "Oh,"])
    vector = ggsteer.train(small, pairs)
    trials = Trials(small, QUESTIONS, None)
    assert 8 <= len(vector.layers) <= 14
    assert (
        trials.damage(vector) > 0.05
        and trials.run(vector).fluent >= 0.5 > trials.run(6 * Vector(vector.directions)).sound
    )


def test_a_vector_with_no_effect_is_reported(small):
    useless = random_vector(0, [29], 1e-6, 576).described(method="quick")
    with pytest.warns(SteeringWarning, match="no measurable effect"):
        assert ggsteer.calibrate(small, useless).facts.usable_range is None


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
def test_a_vector_that_spoils_replies_gets_no_range(small, monkeypatch, text):
    def greedy(prompts, steer, length):
        if steer is None:
            return real(prompts, steer, length)
        return [
            tokens[length:][:length] if prompt[-8:] == tokens[:length][-8:] else tokens[:length] for prompt in prompts
        ]

    tokens, real = small.tokenizer.encode_part(text), small.greedy
    monkeypatch.setattr(small, "greedy", greedy)
    monkeypatch.setattr("ggsteer.training.calibration._MOST_STEPS", 1)
    monkeypatch.setattr("ggsteer.training.trials._MOST_SURPRISE", 99)  # so that only the text itself counts
    with pytest.warns(SteeringWarning, match="loop, decline"):
        calibrated = ggsteer.calibrate(small, random_vector(0, range(8, 20), 2.0, 576).described(method="distill"))
    assert calibrated.facts.usable_range is None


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


@pytest.mark.filterwarnings("ignore::ggsteer.SteeringWarning")
def test_a_recipe_is_trained_once_for_a_model_without_a_bundled_vector(model, monkeypatch):
    first = ggsteer.rule("Pirate:0.5", model)
    monkeypatch.setattr(teacher, "teach", None)
    assert ggsteer.rule("pirate", model).vector.digest == first.vector.digest
    assert (first.strength, first.vector.facts.sentence) == (0.5, "Talk like a pirate.")


def test_every_recipe_has_its_vector_for_the_default_model(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path))  # without the dials of other tests
    monkeypatch.setattr(teacher, "teach", None)
    listed = json.loads(cli("list", "--json")[0])
    assert len(listed) == len(recipes.library()) >= 17
    with ggsteer.load() as model:
        for entry in listed:
            facts = ggsteer.rule(entry["name"], model).vector.facts
            assert (facts.sentence, facts.against) == (entry["sentence"], entry["against"])
        assert pirate_talk(model, ggsteer.rule("pirate", model)) >= 3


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
    ],
)
def test_bad_recipes(tmp_path, text, cause):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(Error, match=cause):
        recipes.Recipe.load(tmp_path / "r.toml")
