"""Has the real sae-lens, eai-sparsify and tuned-lens packages write this folder, with what they compute from it.

They need an older transformers, so run it in an environment of its own. expected.npz names their versions.
"""

import shutil
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import sae_lens
import sparsify
import torch
from sae_lens.saes.sae import SAEMetadata
from tuned_lens.nn.lenses import TunedLens, TunedLensConfig

HERE = Path(__file__).parent
WIDTH, FEATURES = 8, 24
SAELENS = {
    "standard": ("Standard", {}),
    "no-bias": ("Standard", {"apply_b_dec_to_input": False}),
    "layer-norm": ("Standard", {"normalize_activations": "layer_norm"}),
    "constant-norm": ("Standard", {"normalize_activations": "constant_norm_rescale"}),
    "gated": ("Gated", {}),
    "jumprelu": ("JumpReLU", {}),
    "topk": ("TopK", {"k": 4}),
    "topk-rescaled": ("TopK", {"k": 4, "rescale_acts_by_decoder_norm": True}),
}


def randomised(module):
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter)
    return module.requires_grad_(False)


torch.manual_seed(0)
inputs = torch.randn(5, WIDTH) + 0.5
expected = {"inputs": inputs, "versions": [f"{n} {version(n)}" for n in ("sae-lens", "eai-sparsify", "tuned-lens")]}
for old in HERE.glob("*/"):
    shutil.rmtree(old)

for name, (kind, options) in SAELENS.items():
    metadata = SAEMetadata(hook_name="blocks.5.hook_resid_pre", neuronpedia_id="model/5-res")
    config = getattr(sae_lens, f"{kind}SAEConfig")(d_in=WIDTH, d_sae=FEATURES, metadata=metadata, **options)
    sae = randomised(getattr(sae_lens, f"{kind}SAE")(config))
    sae.save_model(HERE / name)
    expected[name], expected[f"{name} decoder"] = sae.encode(inputs), sae.W_dec

for activation in ("topk", "groupmax"):
    name = f"{activation}.layers.4"
    config = sparsify.SparseCoderConfig(activation=activation, num_latents=FEATURES, k=4)
    coder = randomised(sparsify.SparseCoder(WIDTH, config))
    coder.save_to_disk(HERE / name)
    found = coder.encode(inputs)
    expected[name] = torch.zeros(5, FEATURES).scatter(1, found.top_indices, found.top_acts)
    expected[f"{name} decoder"] = coder.W_dec

unembed = SimpleNamespace(unembedding=torch.nn.Linear(WIDTH, 3), unembedding_hash=lambda: "")
lens = randomised(TunedLens(unembed, TunedLensConfig("some/model", WIDTH, 3)))
lens.save(HERE / "tuned-lens")
expected["tuned-lens"] = torch.stack([lens.transform_hidden(inputs, index) for index in range(3)])
np.savez(HERE / "expected.npz", **{name: np.array(values) for name, values in expected.items()})
