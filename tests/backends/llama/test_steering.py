"""Each rule against a NumPy edit inside transformers, on every placement of the layers."""

import numpy as np
import pytest
import torch

import ggsteer
import tiny
from ggsteer import Contrast, Error, Gate, Reading, Rule, SteeringWarning, When
from ggsteer.core.probabilities import log_softmax
from reference import adding, hooked, stock_logits
from tiny import BLOCKS, all_logits, distance, random_tokens, random_vector

TOKENS = random_tokens(0, 24)
VECTOR = random_vector(1, range(BLOCKS))
GREEDY = {"temperature": 0, "max_tokens": 10, "ignore_end": True}
CLOSE = 1e-2


@pytest.fixture
def placed(checkpoint, placement):
    with ggsteer.load(f"{checkpoint}:F16", **placement) as loaded:
        yield loaded


def towards(h, v, goal):
    u = v / np.linalg.norm(v)
    return np.outer(goal(h @ u) - h @ u, u)


def renormed(h, changed):
    return changed * np.linalg.norm(h, axis=1, keepdims=True) / np.linalg.norm(changed, axis=1, keepdims=True)


OPERATORS = [
    (Rule(VECTOR, -0.7), lambda h, v, _: h - 0.7 * v),
    (Rule(VECTOR, operator="remove"), lambda h, v, _: h - np.outer(h @ v, v) / (v @ v)),
    (Rule(VECTOR, 0.5, operator="clamp", value=4), lambda h, v, _: h + 0.5 * towards(h, v, lambda p: 4)),
    (
        Rule(VECTOR, operator="clamp", value=dict(enumerate(range(BLOCKS)))),
        lambda h, v, n: h + towards(h, v, lambda p: n),
    ),
    (Rule(VECTOR, operator="cap", value=-0.2), lambda h, v, _: h + towards(h, v, lambda p: np.minimum(p, -0.2))),
    (Rule(VECTOR, operator="floor", value=0.2), lambda h, v, _: h + towards(h, v, lambda p: np.maximum(p, 0.2))),
    (Rule(VECTOR, operator="piecewise"), lambda h, v, _: h + np.outer(np.sign(h @ v), v)),
    (Rule(VECTOR, 2, keep_norm=True), lambda h, v, _: renormed(h, h + 2 * v)),
]


def test_operators(placed, module):
    plain = hooked(module, TOKENS)[0]
    for rule, formula in OPERATORS:
        expected = hooked(module, TOKENS, lambda layer, h, f=formula: f(h, VECTOR.directions[layer], layer))[0]
        assert distance(all_logits(placed, TOKENS, rule), expected) < CLOSE < distance(plain, expected) / 5, rule


@pytest.mark.parametrize(
    ("when", "factors"),
    [
        ("prompt", [1, 1, 1, 1, 0, 0, 0, 0]),
        ("reply", [0, 0, 0, 1, 1, 1, 1, 1]),
        (When.first(2), [0, 0, 0, 1, 1, 0, 0, 0]),
        (When.ramp(2), [0, 0, 0, 0, 0.5, 1, 1, 1]),
        (When.ramp(4, 1, -1), [1, 1, 1, 1, 0.5, 0, -0.5, -1]),
    ],
)
def test_times(placed, module, when, factors):
    expected = hooked(module, TOKENS[:8], lambda layer, h: h + np.outer(factors, VECTOR.directions[layer]))[0]
    actual = next(placed.logits([TOKENS[:4]], [TOKENS[4:9]], Rule(VECTOR, when=when)))
    assert distance(actual, expected[3:]) < CLOSE


def watched_against_reference(model, module, reply, prompt, edit, watch):
    tokens = model.tokenizer.encode(prompt) + [token.id for token in reply.tokens[:-1]]
    hidden = hooked(module, tokens, edit)[1][:, reply.prompt_tokens - 1 :]
    expected = np.array([hidden[reading.layer] @ reading.direction + reading.bias for reading in watch]).T
    return distance([token.readings for token in reply.tokens], expected)


