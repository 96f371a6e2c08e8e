"""Stock llama.cpp with the adapter, against stock llama.cpp with the vector."""

import numpy as np
import pytest

import ggsteer
from ggsteer import Error, Rule
from ggsteer.core.probabilities import divergence
from reference import stock_logits
from tiny import random_vector

VECTOR = random_vector(1, range(1, 5), scale=0.15)
TEXT = [{"role": "user", "content": "Which river is the longest, and why does nobody agree?"}]


# A tiny model has too few inputs to give a constant as exactly as a real one does.
@pytest.mark.filterwarnings("ignore:It steers less exactly")
@pytest.mark.parametrize("kind", ["qwen3", "gemma3", "gemma4", "experts", "lfm2"])
def test_the_adapter_steers_as_the_vector_does(gguf_of, tmp_path, kind):
    path, file = gguf_of(kind), tmp_path / "adapter.gguf"
    with ggsteer.load(path, threads=1) as model:
        tokens, reported = model.tokenizer.encode_chat(TEXT), ggsteer.export(model, VECTOR, file, device="cpu")
        assert not model.weights.adapters.chosen and reported.left < 0.15 * reported.plain
    plain = stock_logits(path, tokens)
    for scale in (1, -0.5):
        steered = stock_logits(path, tokens, VECTOR * scale)
        adapted = stock_logits(path, tokens, lora_path=str(file), lora_scale=scale)
        assert np.mean(divergence(steered, adapted)) < (0.15 if scale == 1 else 0.3) * np.mean(
            divergence(steered, plain)
        )


def test_what_an_adapter_cannot_do_is_refused(model, tmp_path, cli):
    for steer, cause in [(Rule(VECTOR, when="reply"), "only add a fixed vector"), (0 * VECTOR, "no steering")]:
        with pytest.raises(Error, match=cause):
            ggsteer.export(model, steer, tmp_path / "adapter.gguf")
    VECTOR.save(file := tmp_path / "v.gguf")
    for output, cause in [(file, "also an input"), (model.weights.path, "would be lost")]:
        assert cause in cli("export", "-m", model.weights.path, "--steer", file, "-o", output, fails=True)
