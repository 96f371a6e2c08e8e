"""Sites, patching and saved activations, against hooks in transformers."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import ggsteer
import tiny
from ggsteer import Error, Site
from ggsteer.interpret import activations
from reference import adding, hooked
from tiny import distance, random_tokens

CLEAN, CORRUPTED = ([random_tokens(seed + n, 7) for n in range(3)] for seed in (0, 10))
GPT2 = {"vocab_size": 260, "n_embd": 64, "n_layer": 6, "n_head": 4, "bos_token_id": 257, "eos_token_id": 259}
# For each kind of site, the module whose output it is, or with a "<" whose input.
MODULES = {
    "llama": {"attention": "self_attn.o_proj", "head": "<self_attn.o_proj", "mlp": "mlp", "neuron": "<mlp.down_proj"},
    "gpt2": {"attention": "attn.c_proj", "head": "<attn.c_proj", "mlp": "mlp", "neuron": "<mlp.c_proj"},
}
MODULES["olmo2"] = MODULES["llama"] | {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
KINDS = ["residual", "attention", "head", "mlp", "neuron"]


@pytest.fixture(scope="module", params=MODULES)
def pair(request, tmp_path_factory):
    """A GGUF model, and a function that runs its checkpoint with hooks."""
    configs = {"gpt2": transformers.GPT2Config(**GPT2), "olmo2": tiny.llama_config("Olmo2Config")}
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("sites"), configs.get(request.param))
    module = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    blocks = module.transformer.h if request.param == "gpt2" else module.model.layers

    def run(texts, hooks):
        with ExitStack() as stack:
            for site, hook in hooks.items():
                name = MODULES[request.param].get(site.kind, "")
                target = blocks[site.layer].get_submodule(name.lstrip("<"))

                def changed(x, site=site, hook=hook):
                    return hook(x.unflatten(-1, (4, -1)) if site.kind == "head" else x).reshape(x.shape)

                if name.startswith("<"):
                    stack.enter_context(target.register_forward_pre_hook(lambda _, x, f=changed: (f(x[0]),)))
                else:
                    stack.enter_context(target.register_forward_hook(lambda _, x, y, f=changed: f(y)))
            return module(torch.tensor(texts)).logits

    with ggsteer.load(f"{folder}:F16", threads=1) as model:
        yield model, run


@pytest.mark.parametrize("kind", KINDS)
def test_a_site_is_read_and_changed_as_by_a_hook(pair, kind):
    model, run = pair
    forward, seen = model.differentiable("cpu"), []
    for site in (Site(kind, 0), Site(kind, 5)):
        expected = run(CLEAN, {site: lambda x: seen.append(x) or x.flip(1) / 2})
        assert distance(forward.read(CLEAN, [site])[0], seen[-1]) < 1e-3
        assert (
            distance(forward(CLEAN, edit={site: lambda x: x.flip(1) / 2}), expected)
            < 1e-3
            < distance(run(CLEAN, {}), expected)
        )


def test_one_head_and_one_token_are_ablated_or_replaced(pair):
    model, run = pair

    def by_hand(x):
        x = x.clone()
        x[:, :, 1], x[:, -2, 3] = 0, torch.arange(16.0)
        return x

    edits = {Site("head", 2, 1): 0, Site("head", 2, 3, position=-2): np.arange(16.0)}
    expected = run(CLEAN[:1], {Site("head", 2): by_hand})[0]
    assert distance(model.differentiable("cpu")(CLEAN[0], edit=edits), expected) < 1e-3


@pytest.mark.parametrize("kind", ["head", "residual"])
def test_patching_agrees_with_hooks(pair, kind):
    model, run = pair
    layers, axis = [0, 4], 2 if kind == "head" else 1

    def score(texts, hooks):
        logits = run(texts, hooks)[:, -1]
        return (logits[:, 5] - logits[:, 9]).mean()

    def patched(layer, place, share):
        site, seen = Site(kind, layer), []
        score(CLEAN, {site: lambda x: seen.append(x) or x})
        mask = torch.zeros_like(seen[0]).index_fill(axis, torch.tensor(place), 1)
        return float(score(CORRUPTED, {site: lambda x: x + share * mask * (seen[0] - x)}))

    whole = float(score(CLEAN, {}) - score(CORRUPTED, {}))
    for method, (low, high) in {"activation": (0, 1), "attribution": (-0.01, 0.01)}.items():
        found = ggsteer.patch(model, CLEAN, CORRUPTED, 5, 9, kind=kind, method=method, layers=layers, device="cpu")
        places = range(found.effects.shape[1])
        expected = np.array([[patched(n, p, high) - patched(n, p, low) for p in places] for n in layers]) / (high - low)
        assert distance(found.effects, expected / whole) < 0.02
    (site, effect), *_ = found.top()
    assert effect == found.effects.max() == found.effects[layers.index(site.layer), site.index or site.position or 0]


@pytest.mark.parametrize("kind", ["experts", "gemma3", "granite", "lfm2"])
def test_a_blocks_parts_add_up_to_its_output(gguf_of, kind):
    with ggsteer.load(gguf_of(kind), threads=1) as model:
        sites = [Site("residual", 1), Site("attention", 2), Site("mlp", 2), Site("residual", 2)]
        *parts, output = model.differentiable("cpu").read(CLEAN, sites)
        assert distance(sum(parts), output) < 1e-5 and distance(output[1], model.trace(CLEAN[1], [2])[:, 0]) < 1e-2


def test_mistakes_are_named(gguf_of):
    with ggsteer.load(gguf_of("experts"), threads=1) as model:
        forward = model.differentiable("cpu")
        for mistake, cause in [
            (lambda: forward.read(CLEAN, [Site("neuron", 1)]), "experts"),
            (lambda: forward.read(CLEAN, [Site("head", 1, 4)]), "There are 4 heads"),
            (lambda: forward(CLEAN, edit={Site("mlp", 6): 0}), "layers 0 to 5"),
            (lambda: forward(CLEAN, edit={Site("mlp", 1): torch.ones(5)}), r"shape \[3, 7, 64\], so \[5\]"),
            (lambda: forward([[1, 2], [3]]), "equally many"),
            (lambda: ggsteer.patch(model, "ab", "abc", "a"), "Pair 1 has 3 and 4 tokens"),
            (lambda: ggsteer.patch(model, "ab", "cd", "xy"), "one token"),
            (lambda: ggsteer.patch(model, "ab", "ab", "x", layers=[1]), "nothing to restore"),
        ]:
            with pytest.raises(Error, match=cause):
                mistake()


def test_saved_activations(model, module, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(activations, "_TOKENS_AT_ONCE", 40)
    texts = [random_tokens(0, 30), random_tokens(0, 9), random_tokens(1, 600), [5], random_tokens(0, 9), [3, 4]]
    vector, file = tiny.random_vector(0), tmp_path / "a.safetensors"
    ggsteer.save_activations(model, texts, file, [4, 1], steer=vector)
    saved = load_file(file)
    assert set(saved) == {"offsets", "tokens", "residual.1", "residual.4"}
    for text, start, stop in zip(texts, saved["offsets"], saved["offsets"][1:], strict=False):
        assert saved["tokens"][start:stop].tolist() == text
        assert distance(saved["residual.4"][start:stop], hooked(module, text, adding(vector))[1][4]) < 1e-2

    (tmp_path / "texts.txt").write_text("One\n\nthree\n")
    cli("activations", tmp_path / "texts.txt", "--site", "head", "--layers", "2", "-o", file, "-m", model.weights.path)
    expected = model.differentiable("cpu").read(model.tokenizer.encode("three"), [Site("head", 2)])[0]
    assert distance(load_file(file)["head.2"][4:], expected) < 1e-3


@pytest.mark.filterwarnings("ignore:The test examples")
def test_results_plot_themselves_and_keep_text_as_text(model, tmp_path):
    text, vector = "<b>$x$", tiny.random_vector(0)
    probe = ggsteer.train_probe(model, [("yes", "no"), ("sure", "never"), ("aye", "nay"), ("ok", "not")])
    swept = model.sweep(text, vector, [0, 1], watch=probe, max_tokens=8)
    assert swept.replies[1].text == model.chat(text, vector, max_tokens=8, temperature=0).text
    results = [ggsteer.look(model, text), ggsteer.scan(model, probe, text), swept]
    results.append(ggsteer.patch(model, text, "<i>$y$", "a", kind="mlp", method="attribution"))
    for result in results:
        html, figure = result._repr_html_(), result.plot()
        assert html.count("<td") == result.as_grid().values.size and "<b>" not in html and "<html" not in html
        assert figure._repr_png_().startswith(b"\x89PNG") and figure.axes[0].images
        result.plot(str(tmp_path / "result.svg"))
        assert "<svg" in (tmp_path / "result.svg").read_text("utf-8")
