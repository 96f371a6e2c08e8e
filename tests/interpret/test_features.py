import json
import shutil
import tracemalloc

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import ggsteer
from common import DATA
from ggsteer import Error, Sae, Vector
from ggsteer_convert import tensor_rows
from reference import hooked
from tiny import distance

PEERS = DATA / "peers"
EXPECTED = np.load(PEERS / "expected.npz")
WRITTEN = sorted(path.parent.name for path in PEERS.glob("*/cfg.json"))


def edited(tmp_path, name, config=None, **changes):
    folder = shutil.copytree(PEERS / name, tmp_path / name, dirs_exist_ok=True)
    (folder / "cfg.json").write_text(json.dumps((config or json.loads((folder / "cfg.json").read_text())) | changes))
    return folder


def write_gemma_scope(folder, save=np.savez, **tensors):
    folder.mkdir(parents=True)
    save(folder / "params.npz", **tensors)
    return folder


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("block", [2**24, 24])
def test_files_that_the_real_packages_wrote(name, block, monkeypatch):
    monkeypatch.setattr(tensor_rows, "_BLOCK_VALUES", block)
    sae = Sae.load(PEERS / name)
    assert distance(sae.encode(EXPECTED["inputs"]), EXPECTED[name]) < 1e-5
    assert {n: row.tolist() for n, row in sae.vector(7).directions.items()} == {
        4: EXPECTED[f"{name} decoder"][7].tolist()
    }
    assert sae.link(7) == (None if "layers" in name else "https://www.neuronpedia.org/model/5-res/7")


def test_old_configurations(tmp_path):
    old = {"d_in": 8, "hook_point": "blocks.5.hook_resid_post", "model_name": "llama"}
    sae = Sae.load(edited(tmp_path, "topk", old, activation_fn_str="topk", activation_fn_kwargs={"k": 4}))
    assert sae.layer == 5 and distance(sae.encode(EXPECTED["inputs"]), EXPECTED["topk"]) < 1e-5
    centred = EXPECTED["inputs"] - EXPECTED["inputs"].mean(1, keepdims=True)
    for_gpt2 = Sae.load(edited(tmp_path, "standard", old, model_name="gpt2-small")).encode(EXPECTED["inputs"])
    assert distance(for_gpt2, Sae.load(PEERS / "standard").encode(centred)) < 1e-5


def test_gemma_scope(tmp_path):
    """The same weights as sae-lens's JumpReLU, which subtracts the decoder's bias where Gemma Scope does not."""
    tensors = safetensors.numpy.load_file(PEERS / "jumprelu" / "sae_weights.safetensors")
    in_columns = tensors | {"W_enc": np.asfortranarray(tensors["W_enc"])}
    first = write_gemma_scope(tmp_path / "layer_20/width_16k/average_l0_71", **tensors)
    packed = write_gemma_scope(tmp_path / "layer_20/packed", np.savez_compressed, **in_columns)
    (second := tmp_path / "second").mkdir()
    safetensors.numpy.save_file({k.lower(): v for k, v in tensors.items()}, second / "params.safetensors")
    (second / "config.json").write_text(json.dumps({"hf_hook_point_in": "model.layers.20.output"}))
    for sae in map(Sae.load, (first, packed, second)):
        assert sae.layer == 20 and np.array_equal(sae.directions([9, 2, 9]), tensors["W_dec"][[9, 2, 9]])
        assert distance(sae.encode(EXPECTED["inputs"] - tensors["b_dec"]), EXPECTED["jumprelu"]) < 1e-5
    with pytest.raises(Error, match="'mlp'"):
        Sae.load(write_gemma_scope(tmp_path / "gemma-scope-2b-pt-mlp/layer_3/a", **tensors))
    with pytest.raises(Error, match="--layer"):
        Sae.load(write_gemma_scope(tmp_path / "moved", **tensors))
    assert Sae.load(tmp_path / "moved", layer=3).layer == 3


def test_bfloat16(tmp_path):
    file = edited(tmp_path, "standard") / "sae_weights.safetensors"
    safetensors.torch.save_file({k: v.to(torch.bfloat16) for k, v in safetensors.torch.load_file(file).items()}, file)
    assert distance(Sae.load(file).encode(EXPECTED["inputs"]), EXPECTED["standard"]) < 2e-2


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("standard", {"metadata": {"hook_name": "blocks.5.hook_mlp_out"}}, "hook_mlp_out"),
        ("standard", {"metadata": {"hook_name": "blocks.0.hook_resid_pre"}}, "blocks.0.hook_resid_pre"),
        ("standard", {"architecture": "temporal"}, "'temporal'"),
        ("standard", {"architecture": "gated"}, "b_gate"),
        ("topk", {"k": 99}, "k is 99"),
        ("topk.layers.4", {"transcode": True}, "transcoder"),
    ],
)
def test_refusals(tmp_path, name, changes, cause):
    with pytest.raises(Error, match=cause):
        Sae.load(edited(tmp_path, name, **changes))


