"""Long work is done in slices, between which others get their turn, and the slices change no result."""

import threading
from itertools import count

import pytest

import ggsteer
from ggsteer import Contrast
from ggsteer.backends.llama.context import Context
from tiny import all_logits, distance, random_tokens, random_vector

LONG = random_tokens(0, 700)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_short_prompt_overtakes_a_long_one(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        model.backend.turns.limit(1e-9)
        model.backend.turns.wanted.set()
        long, short = (
            model.backend.job(model.request(text, None, None, True, (), {"max_tokens": 1}))
            for text in ("ab" * 400, "cd")
        )
        model.backend.loop.add([long])
        model.backend.loop.step()
        model.backend.loop.add([short])
        model.backend.loop.step()
        assert short.finished and model.backend.loop.context.rows_evaluated <= 2 * 64 + 3


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_a_pass_that_is_broken_off_is_done_again(gguf_of, monkeypatch, kind):
    with ggsteer.load(gguf_of(kind), threads=1, gpu_layers=0) as model:
        whole = next(model.logits([LONG], [[0]], random_vector(0)))
        model.forget()
        model.backend.turns.limit(1e-9)
        nodes = count()
        monkeypatch.setattr(model.weights, "on_device", False)
        monkeypatch.setattr(model.backend.turns.wanted, "is_set", lambda: next(nodes) == 200)  # within the second pass
        assert distance(next(model.logits([LONG], [[0]], random_vector(0))), whole) < 1e-2
        assert next(nodes) == 201


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_slices_change_nothing(gguf_of, kind):
    def results():
        model.forget()
        rules = model.contrast_rules(Contrast("yes " * 50, "no " * 40), "Well?")
        return (
            all_logits(model, LONG),
            model.trace(LONG, [4]),
            model.hidden(["ab" * 99, "ab" * 50 + "c"]),
            rules[0].vector.directions[2],
        )

    with ggsteer.load(gguf_of(kind), threads=1) as model:
        whole = results()
        model.backend.turns.limit(1e-9)
        assert max(map(distance, results(), whole, strict=True)) < 2e-2


@pytest.mark.parametrize(
    "capture",
    [
        lambda m: m.trace(LONG, [4]),
        lambda m: m.hidden(["ab" * 350]),
        lambda m: m.contrast_rules(Contrast("ab" * 350, "c"), "d"),
    ],
)
def test_a_reply_is_written_in_the_middle_of_a_capture(model, monkeypatch, capture):
    def evaluate(context, rows, collection=None):
        passes.append(context is model.backend.loop.context if threading.current_thread() is other else False)
        if len(passes) == 1:
            other.start()
            while model.backend.turns._next.acquire(blocking=False):  # until it waits for its turn
                model.backend.turns._next.release()
        return real(context, rows, collection)

    model.backend.turns.limit(1e-9)
    passes, real, job = (
        [],
        Context.evaluate,
        model.backend.job(model.request("a", None, None, True, (), {"max_tokens": 1})),
    )
    model.backend.loop.add([job])
    other = threading.Thread(target=model.backend.loop.step)
    monkeypatch.setattr(Context, "evaluate", evaluate)
    capture(model)
    other.join()
    assert job.finished and passes.index(True) == 1 and len(passes) > 10


def test_a_long_chat_is_tokenized_a_turn_at_a_time(small, monkeypatch):
    chat = [{"role": ("user", "assistant")[n % 2], "content": f" It's <b>{n}</b> [ok]\n"} for n in range(301)]
    text, split, lengths = small.tokenizer.render(chat), small.tokenizer._split, []
    monkeypatch.setattr(small.tokenizer, "_split", lambda part: lengths.append(len(part)) or split(part))
    assert small.tokenizer.encode_chat(chat) == split(text) and max(lengths) < 200
