import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import ggsteer
import tiny
from ggsteer import Error
from ggsteer.backends.capture import Reads
from ggsteer.contrast.examples import Examples
from ggsteer.contrast.extraction import extract
from ggsteer.core.prefix_tree import PrefixTree
from reference import hooked
from tiny import distance, random_tokens


def branching_texts(count=300):
    """More paths than llama.cpp has sequences, with nested prefixes, repeats, and texts longer than a pass."""
    random = np.random.default_rng(0)
    texts = [random_tokens(0, 20), [7]]
    while len(texts) < count:
        stem = texts[random.integers(len(texts))]
        texts.append(stem[: random.integers(1, len(stem) + 1)] + random_tokens(len(texts), random.integers(0, 4)))
    return [*texts, texts[0] + random_tokens(1, 700), texts[0] + random_tokens(1, 600) + [1, 2]]


def last_tokens(backend, texts, layers=None):
    each = np.arange(len(texts))
    return backend.capture(texts, Reads.of(each, [len(text) - 1 for text in texts], each), layers)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=12), st.integers(1, 9))
def test_tree_has_one_row_for_each_distinct_prefix(texts, most_rows):
    tree = PrefixTree(texts)
    prefixes = {tuple(text[: end + 1]) for text in texts for end in range(len(text))}
    rows = [pair for batch in tree.batches(most_rows, 3) for pair in zip(batch.tokens, batch.positions, strict=True)]
    assert tree.size == len(rows) == len(prefixes)
    row_of = {}
    for index, text in enumerate(texts):
        for position, row in enumerate(tree.rows(np.array(index), np.arange(len(text)))):
            assert rows[row] == (text[position], position)
            assert row_of.setdefault(tuple(text[: position + 1]), row) == row


@pytest.fixture(scope="module")
def expected(module):
    return np.stack([hooked(module, text)[1][:, -1] for text in branching_texts()])


def test_llama_cpp_matches_transformers(checkpoint, placement, expected):
    with ggsteer.load(f"{checkpoint}:F16", **placement) as model:
        actual = last_tokens(model, branching_texts())
        assert max(map(distance, actual, expected, strict=True)) < 1e-2
        assert model.backend._capturer.context.rows_evaluated == PrefixTree(branching_texts()).size
        assert distance(last_tokens(model, branching_texts(), [2, 0, 2]), expected[:, [2, 0, 2]]) < 1e-2


def test_pytorch_matches_transformers_and_shares_prefixes(module, expected):
    backend = ggsteer.load_checkpoint(module)
    assert backend.shares_prefixes(800)
    rows = []
    with module.get_input_embeddings().register_forward_hook(lambda _, inputs, output: rows.append(inputs[0].numel())):
        assert max(map(distance, last_tokens(backend, branching_texts()), expected, strict=True)) < 1e-4
    assert sum(rows) == PrefixTree(branching_texts()).size


@pytest.mark.parametrize(
    "config",
    [
        lambda: tiny.llama_config("MistralConfig", sliding_window=8),
        lambda: transformers.MambaConfig(vocab_size=260, hidden_size=64, num_hidden_layers=3),
        lambda: transformers.BloomConfig(vocab_size=260, hidden_size=64, n_layer=3, n_head=4),
    ],
    ids=["sliding window", "recurrent", "alibi"],
)
def test_pytorch_models_that_cannot_share(tmp_path, config):
    backend = ggsteer.load_checkpoint(tiny.write_checkpoint(tmp_path, config()), dtype=torch.float32)
    texts = branching_texts(12)[:12]
    alone = [backend.module(torch.tensor([text]), output_hidden_states=True).hidden_states for text in texts]
    actual = last_tokens(backend, texts, [1])[:, 0]
    # Mamba's list starts at block 0's output, the others' at the embeddings.
    assert min(distance(actual, [states[index][0, -1].numpy() for states in alone]) for index in (1, 2)) < 1e-4


def test_a_callers_model_is_left_as_it_was(checkpoint):
    module = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, attention_dropout=0.5).train()
    backend = ggsteer.load_checkpoint(module)
    assert np.array_equal(backend.hidden(["some text"]), backend.hidden(["some text"]))
    assert all(part.training and not part._forward_hooks for part in module.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize("kind", tiny.STEERABLE)
def test_texts_together_equal_each_alone(gguf_of, kind):
    texts = branching_texts(12)
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        together = last_tokens(model, texts)
        for text, row in zip(texts, together, strict=True):
            assert distance(row, last_tokens(model, [text])[0]) < 1e-2


def test_span_means(model, module):
    texts = [random_tokens(0, 9), random_tokens(0, 9)[:5] + random_tokens(1, 7)]
    first, second = (hooked(module, text)[1] for text in texts)
    actual = model.capture(texts, Reads.spans([1, 3], [9, 12], 0, [1.0, -1.0]))[0]
    assert distance(actual, first[:, 1:].mean(1) - second[:, 3:].mean(1)) < 1e-2


def test_deeper_blocks_do_not_run(model):
    """Their cache stays as it was wiped."""
    import ctypes

    import llama_cpp

    def filled(layers):
        last_tokens(model, [random_tokens(0, 64)], layers)
        pointer = model.backend._capturer.context.pointer
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(pointer, 0))()
        llama_cpp.llama_state_seq_get_data(pointer, state, len(state), 0)
        return np.count_nonzero(state)

    filled(None)  # a new context still holds what its inspection wrote
    assert filled([1]) / filled(None) == pytest.approx(2 / tiny.BLOCKS, abs=0.03)


def test_memory_of_a_mean_does_not_hold_the_activations(model):
    def peak(pairs):
        examples = Examples([f"yes {n}" for n in range(pairs)], [f"no {n}" for n in range(pairs)])
        tracemalloc.start()
        extract(model, examples, raw=True)
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    for_each_pair = (peak(4000)[0] - peak(1000)[0]) / 3000
    assert for_each_pair < 2 * tiny.BLOCKS * tiny.WIDTH * 4 / 2


def test_a_nan_names_its_pair_and_layer(checkpoint, tmp_path):
    backend = ggsteer.load_checkpoint(shutil.copytree(checkpoint, tmp_path / "copy"))
    backend.module.get_input_embeddings().weight[backend.tokenizer.encode("#")[-1]] = torch.nan
    examples = Examples(list("abcde"), ["v", "w", "x", "y#", "z"])
    with pytest.raises(Error, match="layer 2 for the negative of pair 4"):
        extract(backend, examples, layers=[2, 3], raw=True)


def test_refusals(model):
    with pytest.raises(Error, match="layers 0 to 5, not 6"):
        model.hidden(["a"], [6])
    with pytest.raises(Error, match="text 2 has 3,001"):
        model.hidden(["a", "b" * 3000])
    assert model.hidden([]).shape == (0, tiny.BLOCKS, tiny.WIDTH)


def test_a_checkpoint_with_weights_missing_is_refused(module, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "headless")
    module.model.save_pretrained(folder)
    with pytest.raises(Error, match="lm_head"):
        ggsteer.load_checkpoint(folder)
