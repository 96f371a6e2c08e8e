"""`model.differentiable()`, against stock llama.cpp and against transformers."""

import gc
import os
import weakref

import numpy as np
import pytest
import torch

import architectures
import ggsteer
import tiny
from architectures import MOST_LOGIT_ERROR, MOST_SLOPE_ERROR
from ggsteer import Error
from ggsteer.backends.llama import conversion
from ggsteer.backends.llama.graph import attention, forward, matrices, ops
from ggsteer.core import extras
from ggsteer_convert.lora import Adapter
from reference import stock_logits
from tiny import distance, random_tokens, random_vector

TOKENS = random_tokens(0, 40)
DEVICES = ["cpu", *([torch.accelerator.current_accelerator().type] if torch.accelerator.is_available() else [])]
FAMILIES = """llama-dense llama-moe llama4-moe qwen2-dense qwen2moe-moe qwen3-dense qwen3moe-moe qwen35-dense
qwen35moe-moe gemma2-dense gemma3-dense gemma4-dense mistral3-dense phi3-dense phimoe-moe granite-dense
granitehybrid-dense olmo2-dense olmoe-moe smollm3-dense gpt-oss-moe deepseek2-moe deepseek32-moe deepseek4-moe
glm4-dense glm4moe-moe lfm2-dense lfm2moe-moe bloom-dense mamba-dense kimi-linear-moe nemotron_h-dense"""


@pytest.fixture(scope="module")
def random_models(tmp_path_factory):
    if not architectures.WRITER.exists():
        assert not os.environ.get("CI"), "CI must run `make peers`"
        pytest.skip("`make peers` builds the program that writes llama.cpp's random models")
    folder = tmp_path_factory.mktemp("random")
    architectures.write_models(folder, f"^({'|'.join(name.rpartition('-')[0] for name in FAMILIES.split())})$")
    return folder


def worst(pairs):
    return max(map(distance, *pairs, strict=True))


def matches(path, device="cpu"):
    logits, slope = architectures.errors(path, device)
    return logits < MOST_LOGIT_ERROR and slope < MOST_SLOPE_ERROR


def logits_and_gradient(function, tokens=TOKENS):
    width = function.info.width
    directions = torch.tensor(0.1 * np.random.default_rng(1).standard_normal((2, width)), requires_grad=True)
    logits = function(tokens, add={0: directions[0], 3: directions[1]})
    logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].sum().backward()
    return logits.detach().cpu(), directions.grad


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES.split())
def test_a_family_matches_stock_llama_cpp(random_models, name, device):
    assert matches(random_models / f"{name}.gguf", device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["gemma3n", "gemma4", "yarn", "experts", "lfm2"])
def test_deeper_models_and_other_layouts(gguf_of, kind, device):
    assert matches(gguf_of(kind), device)


def unrotated(node, x, *rest):
    return x


def without_window(node, queries, keys, values, mask, *rest):
    """Forgets the sliding window, but not that a token sees only earlier ones."""
    return attention._flash_attention(node, queries, keys, values, mask.flip(-1).cummax(-1)[0].flip(-1), *rest)


def keys_without_gradient(node, queries, keys, *rest):
    return attention._flash_attention(node, queries, keys.detach(), *rest)


@pytest.mark.parametrize(
    ("op", "fault"),
    [("ROPE", unrotated), ("FLASH_ATTN_EXT", without_window), ("FLASH_ATTN_EXT", keys_without_gradient)],
)
def test_the_comparison_can_fail(random_models, monkeypatch, op, fault):
    monkeypatch.setitem(ops.OPERATIONS, op, fault)
    monkeypatch.setitem(forward._MOST_ERROR, False, np.inf)
    assert not matches(random_models / "gemma3-dense.gguf")


