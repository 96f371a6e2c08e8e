"""Trains a small autoencoder on a quantized 135M model with sparsify, finds a feature, and steers with it.

pip install eai-sparsify
python examples/sae_steering.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sparsify import SparseCoder, SparseCoderConfig

import ggsteer

LAYER = 20
TOPICS = ["food", "football", "the election", "music", "the war", "science", "money", "the weather", "school", "films"]
OPENINGS = ["Tell me about {}.", "Write a story about {}.", "Give me advice on {}."]
FRAMES = ["We talked about {}.", "I really like {}.", "This book is all about {}."]
ABOUT_FOOD = [frame.format(topic) for frame in FRAMES for topic in ("cooking", "pasta", "soup", "desserts")]
OTHER = [frame.format(topic) for frame in FRAMES for topic in ("trains", "taxes", "the garden", "chess")]


def activations(model: ggsteer.Model) -> torch.Tensor:
    """Of text that the model writes."""
    prompts = [opening.format(topic) for topic in TOPICS for opening in OPENINGS]
    rows = []
    for seed in range(5):
        replies = model.batch(prompts, temperature=0.9, max_tokens=80, seed=seed)
        for reply in replies:
            rows.append(model.trace(model.tokenizer.encode(reply.text), [LAYER])[1:, 0])
    return torch.from_numpy(np.concatenate(rows))


def train(rows: torch.Tensor) -> SparseCoder:
    torch.manual_seed(0)
    coder = SparseCoder(rows.shape[1], SparseCoderConfig(num_latents=512, k=8))
    coder.b_dec.data = rows.mean(0)
    optimizer = torch.optim.Adam(coder.parameters(), 2e-3)
    for _ in range(1000):
        optimizer.zero_grad()
        unexplained = coder(rows[torch.randint(len(rows), (256,))]).fvu
        unexplained.backward()
        optimizer.step()
        coder.set_decoder_norm_to_unit_norm()
    print(f"{len(rows):,} tokens; {1 - unexplained.item():.0%} of a training batch's variance is explained")
    return coder


def main(folder: Path) -> None:
    model = ggsteer.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    if not folder.exists():
        train(activations(model)).save_to_disk(folder)
    sae = ggsteer.Sae.load(folder)
    feature = ggsteer.differing_features(model, sae, ABOUT_FOOD, OTHER)[0].feature
    print(f"feature {feature} promotes", ggsteer.promoted_words(model, sae, [feature])[feature])
    for steer in (None, ggsteer.feature_vector(sae, feature, model)):
        print(repr(model.chat("Suggest something to do on Sunday.", steer, temperature=0, max_tokens=48).text))


if __name__ == "__main__":
    main(Path(sys.argv[1], f"layers.{LAYER}"))
