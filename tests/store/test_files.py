"""No file is lost, left half-written or mixed up with another."""

import json
import os
import resource
import shutil
import signal
import stat
from contextlib import contextmanager

import numpy as np
import pytest

import ggsteer
from common import command
from ggsteer import Error, Vector
from ggsteer.backends.llama import conversion
from ggsteer.core.files import file_errors
from ggsteer.interpret.pictures import save_grids
from ggsteer.store import cache
from ggsteer.training.lorra import Adapter
from ggsteer_convert import files
from ggsteer_convert.checkpoint import convert
from tiny import all_logits, distance, random_vector

PAIRS = [(f"yes {n}", f"no {n}") for n in range(10)]


@contextmanager
def disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(params=["unnamed", "named"])
def either_way(request, monkeypatch, tmp_path):
    if request.param == "named":  # as on systems other than Linux
        monkeypatch.setattr(files, "OPEN_FILES", tmp_path / "nowhere")


@pytest.mark.parametrize(
    "name",
    [
        "v.gguf",
        "v.npz",
        "v.safetensors",
        "probe",
        "lens",
        "adapter",
        "baked",
        "converted",
        "quantized",
        "grid.html",
        "grid.png",
    ],
)
def test_a_disk_that_fills_at_any_point(model, checkpoint, tmp_path, monkeypatch, either_way, name):
    monkeypatch.setattr(conversion, "note", lambda text: None)  # pytest keeps stderr on the same disk
    pair = np.ones((2, 64)), np.ones((64, 2))
    writers = {
        "probe": lambda: (
            ggsteer.train_probe(model, [(f"{a} {'ab' * n}", f"{'c' * n} {b}") for n, (a, b) in enumerate(PAIRS)]).save
        ),
        "lens": lambda: ggsteer.fit_lens(model, tokens=512).lens.save,
        "adapter": lambda: Adapter("llama", 1.0, {"blk.0.attn_q.weight": pair}, {}).save,
        "baked": lambda: lambda path: ggsteer.bake(model, random_vector(0), path),
        "converted": lambda: lambda path: file_errors()(convert)(checkpoint, path, "tiny"),
        "quantized": lambda: lambda path: conversion._quantize(model.weights.path, path, "Q8_0"),
        "grid": lambda: lambda path: save_grids(path, ggsteer.look(model, [1, 2]).as_grid()),
        "v": lambda: random_vector(0).save,
    }
    write, path = writers[name.partition(".")[0]](), tmp_path / name
    write(path)
    old = path.read_bytes()
    shortfalls = [1, 2, 31, 33, 300, 4000, 4200, 9000, 30_000, len(old) // 2, len(old)]
    for missing in [each for each in shortfalls if each <= len(old)]:
        with pytest.raises(Error, match=r"(?i)cannot write"), disk_of(len(old) - missing):
            write(path)
        assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == old


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_write_leaves_nothing(tmp_path, death):
    random_vector(0).save(tmp_path / "v.gguf")
    dying = f"import os, gguf; gguf.GGUFWriter.write_tensor_data = lambda *_: os.kill(os.getpid(), {death:d})"
    assert command("convert", tmp_path / "v.gguf", "-o", tmp_path / "new.gguf", before=dying).returncode
    assert os.listdir(tmp_path) == ["v.gguf"]  # noqa: PTH208


def test_what_a_killed_writer_left_goes_with_a_later_write(tmp_path):
    old, recent = (tmp_path / f".{name}.ggsteer.partial" for name in "ab")
    old.touch(), recent.touch()
    os.utime(old, (0, 0))
    random_vector(0).save(tmp_path / "v.gguf")
    assert not old.exists() and recent.exists()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_file_keeps_its_permissions(tmp_path, either_way, mode):
    (tmp_path / "usual").touch()
    random_vector(0).save(path := tmp_path / "v.gguf")
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    path.chmod(mode)
    random_vector(1).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode and Vector.load(path).digest == random_vector(1).digest


def test_a_model_whose_file_is_replaced_stays_itself(gguf_of, tmp_path):
    path = shutil.copy(gguf_of("llama"), tmp_path / "m.gguf")
    with ggsteer.load(path, threads=1) as model, ggsteer.load(gguf_of("llama"), threads=1) as original:
        stamp = model.stamp
        shutil.copy(gguf_of("qwen3"), tmp_path / "other.gguf").replace(path)
        assert model.stamp == stamp and model.info.identity == original.info.identity
        assert distance(model.differentiable()([1, 2]).cpu(), all_logits(original, [1, 2])) < 1e-2
        assert ggsteer.look(model, [1, 2]).as_json() == ggsteer.look(original, [1, 2]).as_json()
        for each, name in [(model, "a.gguf"), (original, "b.gguf")]:
            ggsteer.bake(each, random_vector(0), tmp_path / name)
        assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_a_model_whose_file_is_written_over_says_so(gguf_of, tmp_path):
    with ggsteer.load(path := shutil.copy(gguf_of("llama"), tmp_path / "m.gguf"), threads=1) as model:
        with path.open("ab") as file:
            file.write(b"more")
        with pytest.raises(Error, match="changed since the model was loaded"):
            model.differentiable()


def test_a_damaged_cache_is_made_again(checkpoint, tmp_path, monkeypatch):
    def use():
        with ggsteer.load(f"{checkpoint}:Q8_0", threads=1) as model:
            return (
                all_logits(model, [1, 2]).tolist(),
                ggsteer.rule("pirate", model).vector.digest,
                cache.remembered(1, lambda: [2, 3]),
            )

    monkeypatch.setenv("GGSTEER_CACHE", str(tmp_path))
    monkeypatch.setattr("ggsteer.library.lookup.train", lambda model, recipe: random_vector(0))
    first = use()
    entries = [file for file in tmp_path.rglob("*.*") if file.suffix in (".gguf", ".json")]
    assert len(entries) == 4
    for share in (0.9, 0):
        for file in entries:
            os.truncate(file, int(share * file.stat().st_size))
        assert use() == first


def test_dials_move_out_of_the_cache_and_go_by_name(cli, model, gguf_of, tmp_path, monkeypatch):
    monkeypatch.setenv("GGSTEER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GGSTEER_DATA", str(tmp_path / "data"))
    dials = [
        Vector(random_vector(seed).directions, model.info.metadata()).described(sentence="Be bold.") for seed in (1, 2)
    ]
    for folder, dial in zip("ab", dials, strict=True):  # as 0.1.0 kept them, for two files of one model
        (tmp_path / "cache" / "dials" / folder).mkdir(parents=True)
        dial.save(tmp_path / "cache" / "dials" / folder / "bold.gguf")
    listed = json.loads(cli("list", "--json")[0])
    assert [entry["name"] for entry in listed if "file" in entry] == ["bold-2", "bold"]
    shutil.rmtree(tmp_path / "cache" / "dials")

    assert [ggsteer.rule(name, model).vector.digest for name in ("Bold:0.5", "bold-2")] == [
        each.digest for each in dials
    ]
    run = ["run", "-p", "a", "-n", "8", "--temp", "0", "-t", "1", "--steer", "bold", "-m"]
    assert cli(*run, model.weights.path)[0].rstrip("\n") == model.chat(
        "a", dials[0], max_tokens=8, temperature=0
    ).text.rstrip("\n")
    assert json.loads(cli("info", "bold", "--json")[0])["sentence"] == "Be bold."
    cli("convert", "bold", "-o", tmp_path / "out.gguf")
    assert Vector.load(tmp_path / "out.gguf").digest == dials[0].digest
    assert f"is for {model.info.name}" in cli(*run, gguf_of("qwen3"), fails=True)
