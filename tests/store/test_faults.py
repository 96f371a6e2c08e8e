"""A kill, a full disk, a broken download, no network, a cache that cannot be written."""

import os
import resource
import signal

import huggingface_hub
import pytest

import ggsteer
from common import command
from ggsteer import Error, Vector
from tiny import random_vector


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("GGSTEER_CACHE", str(tmp_path / "cache"))
    return ["run", "-m", checkpoint, "-p", "a", "-n", "2", "-t", "1"]


def test_a_kill_during_a_write(run, tmp_path):
    dying = "import os, gguf; gguf.GGUFWriter.write_tensor_data = lambda *_: os.kill(os.getpid(), 9)"
    assert command(*run, before=dying).returncode == -signal.SIGKILL
    assert command(*run).returncode == 0 and not list(tmp_path.rglob("*.partial"))
    random_vector(0).save(tmp_path / "old.gguf")
    random_vector(1).save(tmp_path / "new.gguf")
    assert command("convert", tmp_path / "new.gguf", "-o", tmp_path / "old.gguf", before=dying).returncode
    assert Vector.load(tmp_path / "old.gguf").digest == random_vector(0).digest


@pytest.mark.parametrize("stage", ["converting", "quantizing"])
def test_a_full_disk(run, checkpoint, tmp_path, stage):
    if stage == "quantizing":
        ggsteer.load(f"{checkpoint}:F16").close()
    full = command(*run, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    last = full.stderr.splitlines()[-1]
    assert full.returncode == 1 and last.startswith("error: ") and "write" in last and str(tmp_path) in last, (
        full.stderr
    )
    assert not list(tmp_path.rglob("*.partial")) and command(*run).returncode == 0


def test_a_cache_that_cannot_be_written(run, cli, tmp_path):
    (tmp_path / "cache").write_text("in the way")
    assert "GGSTEER_CACHE" in cli(*run, fails=True)


def test_an_interrupted_download(checkpoint, monkeypatch):
    def download(repository, name, revision):
        if name == "model.safetensors" and not interrupted:
            interrupted.append(name)
            raise ConnectionResetError("connection reset")
        return checkpoint / name

    interrupted = []
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda name, revision: [file.name for file in checkpoint.iterdir()]
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(Error, match=r"Cannot fetch someone/flaky.*connection reset"):
        ggsteer.load("someone/flaky")
    with ggsteer.load("someone/flaky", threads=1) as model:
        assert model.chat("a", max_tokens=2, ignore_end=True).finish == "length"


def test_no_network(small):
    offline = {"env": {**os.environ, "HF_HUB_OFFLINE": "1"}}
    assert command("run", "-hf", f"{small.checkpoint}:Q8_0", "-p", "a", "-n", "1", **offline).returncode == 0
    missing = command("run", "-hf", "someone/unfetched", "-p", "a", **offline)
    assert missing.stderr.startswith("error: Cannot fetch someone/unfetched") and missing.stderr.count("\n") == 1


def test_a_build_that_lacks_a_symbol():
    from ggsteer.backends.llama import native

    with pytest.raises(Error, match="lacks ggml_no_such_function"):
        native._tap.Ggml(lambda name: native.address("ggml_no_such_function"))
