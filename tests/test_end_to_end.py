"""From a sentence and a checkpoint to a quantized model, here and in stock llama.cpp."""

import subprocess

import numpy as np
import pytest

import ggsteer
from common import PEERS, QUESTIONS, SMALL, stacked
from ggsteer import Vector
from tiny import random_vector

STOCK = PEERS / "llama-completion"


def excited_replies(model, steer):
    """The sentence has no exclamation mark, so reciting it scores nothing."""
    replies = model.batch(QUESTIONS, [steer], temperature=0, max_tokens=24)
    return sum("!" in reply.text for reply in replies)


def test_from_a_checkpoint_to_a_quantized_model(small, cli, few_checks, tmp_path):
    happy = ggsteer.train(ggsteer.load_checkpoint(SMALL), "You are overjoyed.", effort=0.5, calibrate=False)
    assert excited_replies(small, None) == 0 and excited_replies(small, happy) >= 3
    (2.5 * happy).save(tmp_path / "too-strong.gguf")
    _, notes = cli("calibrate", tmp_path / "too-strong.gguf", "-m", small.weights.path, "-o", tmp_path / "tuned.gguf")
    tuned = Vector.load(tmp_path / "tuned.gguf")
    assert "before:" in notes and "after:" in notes
    assert 0.5 < np.linalg.norm(stacked(tuned)) / np.linalg.norm(stacked(happy)) < 1.8
    assert tuned.metadata.lowest <= 0 < 1 <= tuned.metadata.highest and excited_replies(small, tuned) >= 2


@pytest.mark.skipif(not STOCK.exists(), reason="`make peers` builds stock llama.cpp")
def test_stock_llama_cpp_loads_our_file_and_writes_the_same(small, tmp_path):
    vector = random_vector(0, range(8, 20), 3.0, 576)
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
