"""The generation loop: batches, the cache, sampling, threads and interruptions."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import llama_cpp
import numpy as np
import pytest

import ggsteer
import tiny
from common import free_port
from ggsteer import Error, Gate, Reading, Rule, When
from ggsteer.backends.llama.batch import Rows
from ggsteer.backends.llama.generation.sampler import Sampler
from tiny import BLOCKS, distance, random_vector

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_end": True}
VECTOR = random_vector(1)
WATCH = [Reading(BLOCKS - 1, random_vector(seed).directions[1]) for seed in range(20, 28)]


def ids(reply):
    return [token.id for token in reply.tokens]


def assert_same(reply, expected):
    """Equal readings for as long as the tokens agree: rounding may tip a near tie."""
    agreed = next(
        (i for i, (a, b) in enumerate(zip(ids(reply), ids(expected), strict=True)) if a != b), len(reply.tokens)
    )
    readings = [[token.readings for token in each.tokens[: agreed + 1]] for each in (reply, expected)]
    assert distance(*readings) < 2e-2


def random_steering(random):
    vector = random_vector(int(random.integers(3)), range(int(random.integers(2)), BLOCKS))
    return [
        None,
        vector,
        Rule(vector, float(random.normal()), when=When.ramp(4)),
        [Rule(vector, when="reply"), Rule(VECTOR, operator="clamp", value=2)],
        Rule(vector, keep_norm=True, when="prompt"),
        Rule(vector, gate=Gate(Reading.along(VECTOR), -100, latch=True)),
    ][random.integers(6)]


@pytest.mark.parametrize("kind", tiny.STEERABLE)
def test_a_sequence_in_a_mixed_batch_equals_itself_alone(gguf_of, kind, placement):
    random = np.random.default_rng(tiny.STEERABLE.index(kind))
    base = "".join(random.choice(list("abcdefg "), 700))
    prompts = [base[:length] + str(n % 3) for n, length in enumerate([1, 40, 510, 3, 40, 600, 41, 2, 200, 40])]
    steers = [random_steering(random) for _ in prompts]
    # Fewer sequences and cells than the batch needs, so jobs also wait, join late and are evicted.
    with ggsteer.load(gguf_of(kind), context=768, parallel=4, **placement) as model:
        together = model.batch(prompts, steers, raw=True, watch=WATCH, **GREEDY)
        for prompt, steer, reply in zip(prompts, steers, together, strict=True):
            model.forget()
            assert_same(reply, model.complete(prompt, steer, watch=WATCH, **GREEDY))


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_streams_join_pause_and_leave(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), parallel=2, threads=1) as model:
        expected = [model.chat("a" * n, n * VECTOR, watch=WATCH, **GREEDY) for n in range(1, 5)]
        streams = [model.stream("a" * n, n * VECTOR, watch=WATCH, **GREEDY) for n in range(1, 5)]
        abandoned = model.stream("b", **GREEDY)
        next(abandoned)
        for turn in np.random.default_rng(0).permutation(np.repeat(range(4), 8)):
            next(streams[turn])
        for stream, reply in zip(streams, expected, strict=True):
            assert_same(stream.reply, reply)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "mamba", "lfm2"])
def test_cache_is_reused_only_under_the_same_steering(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        once = {**GREEDY, "max_tokens": 1}
        start, longer = "a long first turn", "a long first turn, and more"
        cold = model.complete(longer, -VECTOR, watch=WATCH, **GREEDY)
        model.forget()
        model.complete(start, VECTOR, **once)
        after_another = model.complete(longer, -VECTOR, watch=WATCH, **GREEDY)
        assert after_another.cached_tokens == 0
        assert_same(after_another, cold)

        model.forget()
        first = model.complete(start, -VECTOR, **once)
        before = model.backend.loop.context.rows_evaluated
        again = model.complete(longer, -1.0 * random_vector(1), watch=WATCH, **GREEDY)  # equal, but another object
        assert again.cached_tokens == first.prompt_tokens
        assert model.backend.loop.context.rows_evaluated - before == len(", and more") + 7
        assert_same(again, cold)


def test_a_chat_turn_evaluates_only_its_new_tokens(small):
    vector = random_vector(0, range(1, 30), 0.05, 576)
    messages = [{"role": "user", "content": "Name a colour."}]
    first = small.chat(messages, vector, temperature=0, max_tokens=12)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Another."}]
    assert small.chat(messages, vector, max_tokens=1).cached_tokens >= first.prompt_tokens + len(first.tokens) - 1


def test_a_reply_steered_earlier_is_not_reused_as_a_prompt(model):
    rule = Rule(VECTOR, when="reply")
    first = model.complete("abcdef", rule, **GREEDY)
    assert model.complete("abcdefgh", rule, **GREEDY).cached_tokens == first.prompt_tokens - 1


def test_greedy_text_equals_stock(small):
    llm = llama_cpp.Llama(str(small.weights.path), flash_attn=True, verbose=False)
    expected = llm.create_chat_completion([{"role": "user", "content": "Count to five."}], temperature=0, max_tokens=8)
    assert (
        small.chat("Count to five.", temperature=0, max_tokens=8).text == expected["choices"][0]["message"]["content"]
    )


def test_sampling_options(model):
    def sample(**options):
        model.forget()
        return ids(model.complete("a", **{"max_tokens": 40, "ignore_end": True, **options}))

    greedy = sample(temperature=0)
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample(seed=2**32 - 1) == sample(seed=2**32 - 1)
    assert sample(top_k=1) == sample(top_p=0) == sample(min_p=1) == greedy
    assert len(set(greedy)) < len(set(sample(temperature=0, frequency_penalty=50))) == 40
    assert sample(max_tokens=0) == []
    for bad in ({"temperature": float("nan")}, {"top_p": 2}, {"max_tokens": 1.5}, {"temp": 1}, {"stop": ""}):
        with pytest.raises(Error):
            sample(**bad)


@pytest.mark.parametrize("top_k", [1, 3, 40, 5000])
def test_sampling_from_the_head_equals_llama_cpps_own(model, top_k):
    options = {"top_k": top_k, "temperature": 2.0, "min_p": 0, "seed": 5}
    ours, stock = (Sampler(options, model.weights, [], None) for _ in range(2))
    context = model.backend.loop.context
    context.evaluate(Rows().add(range(50), 0, 0))
    for row in range(50):
        assert ours.choose(context, row, context.logits(row), 0) == stock._native.sample(context.address, row)


def test_stop_texts_and_split_characters(small):
    options = {"temperature": 0, "max_tokens": 16}
    assert small.complete("1, 2, 3,", stop=["x", "5, 6"], **options).text == " 4, "
    assert small.complete("1, 2, 3,", stop="4, 9", **options).text == small.complete("1, 2, 3,", **options).text
    pieces = [token.text for token in small.stream("🙂 a 🙂 a 🙂 a 🙂 a 🙂 a", raw=True, temperature=0, max_tokens=5)]
    assert "" in pieces and "".join(pieces).startswith(" 🙂 a")


def test_full_context(gguf_of):
    with ggsteer.load(gguf_of("llama"), context=256, threads=1) as model:
        reply = model.complete("a" * 250, max_tokens=None, ignore_end=True)
        assert (reply.finish, len(reply.tokens)) == ("length", 6)
        with pytest.raises(Error, match=r"301 tokens.*256"):
            model.complete("a" * 300)


def test_threads_do_not_affect_each_other(model):
    def answer(n):
        stream = model.stream("x" * n, random_vector(n), watch=WATCH, **GREEDY)
        model.hidden([token.text for token in stream])
        return stream.reply

    alone = list(map(answer, range(1, 13)))
    with ThreadPoolExecutor(6) as pool:
        for reply, expected in zip(pool.map(answer, range(1, 13)), alone, strict=True):
            assert_same(reply, expected)


def test_close_while_another_thread_generates(model):
    started = threading.Event()

    def generate():
        while True:
            for _ in model.stream("a", VECTOR, ignore_end=True):
                started.set()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(generate)
        started.wait()
        model.close()
        with pytest.raises(Error, match="closed"):
            running.result()
    for use in (lambda: model.chat("a"), lambda: model.hidden(["a"]), lambda: model.tokenizer.encode("a")):
        with pytest.raises(Error, match="closed"):
            use()


def test_ctrl_c_between_llama_cpp_and_our_bookkeeping(model, monkeypatch):
    expected = model.chat("a", VECTOR, watch=WATCH, **GREEDY)
    bystander = model.stream("a", VECTOR, watch=WATCH, **GREEDY)
    next(bystander)
    decode = llama_cpp.llama_decode

    def interrupted(*arguments):
        decode(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llama_cpp, "llama_decode", interrupted)
        model.chat("ab", VECTOR, **GREEDY)
    list(bystander)
    assert_same(bystander.reply, expected)
    assert_same(model.chat("a", VECTOR, watch=WATCH, **GREEDY), expected)


def test_a_dropped_model_is_freed(gguf_of):
    model = ggsteer.load(gguf_of("llama"), threads=1)
    next(model.stream("a", VECTOR))
    model.hidden(["a"])
    context, free = weakref.ref(model.backend.loop.context), model.weights.close
    del model
    gc.collect()
    assert context() is None and not free.alive


def test_an_absent_worker_is_named(gguf_of, worker):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(Error, match=address):
        ggsteer.load(gguf_of("llama"), rpc=[address])


def test_a_prefix_that_left_the_sliding_window_is_not_reused(gguf_of):
    first, second, more = (tiny.random_tokens(seed, 150) for seed in range(3))
    with ggsteer.load(gguf_of("gemma3"), threads=1) as model:
        for prompt in (first[:100], second[:100], first[:60] + more):
            next(model.logits([prompt], [[0]]))
        warm = next(model.logits([[*second[:60], 5]], [[0]]))
        model.forget()
        assert distance(warm, next(model.logits([[*second[:60], 5]], [[0]]))) < 1e-2


def test_a_batch_larger_than_a_small_context_and_one_shot_iterables(gguf_of):
    with ggsteer.load(gguf_of("llama"), context=256, threads=1) as model:
        prompts = [letter * 100 for letter in "abcde"]
        replies = model.batch(prompts, [iter([VECTOR])], watch=iter(WATCH), **GREEDY)
        assert_same(replies[-1], model.chat(prompts[-1], VECTOR, watch=WATCH, **GREEDY))


@pytest.mark.parametrize(
    "ending",
    [
        "signal.signal(signal.SIGALRM, lambda *_: (model.close(), sys.exit())); signal.setitimer(0, 0.2); talk()",
        "threading.Thread(target=talk, daemon=True).start(); time.sleep(0.2)",
    ],
    ids=["close in a signal handler", "exit under a daemon thread"],
)
def test_leaving_in_the_middle_of_a_step(gguf_of, ending):
    script = (
        "import signal, sys, threading, time, ggsteer\nmodel = ggsteer.load(sys.argv[1], threads=1)\n"
        f"def talk():\n    while True: model.chat('a', ignore_end=True)\n{ending}"
    )
    assert subprocess.run([sys.executable, "-c", script, gguf_of("llama")], capture_output=True).returncode == 0