def test_a_site_in_a_folders_name_and_a_cut_file(tmp_path):
    with pytest.raises(Error, match=r"layers\.4\.mlp"):
        Sae.load(shutil.copytree(PEERS / "topk.layers.4", tmp_path / "layers.4.mlp"), layer=4)
    assert Sae.load(shutil.copytree(PEERS / "topk.layers.4", tmp_path / "layers.4-k32"), layer=4).layer == 4
    file = edited(tmp_path, "standard") / "sae_weights.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(Error, match="cut short"):
        Sae.load(file)


def test_only_one_autoencoder_is_fetched(monkeypatch):
    fetched = []
    names = [path.relative_to(PEERS).as_posix() for path in PEERS.glob("*/*")]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository, revision: names)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, revision: fetched.append(name) or PEERS / name
    )
    assert Sae.load("someone/saes/gated").file.architecture == "gated" and len(fetched) == 2
    with pytest.raises(Error, match=r"Name one of .*jumprelu"):
        Sae.load("someone/saes")


@pytest.fixture
def letters(module, model, tmp_path):
    """Feature n is the direction of the nth token's embedding, which layer 0 still holds."""
    rows = module.get_input_embeddings().weight.numpy()
    tensors = {"W_enc": rows.T.copy(), "W_dec": rows, "b_enc": np.full(260, -5, "f"), "b_dec": np.ones(64, "f")}
    return write_gemma_scope(tmp_path / "layer_0", threshold=np.ones(260, "f"), **tensors)


def test_commands(cli, model, module, letters, tmp_path):
    on, (q, z) = ["-m", model.weights.path, "-t", "1"], model.tokenizer.encode_part("qz")
    listed = json.loads(cli("sae", "features", letters, "-p", "aqz", "--json", "--top", "1", *on)[0])["tokens"]
    hidden = hooked(module, model.tokenizer.encode("aqz"))[1][0]
    expected = hidden @ module.get_input_embeddings().weight.numpy().T - 5
    assert [token["features"][0]["feature"] for token in listed] == expected.argmax(1).tolist()
    assert distance([token["features"][0]["activation"] for token in listed], expected.max(1)) < 1e-2
    promoted = module.lm_head(module.model.norm(module.get_input_embeddings().weight[expected[-1].argmax()]))
    assert listed[-1]["features"][0]["promotes"][0] == model.tokenizer.decode([int(promoted.argmax())])

    (tmp_path / "d.json").write_text(json.dumps([[f"{n} and q{n}", f"{n} and z{n}"] for n in range(30)]))
    found = json.loads(cli("sae", "compare", letters, "--data", tmp_path / "d.json", "--json", *on)[0])
    assert found[0]["feature"] == q and z not in [each["feature"] for each in found]

    assert "guess" in cli("sae", "vector", letters, "--feature", q, "-o", tmp_path / "v.gguf")[1]
    direction = Vector.load(tmp_path / "v.gguf").directions[0]
    assert np.corrcoef(direction, module.get_input_embeddings().weight[q])[0, 1] > 0.999
    assert "0 to 259" in cli("sae", "vector", letters, "--feature", "260", "-o", tmp_path / "v.gguf", fails=True)
    assert "8 wide" in cli("sae", "features", PEERS / "gated", "-p", "a", *on, fails=True)


def test_memory_does_not_hold_the_matrices(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_rows, "_BLOCK_VALUES", 2**18)
    decoder, zeros = np.random.default_rng(0).standard_normal((2**16, 64), np.float32), np.zeros(2**16, np.float32)
    tensors = {"W_enc": decoder.T.copy(), "W_dec": decoder, "b_enc": zeros, "threshold": zeros, "b_dec": zeros[:64]}
    sae = Sae.load(write_gemma_scope(tmp_path / "layer_2", **tensors))
    tracemalloc.start()
    tokens = ggsteer.active_features(model, sae, "abc")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tokens[-1][1]) == 3 and peak < decoder.nbytes / 2
