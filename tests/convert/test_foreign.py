"""Other tools' vector files."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
import types
import zipfile

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from ggsteer import Error, Vector
from ggsteer.core.steering import flatten

ROWS = np.arange(24, dtype=np.float32).reshape(6, 4)


def rows_by_layer(path, **options):
    """Which row of ROWS each layer got."""
    return {layer: ROWS.tolist().index(row.tolist()) for layer, row in Vector.load(path, **options).directions.items()}


def foreign_object(monkeypatch, path, **fields):
    """An instance that pickles as the class at `path` does."""
    module, _, name = path.rpartition(".")
    kind = dataclasses.make_dataclass(name, fields)
    kind.__module__ = module
    monkeypatch.setitem(sys.modules, module.partition(".")[0], types.ModuleType("package"))
    monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**{name: kind}))
    return kind(**fields)


SAVERS = {
    "pickle 2": lambda value, path: path.write_bytes(pickle.dumps(value, 2)),
    "pickle 4": lambda value, path: path.write_bytes(pickle.dumps(value, 4)),
    "pickle 5": lambda value, path: path.write_bytes(pickle.dumps(value, 5)),
    "torch": torch.save,
    "old torch": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_pickled_objects(tmp_path, monkeypatch, saver):
    with monkeypatch.context() as patch:
        repeng = foreign_object(
            patch, "repeng.extract.ControlVector", model_type="llama", directions={1: ROWS[1], 3: ROWS[3]}
        )
        SAVERS[saver](repeng, tmp_path / "repeng.pkl")
        tensors = {2: torch.tensor(ROWS[2]).bfloat16(), -1: torch.tensor(ROWS[5])}
        for site in ("decoder_block", "mlp"):
            other = foreign_object(
                patch, "steering_vectors.steering_vector.SteeringVector", layer_activations=tensors, layer_type=site
            )
            SAVERS[saver](other, tmp_path / f"{site}.pt")
    assert rows_by_layer(tmp_path / "repeng.pkl") == {1: 1, 3: 3}
    assert rows_by_layer(tmp_path / "decoder_block.pt", blocks=6) == {2: 2, 5: 5}
    with pytest.raises(Error, match="counts from the end"):
        Vector.load(tmp_path / "decoder_block.pt")
    with pytest.raises(Error, match="'mlp'"):
        Vector.load(tmp_path / "mlp.pt")


@pytest.mark.parametrize("saver", SAVERS)
def test_a_files_code_never_runs(tmp_path, saver):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    class InsideAStorage:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (pickle.dumps(MakesAFolder(), 2),)

    for value in (MakesAFolder(), InsideAStorage(), np.array([MakesAFolder()]), np.array([{}, {}])):
        SAVERS[saver]({1: value}, tmp_path / "v.pt")
        with pytest.raises(Error):
            Vector.load(tmp_path / "v.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("saver", ["pickle 4", "old torch"])
def test_tensors_outside_an_archive_keep_their_type_and_view(tmp_path, saver):
    whole = torch.tensor(ROWS)
    views = {0: whole[0].double(), 1: whole[1], 2: whole.half().T.contiguous()[:, 2], 3: torch.nn.Parameter(whole[3])}
    SAVERS[saver](views, tmp_path / "v.pt")
    assert rows_by_layer(tmp_path / "v.pt") == {layer: layer for layer in views}
    data = (tmp_path / "v.pt").read_bytes()
    for length in range(len(data) - 1, 20, -37):
        (tmp_path / "cut.pt").write_bytes(data[:length])
        with pytest.raises(Error):
            Vector.load(tmp_path / "cut.pt")


def test_stacks(tmp_path):
    for name in ("evil_response_avg_diff.pt", "stack.pt"):
        torch.save(torch.tensor(ROWS), tmp_path / name)
    shifted = {layer: layer + 1 for layer in range(5)}
    assert rows_by_layer(tmp_path / "evil_response_avg_diff.pt") == shifted
    assert rows_by_layer(tmp_path / "stack.pt", blocks=5) == rows_by_layer(tmp_path / "stack.pt", layer=-1) == shifted
    assert rows_by_layer(tmp_path / "stack.pt", layer=0) == {layer: layer for layer in range(6)}
    with pytest.raises(Error, match="--layer"):
        Vector.load(tmp_path / "stack.pt", blocks=6)  # the blocks' inputs or their outputs?


def test_bare_directions_and_dictionaries(tmp_path):
    np.save(tmp_path / "v.npy", ROWS[2][None].astype(np.float16))
    np.savez(tmp_path / "v.npz", layer_3=ROWS[3], **{"4": ROWS[4]})
    np.savez(tmp_path / "one.npz", ROWS[1])
    hooks = {"blocks.5.hook_resid_pre": ROWS[4], "blocks.5.hook_resid_post": ROWS[5]}
    safetensors.torch.save_file({k: torch.tensor(v).bfloat16() for k, v in hooks.items()}, tmp_path / "v.safetensors")
    cast = {
        "model_type": "llama",
        "directions": {str(n): ROWS[n].tolist() for n in (0, 1, 2)},
        "explained_variances": {},
    }
    (tmp_path / "v.svec").write_text(json.dumps(cast))
    assert rows_by_layer(tmp_path / "v.npy", layer=7) == {7: 2}
    assert rows_by_layer(tmp_path / "one.npz", layer=0) == {0: 1}
    assert rows_by_layer(tmp_path / "v.npz") == {3: 3, 4: 4}
    assert rows_by_layer(tmp_path / "v.safetensors") == {4: 4, 5: 5}
    assert rows_by_layer(tmp_path / "v.svec") == {0: 1, 1: 2}
    np.savez(tmp_path / "dashes.npz", **{"layer-1": ROWS[1], "layer-2": ROWS[2]})
    with pytest.raises(Error, match="not numbered by layer"):
        Vector.load(tmp_path / "dashes.npz", blocks=6)
    with pytest.raises(Error, match="already says"):
        Vector.load(tmp_path / "v.npz", layer=1)


@pytest.mark.parametrize(
    ("architecture", "mode"), [("controlvector", None), ("steeringvector", None), ("controlvector", "project")]
)
def test_other_tools_ggufs(tmp_path, cli, architecture, mode):
    writer = gguf.GGUFWriter(tmp_path / "in.gguf", architecture)
    writer.add_string(f"{architecture}.model_hint", "qwen2")
    writer.add_string("glp.mode", mode or "")
    for layer in (0, 2):
        writer.add_tensor(f"direction.{layer}", ROWS[layer].astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    _, notes = cli("convert", tmp_path / "in.gguf", "-o", tmp_path / "out.gguf")
    assert "layer 0" in notes and ("projected out" in notes) == bool(mode)
    assert rows_by_layer(tmp_path / "out.gguf") == {0: 0, 2: 2}
    assert [tensor.name for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors] == ["direction.2"]
    vector = Vector.load(tmp_path / "out.gguf")
    assert (vector.metadata.architecture, flatten(vector)[0].operator) == ("qwen2", "remove" if mode else "add")


def test_formats_without_tensors_need_no_pytorch(tmp_path):
    (tmp_path / "v.pkl").write_bytes(pickle.dumps({1: ROWS[1]}))
    safetensors.torch.save_file({"1": torch.tensor(ROWS[1]).bfloat16()}, tmp_path / "v.safetensors")
    script = (
        "import sys, ggsteer; [ggsteer.Vector.load(path) for path in sys.argv[1:]]; sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)


def test_sizes_that_lie_or_pass_the_limit(tmp_path):
    with (tmp_path / "lying.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)})
    with zipfile.ZipFile(tmp_path / "lying.npz", "w") as archive:
        archive.write(tmp_path / "lying.npy", "1.npy")
    np.savez_compressed(tmp_path / "packed.npz", np.zeros(2**27, np.uint8))
    torch.save({1: torch.zeros(1).expand(2**40)}, tmp_path / "view.pt")
    with (tmp_path / "large.gguf").open("wb") as file:
        file.truncate(2**30)
    causes = {
        "lying.npy": "damaged",
        "lying.npz": "damaged",
        "packed.npz": "unpacks",
        "view.pt": "shape",
        "large.gguf": "at most",
    }
    for name, cause in causes.items():
        with pytest.raises(Error, match=cause):
            Vector.load(tmp_path / name, layer=1)


@pytest.mark.parametrize(
    ("name", "layer", "layers", "width"),
    [
        ("easysteer-real1-pca.gguf", None, range(28), 1536),
        ("cvector-generator-gemma.gguf", None, range(1, 28), 3072),
        ("vec_ep20_layer15.pt", 15, [15], 4096),
        ("task_vector_layer-10.npy", 10, [10], 4096),
        ("james.pt", 3, [3], 3584),
    ],
)
def test_public_samples(samples, tmp_path, cli, name, layer, layers, width):
    command = ["convert", samples / "vectors" / name, "-o", tmp_path / "v.gguf"]
    if layer is not None:
        assert "--layer" in cli(*command, fails=True)
    cli(*command, *([] if layer is None else ["--layer", layer]))
    vector = Vector.load(tmp_path / "v.gguf")
    assert (vector.layers, vector.width) == (list(layers), width)


def test_public_lfs_pointer(samples, cli):
    assert "Git LFS pointer" in cli("info", samples / "vectors" / "lfs-pointer.gguf", fails=True)