def test_the_gradient_is_that_of_transformers(model, module):
    ours, theirs = (
        logits_and_gradient(each.differentiable("cpu")) for each in (model, ggsteer.load_checkpoint(module))
    )
    assert ours[0].shape == (len(TOKENS), tiny.VOCABULARY)
    assert worst((ours, theirs)) < 1e-4
    texts = [TOKENS[:9], TOKENS[:5]], [TOKENS[9:12], TOKENS[20:30]]
    hidden = (each.differentiable("cpu").hidden(*texts, [5, 0]) for each in (model, ggsteer.load_checkpoint(module)))
    assert distance(*hidden) < 1e-4


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough for K-quants."""
    config = tiny.llama_config(hidden_size=256, intermediate_size=512, num_hidden_layers=4)
    return tiny.write_checkpoint(tmp_path_factory.mktemp("wide"), config, scale=0.04)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantization", conversion.QUANTIZATIONS[1:])
def test_every_quantization_packed_or_not(wide, monkeypatch, quantization, device):
    """The reference is an F32 file of the same values, which gguf-py unpacked."""
    with ggsteer.load(f"{wide}:{quantization}", threads=1) as model:
        with ggsteer.load(tiny.unpacked(model.weights.path, wide / "unpacked.gguf"), threads=1) as exact:
            expected = logits_and_gradient(exact.differentiable("cpu"))
        assert worst((logits_and_gradient(model.differentiable(device)), expected)) < 0.05
        monkeypatch.setattr(matrices, "fastest_dtype", lambda device: torch.float32)
        monkeypatch.setattr(matrices, "free_memory", lambda device: 2**22)
        monkeypatch.setattr(matrices, "_HOST_SLAB", 5000)
        for on_device in (False, True):
            if on_device:  # as a GPU does it
                monkeypatch.setattr(
                    matrices.Matrices, "_unpacks_on_device", lambda _, m: m.kind in matrices.dequant.GGML_BLOCK
                )
            function = model.differentiable(device)
            assert not function._matrices.keeps_unpacked
            assert worst((logits_and_gradient(function), expected)) < 1e-3


@pytest.mark.parametrize("kind", ["experts", "gemma4", "mamba"])
@pytest.mark.parametrize("budget", [0, 10**5])
def test_computing_blocks_again_changes_nothing_and_keeps_less(gguf_of, monkeypatch, kind, budget):
    def run():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            function(TOKENS, {0: torch.zeros(tiny.WIDTH, requires_grad=True)})
        return *logits_and_gradient(function), sum({x.data_ptr(): x.nbytes for x in saved}.values())

    with ggsteer.load(gguf_of(kind), threads=1) as model:
        function = model.differentiable("cpu")
    *whole, saved = run()
    monkeypatch.setattr(forward, "_HOST_ACTIVATIONS", budget)
    *again, fewer = run()
    assert worst((again, whole)) < 1e-6 and fewer < saved / 2


def test_a_split_file_with_an_adapter(tmp_path, gguf_of):
    tiny.write_gguf(tmp_path / "m.gguf", "llama", split_max_tensors=20)
    random = np.random.default_rng(0)
    pairs = {
        f"blk.{b}.ffn_up.weight": (random.normal(0, 0.1, (4, 64)), random.normal(0, 0.1, (96, 4))) for b in range(6)
    }
    Adapter("llama", 8.0, pairs, {}).save(tmp_path / "a.gguf")
    vector = random_vector(0)
    with ggsteer.load(tmp_path / "m-00002-of-00003.gguf", lora=[(tmp_path / "a.gguf", 0.5)], threads=1) as model:
        logits = model.differentiable()(TOKENS, vector.directions).cpu()
        assert ggsteer.train(model, "Be bold.", effort=0.1, calibrate=False).metadata.method == "distill"
    adapted = stock_logits(gguf_of("llama"), TOKENS, vector, lora_path=str(tmp_path / "a.gguf"), lora_scale=0.5)
    assert distance(logits, adapted) < 5e-3 < distance(stock_logits(gguf_of("llama"), TOKENS, vector), adapted) / 10


def test_wherever_the_layers_are(checkpoint, placement, model):
    with ggsteer.load(f"{checkpoint}:F16", **placement) as placed:
        assert worst(logits_and_gradient(each.differentiable()) for each in (placed, model)) < 1e-5


def test_a_real_quantized_model(small):
    tokens = small.tokenizer.encode_chat("Why do we yawn?")
    vector = random_vector(0, range(1, 30), 1.0, 576)
    ours = small.differentiable()(tokens, vector.directions).cpu().numpy()
    theirs, plain = (stock_logits(small.weights.path, tokens, steer) for steer in (vector, None))
    assert distance(ours, theirs) < distance(plain, theirs) / 5


def test_an_unknown_operation_and_a_mismatch_are_named(model, monkeypatch):
    monkeypatch.setitem(ops.OPERATIONS, "ROPE", unrotated)
    with pytest.raises(Error, match=r"'llama' model: .*logits differ from llama.cpp's by \d+%"):
        ggsteer.train(model, "Be bold.")
    monkeypatch.delitem(ops.OPERATIONS, "ROPE")
    with pytest.raises(Error, match=r"the operation ROPE.*--method quick"):
        ggsteer.train(model, "Be bold.")


@pytest.mark.parametrize(
    ("tokens", "add", "cause"),
    [
        ([], {}, "1 to 2,048 tokens"),
        ([0] * 2049, {}, "not 2,049"),
        ([1, 260], {}, "0 to 259, not 260"),
        ([1.5], {}, "not 1.5"),
        ("text", {}, "token ids"),
        ([1], {6: torch.zeros(64)}, "layers 0 to 5"),
        ([1], {1: torch.zeros(1)}, r"shape \[64\], not \[1\]"),
    ],
)
def test_bad_calls(model, tokens, add, cause):
    with pytest.raises(Error, match=cause):
        model.differentiable()(tokens, add)


def test_one_token_many_tokens_and_a_closed_model(model):
    function, long = model.differentiable(), random_tokens(0, 1100)
    expected = tiny.all_logits(model, long)
    model.close()
    assert distance(function(torch.tensor(long)).cpu(), expected) < 1e-2
    assert distance(function(long[:1]).cpu(), expected[:1]) < 1e-2
    with pytest.raises(Error, match="closed"):
        model.differentiable()


def test_logits_outlive_their_function(gguf_of):
    direction = torch.zeros(tiny.WIDTH, requires_grad=True)
    with ggsteer.load(gguf_of("llama"), threads=1) as model:
        function = model.differentiable()
    logits, mapping = function(TOKENS, {1: direction}), weakref.ref(function._weights)
    del function
    gc.collect()
    assert mapping()
    logits.sum().backward()
    assert direction.grad.any()


def test_it_needs_the_extra(model, monkeypatch):
    monkeypatch.setitem(extras._EXTRAS, "train", ["a_module_that_is_not_installed"])
    with pytest.raises(Error, match=r'pip install "ggsteer\[train\] @ file:'):
        model.differentiable()
