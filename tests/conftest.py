import os
import signal
import socket
import subprocess
import sys
import time
from functools import cache

import llama_cpp
import pytest
from hypothesis import settings

import ggsteer
import tiny
from common import ROOT, SMALL, free_port
from ggsteer.backends.llama.devices import local_gpus
from ggsteer.cli import main
from ggsteer.training.material import material

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("long", deadline=None, max_examples=1500, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, worker_id):
    """The workers share it, so that each model is converted once."""
    run = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGSTEER_CACHE", str((run if worker_id == "master" else run.parent) / "cache"))
        patch.setenv("GGSTEER_DATA", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(scope="session")
def samples():
    folder = ROOT.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the public sample files are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def gguf_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    return cache(lambda kind: tiny.write_gguf(folder / f"{kind}.gguf", kind))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def module(checkpoint):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)


@pytest.fixture
def model(checkpoint):
    """The F16 conversion of `module`."""
    with ggsteer.load(f"{checkpoint}:F16", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def small():
    with ggsteer.load(f"{SMALL}:Q8_0") as loaded:
        yield loaded


@pytest.fixture
def few_demonstrations(monkeypatch):
    """A tiny model has a token for each letter, and learns nothing from them anyway."""
    monkeypatch.setitem(material(), "demonstrations", material()["demonstrations"][2:3])


@pytest.fixture
def few_checks(monkeypatch):
    """Calibration asks three questions in place of eight, which on a real model saves minutes."""
    monkeypatch.setitem(material(), "checks", material()["checks"][:3])


@pytest.fixture(scope="session")
def worker():
    """The address of an RPC worker on this machine: a real device whose tensors are not host memory."""
    yield from _worker()


@pytest.fixture
def second_worker():
    yield from _worker()


def _worker():
    if not llama_cpp.llama_supports_rpc():
        assert not os.environ.get("CI"), "CI must build llama.cpp with RPC"
        pytest.skip("llama.cpp was built without RPC")
    port = free_port()
    command = [sys.executable, "-m", "ggsteer", "worker", "--port", str(port), "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(params=["host", "remote", "half remote", *(["gpu", "half gpu"] if local_gpus() else [])])
def placement(request):
    """Options for `load` that put the layers on the CPU, on a worker or a GPU, or half on each."""
    layers = 0 if request.param == "host" else tiny.BLOCKS // 2 + 1 if "half" in request.param else -1
    workers = [request.getfixturevalue("worker")] if "remote" in request.param else []
    return {"threads": 1, "rpc": workers, "gpu_layers": layers}


@pytest.fixture
def cli(capfd):
    """Runs a command, and returns its stdout and stderr; with `fails`, its one line of error."""

    def run(*arguments, fails=False):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as leaving:
            status = leaving.code
        out, err = capfd.readouterr()
        assert (status != 0) == fails, err
        if fails:
            assert not out
            assert err.startswith("error: ") and err.count("\n") == 1, err
            return err
        return out, err

    return run