WATCH = [Reading(layer, random_vector(9 + n).directions[1], bias=n) for n, layer in enumerate([0, 2, 2, 3, 5, 5, 5, 5])]


def test_readings_and_changes_mid_stream(placed, module):
    other = random_vector(2, range(BLOCKS))
    stream = placed.stream("abc", VECTOR, raw=True, watch=WATCH, **GREEDY)
    for step, _ in enumerate(stream, 1):
        stream.strength = -0.2 * step
        if step >= 7:
            stream.steer(other)

    def edit(layer, h):
        own = [1] * 4 + [-0.2 * step for step in range(1, 7)] + [0] * 3
        return h + np.outer(own, VECTOR.directions[layer]) + np.outer([0] * 10 + [1] * 3, other.directions[layer])

    assert watched_against_reference(placed, module, stream.reply, "abc", edit, WATCH) < CLOSE


@pytest.mark.parametrize("quantization", ["F16", "Q8_0"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_replayed_graph_follows_the_steering(checkpoint, placement, module, quantization, count):
    """A GPU fuses a step's kernels and, once the steps repeat, replays them."""
    vector = random_vector(1)
    factors = [1] * 8 + [-1] * 8 + [0] * 8 + [0.2 * step for step in range(8)]
    with ggsteer.load(f"{checkpoint}:{quantization}", **placement) as model:
        options = {**GREEDY, "max_tokens": len(factors), "logprobs": 20}
        replies = [
            model.backend.job(model.request("abc", (n + 1) / 2 * vector, None, True, [], options)) for n in range(count)
        ]
        model.backend.loop.add(replies)
        for factor in factors:
            for reply in replies:
                reply.plan.factor = factor
            model.backend.loop.step()
        assert model.backend.loop.context.tap.add_in_graph
        for n, reply in enumerate(replies):
            strengths = np.array([1] * 3 + factors) * (n + 1) / 2
            logits = hooked(
                module,
                reply.tokens[:-1],
                lambda layer, h, s=strengths: h + np.outer(s, vector.directions.get(layer, 0)),
            )[0][3:]
            for token, expected in zip(reply.written, log_softmax(logits), strict=True):
                assert np.median([abs(logprobs - expected[each]) for each, logprobs in token.likeliest]) < 0.08


@pytest.mark.parametrize("latch", [False, True])
@pytest.mark.parametrize("below", [False, True])
def test_gates(placed, module, latch, below):
    gate = Gate(WATCH[1], 1.0, below=below, latch=latch)
    reply = placed.complete("abc", Rule(VECTOR, gate=gate), watch=WATCH, **GREEDY)
    tokens = placed.tokenizer.encode("abc") + [token.id for token in reply.tokens[:-1]]
    last = reply.prompt_tokens - 1
    opened = np.zeros(len(tokens), bool)

    def edit(layer, h):
        if layer == 2:
            opened[: len(h)] = (h @ WATCH[1].direction + WATCH[1].bias > 1.0) != below
            if latch:
                opened[:last], opened[last:] = False, opened[last]
        late = np.concatenate([np.zeros(last + 1, bool), opened[last:-1]])
        return h + np.outer((opened if layer >= 2 else late)[: len(h)], VECTOR.directions[layer])

    for end in range(last + 1, len(tokens) + 1):  # the shallow layers follow the token before
        hooked(module, tokens[:end], edit)
    assert latch or 0 < opened.sum() < len(opened)
    assert watched_against_reference(placed, module, reply, "abc", edit, WATCH) < CLOSE


def test_contrast_equals_three_streams_that_advance_together(placed, module):
    """RepE's controller, for the first token of the reply."""
    contrast = Contrast("yes yes {prompt}", "{prompt}", 0.4, layers=[0, 2, 4], last=3)
    streams = [placed.tokenizer.encode(text) for text in ("a question", "yes yes a question", "a question")]
    shifts = {}

    def edit(layer, h):
        h[-3:] += shifts.get(layer, 0)
        return h

    for layer in contrast.layers:
        positive, negative = (hooked(module, tokens, edit)[1][layer, -3:] for tokens in streams[1:])
        shifts[layer] = 0.4 * (positive - negative)
    expected = hooked(module, streams[0], edit)[0][-1:]
    rules = placed.contrast_rules(contrast, "a question", raw=True)
    assert distance(next(placed.logits([streams[0]], [[0]], rules)), expected) < CLOSE
    assert distance(hooked(module, streams[0])[0][-1:], expected) > 5 * CLOSE
    assert (
        placed.complete("a question", contrast, **GREEDY).tokens
        == placed.complete("a question", rules, **GREEDY).tokens
    )


@pytest.mark.parametrize("kind", tiny.STEERABLE)
def test_contrast_on_every_architecture(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        rules = model.contrast_rules(Contrast("good", "not so", 0.5, layers=[3]), "hi", raw=True)
        positive, negative = model.hidden(["hi good", "hi not so"], [3])[:, 0]
        assert distance(rules[-1].vector.directions[3], 0.5 * (positive - negative)) < CLOSE


def test_plain_adding_copies_no_activations(checkpoint, worker):
    with ggsteer.load(f"{checkpoint}:F16", rpc=[worker], threads=1) as model:
        tap = model.backend.loop.context.tap
        before = tap.bytes_fetched
        model.batch(["a", "bcd", "ef"], [Rule(random_vector(n), when=When.ramp(4)) for n in range(3)], **GREEDY)
        assert tap.add_in_graph and tap.bytes_fetched == before
        model.chat("a", VECTOR, **GREEDY)  # block 0 has no addition to ride on
        assert tap.bytes_fetched > before


def test_editing_copies_equals_adding_in_the_graph(placed, module):
    placed.backend.loop.context.tap.add_in_graph = False
    assert distance(all_logits(placed, TOKENS, VECTOR), hooked(module, TOKENS, adding(VECTOR))[0]) < CLOSE


@pytest.mark.parametrize("kind", tiny.STEERABLE)
def test_architectures_match_stock_llama_cpp(gguf_of, kind, placement):
    """One vector after another, on other layers, then none: each equals a fresh context."""
    with ggsteer.load(gguf_of(kind), **placement) as model:
        for vector in (random_vector(1), random_vector(2, [1]), None):
            assert distance(all_logits(model, TOKENS, vector), stock_logits(gguf_of(kind), TOKENS, vector)) < CLOSE


def test_rules_scale_add_and_save_as_vectors_do(tmp_path):
    other = random_vector(2, range(BLOCKS))
    half, direction = Rule(VECTOR, 0.5), VECTOR.directions[1]
    assert (np.float32(4) * -half).strength == -2
    for mixed in (half + other, other + half, Rule(other) - -half, sum([half, other]), sum([VECTOR / 2, other])):
        assert np.allclose(mixed.directions[1], direction / 2 + other.directions[1])
    half.save(tmp_path / "half.gguf")
    assert np.allclose(ggsteer.Vector.load(tmp_path / "half.gguf").directions[1], direction / 2)
    with pytest.raises(Error, match="in a list"):
        half + Rule(other, when="reply")


def test_names_stand_for_rules_and_readings(model, tmp_path):
    VECTOR.save(file := tmp_path / "v.gguf")
    named = model.chat("a", f"{file}:-0.5:reply", watch=f"{file}@2", **GREEDY)
    model.forget()
    assert named == model.chat("a", Rule(VECTOR, -0.5, when="reply"), watch=Reading.along(VECTOR, 2), **GREEDY)


def test_strength_zero_is_no_steering(model):
    plain = all_logits(model, TOKENS)
    assert np.array_equal(all_logits(model, TOKENS, Rule(VECTOR, 0)), plain)
    assert np.array_equal(all_logits(model, TOKENS, 0 * VECTOR), plain)


def test_an_architecture_that_cannot_be_steered_is_named(gguf_of):
    with ggsteer.load(gguf_of("plamo2"), threads=1) as model:
        for attempt in (lambda: model.chat("a", VECTOR, **GREEDY), lambda: model.hidden(["a"])):
            with pytest.raises(Error, match="'plamo2' architecture"):
                attempt()
        assert len(model.chat("a", **GREEDY).tokens) == 10


@pytest.mark.parametrize(
    ("steer", "message"),
    [
        (lambda: random_vector(0, width=32), "32 wide.* 64 wide"),
        (lambda: random_vector(0, [6]), "layer 6"),
        (lambda: VECTOR.described(model_blocks=12), "12 blocks"),
        (lambda: Rule(VECTOR, float("nan")), "finite"),
        (lambda: Rule(VECTOR, operator="clamp", value={0: 1}), "layer 1"),
        (lambda: Rule(1e30 * VECTOR, 1e30), "NaN"),
        (lambda: Rule(VECTOR, 1e25), "overflowed"),
        (lambda: "pirat", "Did you mean pirate"),
        (lambda: 3, "Steer with a Vector"),
    ],
)
def test_bad_steering_is_refused_and_the_model_goes_on(model, steer, message):
    before = model.chat("a", VECTOR, **GREEDY).tokens
    with pytest.raises(Error, match=message):
        model.chat("a", steer(), **GREEDY)
    assert model.chat("a", VECTOR, **GREEDY).tokens == before


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (VECTOR.described(model_id="other", model="X"), "another model"),
        (VECTOR.described(architecture="qwen2"), "for a 'qwen2' model"),
        (Rule(VECTOR.described(lowest=-1.0, highest=1.0), 2), "outside"),
    ],
)
def test_doubtful_steering_is_obeyed_with_one_warning(model, rule, message):
    with pytest.warns(SteeringWarning, match=message) as warned:
        steered = [all_logits(model, TOKENS, rule) for _ in range(2)]
    assert len(warned) == 1
    assert distance(steered[0], all_logits(model, TOKENS)) > 0.1


def test_apply_to_transformers(module, tmp_path):
    def logits():
        return module(torch.tensor([TOKENS])).logits[0].numpy()

    plain, other = logits(), random_vector(2)
    expected = [hooked(module, TOKENS, adding(vector))[0] for vector in (VECTOR, other)]
    with ggsteer.apply(module, VECTOR):
        with ggsteer.apply(module, other):
            assert distance(logits(), expected[1]) < 1e-5
        assert distance(logits(), expected[0]) < 1e-5
    assert np.array_equal(logits(), plain)
    VECTOR.save(tmp_path / "v.gguf")
    with ggsteer.apply(module, str(tmp_path / "v.gguf")):
        assert distance(logits(), expected[0]) < 1e-5


def test_a_mapping_gives_strengths(model, tmp_path):
    first, second = random_vector(1), random_vector(2)
    second.save(tmp_path / "v.gguf")
    mapped = all_logits(model, [1, 2, 3], {first: -1, f"{tmp_path}/v.gguf:2": 0.25})
    assert distance(mapped, all_logits(model, [1, 2, 3], 0.5 * second - first)) < 1e-3
    with pytest.raises(ggsteer.Error, match="finite number"):
        model.chat("a", {first: "strong"})


def test_a_vector_that_is_meant_to_be_removed_is_never_added_unasked(model):
    plain, removed = random_vector(1), random_vector(2).described(operator="remove")
    sums = [
        lambda: removed + plain,
        lambda: plain - removed,
        lambda: Rule(plain) + removed,
        lambda: Rule(removed) + plain,
    ]
    for arithmetic in [*sums, lambda: 0.5 * removed, lambda: -removed, lambda: removed / 2]:
        with pytest.raises(ggsteer.Error, match=r"projected out|no plain vector"):
            arithmetic()
    half = all_logits(model, [1, 2, 3], Rule(random_vector(2), 0.5, operator="remove"))
    for steer in (Rule(removed, 0.5), {removed: 0.5}):
        assert distance(all_logits(model, [1, 2, 3], steer), half) < 1e-3
    assert Rule(removed, 2, operator="add").as_vector().digest == (2 * random_vector(2)).digest
