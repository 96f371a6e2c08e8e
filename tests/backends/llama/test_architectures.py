"""Steering and reading on llama.cpp's random models whose graphs are out of the ordinary."""

import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import architectures
import ggsteer
import tiny
from ggsteer import Error, Reading, Rule, SteeringWarning
from reference import stock_logits
from tiny import all_logits, distance, random_tokens, random_vector

UNUSUAL = """gemma4-dense nemotron_h-dense nemotron_h_moe-dense mimo2-moe maion-coder-moe deepseek4-moe deepseek41-moe
glm5-next-moe xing4_0-moe cogvlm-dense qwen35-dense gpt-oss-moe minicpm3-dense qwen2moe-moe kimi-k3-moe"""


@pytest.fixture(scope="module")
def random_models(tmp_path_factory):
    if not architectures.WRITER.exists():
        assert not os.environ.get("CI"), "CI must run `make peers`"
        pytest.skip("`make peers` builds the writer of llama.cpp's random models")
    pattern = f"^({'|'.join(name.rpartition('-')[0] for name in UNUSUAL.split())})$"
    return {path.stem: path for path in architectures.write_models(tmp_path_factory.mktemp("random"), pattern)}


@pytest.mark.parametrize("name", UNUSUAL.split())
def test_steering_and_reading_match_stock_llama_cpp(random_models, name):
    assert architectures.steering_error(random_models[name]) < architectures.MOST_LOGIT_ERROR


@pytest.mark.parametrize("name", ["gemma4-dense", "qwen2moe-moe", "kimi-k3-moe"])
def test_baking_past_a_per_layer_embedding_a_gated_expert_or_no_adapter(random_models, name, tmp_path):
    left, growth = architectures.baking_error(Path(shutil.copy(random_models[name], tmp_path)), "cpu")
    assert left < 0.1 and growth < 0.01


@pytest.mark.parametrize("name", ["nemotron_h-dense", "maion-coder-moe"])
def test_a_vector_on_another_device_than_its_addition(random_models, worker, name):
    """So it is where the CPU's layers end, and in all of them while a GPU reads a prompt for the CPU."""
    path, tokens = random_models[name], architectures.TOKENS
    with ggsteer.load(path, threads=1, gpu_layers=0) as model:
        vector = random_vector(0, model.native_layers(), width=model.info.width)
        plain, expected = all_logits(model, tokens), all_logits(model, tokens, vector)
    weights_only = {"gpu_layers": 0, "override_tensor": {"blk": f"RPC0[{worker}]"}}
    for options in ({"gpu_layers": 1}, weights_only):
        with ggsteer.load(path, threads=1, rpc=[worker], **options) as model:
            assert distance(all_logits(model, tokens, vector), expected) < distance(plain, expected) / 20


def test_layers_that_stock_llama_cpp_leaves_out_are_named(random_models):
    with ggsteer.load(random_models["nemotron_h-dense"], threads=1) as model:
        vector = random_vector(0, range(1, model.info.blocks), width=model.info.width)
        with pytest.warns(SteeringWarning, match="adds no vector at layer"):
            all_logits(model, [1, 2], vector)
        with pytest.raises(Error, match="has no other"):
            all_logits(model, [1, 2], vector.only(set(vector.layers) - set(model.native_layers())))


@pytest.mark.parametrize("kind", ["gemma3n", "gemma4"])
def test_gemmas_streams_and_pruned_rows(gguf_of, placement, kind):
    prompts, vectors = [random_tokens(seed, 9 + 5 * seed) for seed in range(3)], list(map(random_vector, range(3)))
    expected = [stock_logits(gguf_of(kind), *each)[-1] for each in zip(prompts, vectors, strict=True)]
    with ggsteer.load(gguf_of(kind), **placement) as model:
        with model.branches(prompts, vectors) as together:
            assert distance(together.logits(), expected) < 2e-2
        last, along = tiny.BLOCKS - 1, Reading.along(vectors[0], tiny.BLOCKS - 1)
        clamp = Rule(vectors[0].only([last]), operator="clamp", value=3.0)
        (token,) = model.complete(prompts[2], clamp, watch=[along], max_tokens=1, ignore_end=True).tokens
        assert token.readings == pytest.approx([3.0], abs=1e-3)
        assert np.allclose(model.trace(prompts[2], [last], clamp)[:, 0] @ along.direction, 3.0, atol=1e-3)


def test_token_ids_stand_for_texts(model):
    ids, options = model.tokenizer.encode("abc"), {"temperature": 0, "max_tokens": 4, "ignore_end": True}
    expected = model.complete("abc", **options).text
    assert model.complete(np.array(ids), **options).text == expected
    assert [reply.text for reply in model.batch([ids, "abc"], raw=True, **options)] == [expected] * 2
    assert np.array_equal(*model.hidden([ids, "abc"]))
    for bad in ([260], [-1], [], [1.5]):
        for use in (model.complete, lambda tokens: model.hidden([tokens])):
            with pytest.raises(Error):
                use(bad)


def test_a_fitted_context_keeps_the_rope_that_training_sees(random_models, worker, tmp_path):
    fields = gguf.GGUFReader(path := shutil.copy(random_models["minicpm3-dense"], tmp_path), "r+").fields
    for key, length in [("context_length", 8192), ("rope.scaling.original_context_length", 1024)]:
        fields[f"minicpm3.{key}"].parts[-1][0] = length
    with ggsteer.load(path, threads=1, rpc=[worker], fit_ctx=512) as model:
        assert model.context_length == 1024
