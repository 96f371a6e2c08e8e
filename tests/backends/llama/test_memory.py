"""Models that barely fit: placing weights, the size of the cache, and checkpoints of what cannot be cut back."""

import os
import re

import llama_cpp
import psutil
import pytest

import ggsteer
import tiny
from common import command
from ggsteer import Error, Reading
from tiny import all_logits, distance, random_tokens, random_vector

TOKENS, VECTOR = random_tokens(0, 20), random_vector(0)
WATCH = [Reading(tiny.BLOCKS - 1, random_vector(seed).directions[1]) for seed in range(8)]


def cache_bytes(model):
    pointer = model.backend.loop.context.pointer
    return llama_cpp.llama_state_seq_get_size(pointer, 0)


def verbose_run(*options):
    asked = ["run", "-t", "1", "-p", "a", "-n", "4", "--temp", "0", *options]
    return command(*asked, input="", env=os.environ | {"GGSTEER_VERBOSE": "1"}, errors="replace", check=True)


def fetched_blocks(model):
    """How many blocks run on a device: only their activations have to be fetched."""
    tap = model.backend.loop.context.tap
    before = tap.bytes_fetched
    model.complete([1], watch=[Reading(layer, VECTOR.directions[1]) for layer in range(tiny.BLOCKS)], max_tokens=1)
    return (tap.bytes_fetched - before) // (4 * tiny.WIDTH)


def test_layers_and_context_are_fitted_to_a_device(gguf_of, worker):
    with ggsteer.load(gguf_of("llama"), threads=1) as plain:
        expected = all_logits(plain, TOKENS, VECTOR)
    with ggsteer.load(gguf_of("llama"), threads=1, rpc=[worker], fit_ctx=512) as roomy:
        assert (fetched_blocks(roomy), roomy.context_length) == (tiny.BLOCKS, 2048)
    everything = psutil.virtual_memory().total // 2**20
    with ggsteer.load(gguf_of("llama"), threads=1, rpc=[worker], fit_ctx=512, fit_target=everything) as tight:
        assert fetched_blocks(tight) <= 1 and tight.context_length == 512
        assert distance(all_logits(tight, TOKENS, VECTOR), expected) < 1e-2
    with ggsteer.load(gguf_of("llama"), threads=1, rpc=[worker], fit_target=everything, gpu_layers=99) as told:
        assert fetched_blocks(told) == tiny.BLOCKS


def test_a_split_between_two_workers(gguf_of, worker, second_worker):
    with ggsteer.load(gguf_of("llama"), threads=1) as plain:
        expected = all_logits(plain, TOKENS, VECTOR)
    with ggsteer.load(gguf_of("llama"), threads=1, rpc=[worker, second_worker], tensor_split=[1, 2]) as split:
        assert distance(all_logits(split, TOKENS, VECTOR), expected) < 1e-2 and fetched_blocks(split) == tiny.BLOCKS


@pytest.mark.parametrize("flags", [["--n-cpu-moe", "6"], ["-ot", "exps=CPU"]])
def test_experts_stay_on_the_cpu(gguf_of, worker, flags):
    def on_worker(*more):
        done = verbose_run("-m", gguf_of("experts"), "--rpc", worker, *more)
        return done.stdout, float(re.findall(r"RPC.* model buffer size = +([\d.]+)", done.stderr)[-1])

    (whole, size), (moved, smaller) = on_worker(), on_worker(*flags)
    assert whole == moved and smaller < size / 3


def test_a_quantized_cache(small):
    with ggsteer.load(small.weights.path, cache_type_k="q8_0", cache_type_v="q8_0", flash_attn="on") as quantized:
        small.forget()
        assert distance(*(all_logits(model, TOKENS) for model in (quantized, small))) < 0.2
        assert cache_bytes(quantized) / cache_bytes(small) == pytest.approx(8.5 / 16, abs=0.02)


def test_a_sliding_window_has_no_full_cache(gguf_of):
    done = verbose_run("-m", gguf_of("gemma3"), "-c", "16384")
    assert int(re.search(r"creating +SWA KV cache, size = (\d+)", done.stderr)[1]) <= 1024


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "gemma3"])
def test_a_chat_goes_on_from_a_checkpoint(gguf_of, placement, kind):
    """As a reasoning model's template does, the history has another reply than the one that was written."""

    def turn(model, history, tokens=1):
        return model.chat(history, VECTOR, watch=WATCH, temperature=0, max_tokens=tokens, ignore_end=True)

    history = [{"role": "user", "content": "Tell me all about it. " * 5}]
    with ggsteer.load(gguf_of(kind), **placement) as model:
        first = turn(model, history, 900 if kind == "gemma3" else 8)  # long enough to overwrite the window
        history += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Why not? " * 5}]
        edited = [*history[:2], {"role": "user", "content": "Oh."}]
        replies = [turn(model, each) for each in (history, history, edited)]
        assert replies[1].cached_tokens > replies[1].prompt_tokens - 16
        for reply, asked in zip(replies, (history, history, edited), strict=True):
            model.forget()
            assert reply.cached_tokens > first.prompt_tokens - 16
            assert distance(reply.tokens[0].readings, turn(model, asked).tokens[0].readings) < 1e-2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_type_k": "q3"}, "q8_0"),
        ({"tensor_split": [1, 1, 1, 1, 1, 1, 1, 1, 1]}, "devices"),
        ({"tensor_split": [0]}, "one above"),
        ({"override_tensor": {"exps": "GPU9"}}, "there are CPU"),
        ({"override_tensor": {"(": "CPU"}}, "cannot load"),
    ],
)
def test_bad_placements(gguf_of, options, cause):
    with pytest.raises(Error, match=cause):
        ggsteer.load(gguf_of("llama"), **options)


def test_a_checkpoint_goes_with_its_conversation(gguf_of):
    """A later chat in the same sequence must not be taken back to the earlier one's state."""

    with ggsteer.load(gguf_of("mamba"), threads=1, parallel=2) as model:
        replies = [model.chat(text, max_tokens=1) for text in ("a" * 40, "b" * 40, "c" * 90, "c" * 60)]
        assert [reply.cached_tokens for reply in replies] == [0] * 4


def test_the_split_and_flash_attention_are_obeyed(gguf_of, worker, second_worker):
    log = verbose_run("-m", gguf_of("llama"), "--rpc", f"{worker},{second_worker}", "-ts", "1,6", "-fa", "off").stderr
    first, second = map(float, re.findall(r"RPC.* model buffer size = +([\d.]+)", log)[-2:])
    assert max(first, second) > 4 * min(first, second) and re.search(r"flash_attn += disabled", log)
