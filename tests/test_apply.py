"""Steering an app's own llama_cpp.Llama."""

import llama_cpp
import pytest

import ggsteer
from ggsteer import Error, Rule
from reference import hooked
from tiny import random_vector

VECTOR = random_vector(1)
PROMPT = "the same long prompt"


def new_llama(path):
    return llama_cpp.Llama(str(path), verbose=False, n_threads=1, n_threads_batch=1, logits_all=True)


def answer(llm, prompt=PROMPT):
    choice = llm.create_completion(prompt, temperature=0, max_tokens=3, logprobs=1)["choices"][0]
    return pytest.approx(choice["logprobs"]["token_logprobs"], abs=0.02)


def cold(path, vector, prompt=PROMPT):
    llm = new_llama(path)
    with ggsteer.apply(llm, vector):
        return answer(llm, prompt).expected


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("cache", [None, "memory", "disk"])
def test_each_block_equals_a_cold_run(gguf_of, tmp_path, kind, cache):
    path = gguf_of(kind)
    llm = new_llama(path)
    if cache:
        llm.set_cache(llama_cpp.LlamaRAMCache() if cache == "memory" else llama_cpp.LlamaDiskCache(str(tmp_path)))
    plain = answer(llm)
    assert plain != cold(path, VECTOR)
    for vector in (VECTOR, -VECTOR, VECTOR.only([1]), VECTOR, 0 * VECTOR):
        with ggsteer.apply(llm, vector):
            assert [answer(llm), answer(llm)] == [cold(path, vector)] * 2
    assert plain == answer(llm).expected


def test_a_cache_on_disk_gives_no_steered_state_to_a_later_llama(gguf_of, tmp_path):
    first, later = new_llama(gguf_of("llama")), new_llama(gguf_of("llama"))
    with ggsteer.apply(first, VECTOR):
        first.set_cache(llama_cpp.LlamaDiskCache(str(tmp_path)))
        answer(first)
    assert len(first.cache.cache) == 1
    later.set_cache(llama_cpp.LlamaDiskCache(str(tmp_path)))
    assert answer(later, PROMPT + "!") == cold(gguf_of("llama"), None, PROMPT + "!")


def test_blocks_that_overlap(gguf_of, module):
    llm = new_llama(gguf_of("llama"))
    for target, result in [(llm, lambda: answer(llm).expected), (module, lambda: hooked(module, [1, 2])[0][-1])]:
        plain = pytest.approx(result(), abs=0.02)
        first, second = ggsteer.apply(target, VECTOR), ggsteer.apply(target, -VECTOR)
        first.__enter__(), second.__enter__()
        under_second = pytest.approx(result(), abs=0.02)
        first.__exit__(None, None, None)
        assert result() == under_second and result() != plain
        second.__exit__(None, None, None)
        assert result() == plain


def test_a_stream_that_is_read_after_its_block(gguf_of):
    llm = new_llama(gguf_of("llama"))
    with ggsteer.apply(llm, VECTOR):
        chat = llm.create_chat_completion([{"role": "user", "content": "a"}], stream=True, max_tokens=2)
        streams = [chat, llm(PROMPT, stream=True, max_tokens=2), llm.generate([1, 2])]
        assert list(llm(PROMPT, stream=True, max_tokens=2))
    for stream in streams:
        with pytest.raises(Error, match="inside the `with` block"):
            next(stream)


def test_a_state_saved_under_other_steering(gguf_of):
    llm = new_llama(gguf_of("llama"))
    with ggsteer.apply(llm, VECTOR):
        answer(llm)
        state = llm.save_state()
    with ggsteer.apply(llm, -VECTOR):
        llm.load_state(state)
        assert answer(llm, PROMPT + "!") == cold(gguf_of("llama"), -VECTOR, PROMPT + "!")
    llm.load_state(state)
    assert answer(llm, PROMPT + "!") == cold(gguf_of("llama"), None, PROMPT + "!")


def test_equals_our_own_loop(small):
    vector = random_vector(0, range(1, 30), 0.5, 576)
    llm = llama_cpp.Llama(str(small.weights.path), verbose=False)
    options = {"temperature": 0, "max_tokens": 3}
    with ggsteer.apply(llm, vector):
        text = llm.create_completion("The capital of France is", **options)["choices"][0]["text"]
    assert text == small.complete("The capital of France is", vector, **options).text
    assert text != small.complete("The capital of France is", **options).text


@pytest.mark.parametrize(
    ("steer", "message"),
    [
        (random_vector(0, width=8), "8 wide"),
        (random_vector(0, [0, 1]), "layer 0"),
        (Rule(VECTOR, when="reply"), "only add"),
    ],
)
def test_a_refusal_keeps_the_earlier_steering(gguf_of, steer, message):
    llm = new_llama(gguf_of("llama"))
    with ggsteer.apply(llm, VECTOR):
        with pytest.raises(Error, match=message), ggsteer.apply(llm, steer):
            pass
        with ggsteer.apply(llm, -VECTOR):
            answer(llm)
        assert answer(llm) == cold(gguf_of("llama"), VECTOR)


@pytest.mark.filterwarnings("ignore::ggsteer.SteeringWarning")
def test_a_name_is_looked_up_and_trained_on_the_apps_own_weights(gguf_of, tmp_path, monkeypatch):
    llm = new_llama(gguf_of("lfm2"))
    VECTOR.save(tmp_path / "v.gguf")
    monkeypatch.setattr(llama_cpp, "llama_model_load_from_splits", None)
    monkeypatch.setattr("ggsteer.library.lookup.train", lambda model, recipe: model.chat("a", max_tokens=1) and VECTOR)
    answers = []
    for steer in (f"{tmp_path}/v.gguf:-1", "pirate:-1", -VECTOR, None):
        with ggsteer.apply(llm, steer):
            answers.append(answer(llm))
    assert answers[0] == answers[1].expected == answers[2] != answers[3].expected


def test_apply_without_a_block_is_pointed_out(gguf_of):
    with pytest.warns(ggsteer.SteeringWarning, match="steered nothing"):
        ggsteer.apply(new_llama(gguf_of("llama")), VECTOR)


def test_an_architecture_that_ignores_vectors(gguf_of):
    with pytest.raises(Error, match="'plamo2'"), ggsteer.apply(new_llama(gguf_of("plamo2")), VECTOR):
        pass


def test_a_change_in_the_middle_of_a_reply_is_refused(gguf_of):
    llm = new_llama(gguf_of("llama"))
    with ggsteer.apply(llm, VECTOR):
        tokens = llm.generate([1, 2, 3])
        next(tokens)
    with pytest.raises(Error, match="middle of a reply"):
        next(tokens)
    assert answer(llm) == cold(gguf_of("llama"), None)
