"""A checkpoint on a GPU, over several processes, or spread by a device map."""

import json
import subprocess
import sys

import pytest
import torch

import ggsteer
import tiny
from common import QUESTIONS, free_port, stacked
from ggsteer import Vector
from ggsteer.training import teacher
from ggsteer.training.fitting import Fit
from tiny import distance

LAYERS = list(range(1, tiny.BLOCKS))
BRIEFLY = {"effort": 0.1, "calibrate": False}


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="PyTorch finds no GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.02), (None, 0.3)])
def test_a_gpu_fits_what_the_cpu_fits(checkpoint, dtype, tolerance):
    cpu = ggsteer.load_checkpoint(checkpoint, device="cpu", dtype=torch.float32)
    gpu = ggsteer.load_checkpoint(checkpoint, dtype=dtype)
    assert gpu.module.device.type != "cpu"
    batches = [teacher.teach(cpu, "Be bold.", [teacher.Question(text, 0) for text in QUESTIONS])] * 5
    assert distance(*(Fit(backend.differentiable(), LAYERS).run(batches, 0.015) for backend in (gpu, cpu))) < tolerance
    assert distance(*(backend.hidden(QUESTIONS) for backend in (gpu, cpu))) < tolerance / 5


@pytest.mark.parametrize("source", [["Be bold.", "--effort", "0.2"], ["--data", "pairs.json"]], ids=["distill", "mean"])
def test_two_processes_equal_one(checkpoint, tmp_path, source):
    (tmp_path / "pairs.json").write_text(json.dumps([[f"yes {n}", f"no {n}"] for n in range(21)]))
    script = tmp_path / "float32.py"  # so that rounding cannot change a sampled token
    script.write_text(
        "import sys, torch\nfrom ggsteer.cli import main\nfrom ggsteer.backends.torch import loading\n"
        "loading.fastest_dtype = lambda device: torch.float32\nsys.exit(main())"
    )
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    for name, launcher in [("one.gguf", []), ("two.gguf", torchrun)]:
        options = ["train", *source, "--checkpoint", checkpoint, "--device", "cpu", "--no-calibrate", "-o", name]
        subprocess.run([sys.executable, *launcher, script, *options], cwd=tmp_path, check=True, timeout=200)
    assert distance(*(stacked(Vector.load(tmp_path / name)) for name in ("two.gguf", "one.gguf"))) < 1e-2


def test_a_model_spread_by_device_map(checkpoint, module, tmp_path):
    from transformers import AutoModelForCausalLM

    places = {"model.embed_tokens": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}
    places |= {f"model.layers.{block}": "disk" if block % 2 else "cpu" for block in range(tiny.BLOCKS)}
    spread = AutoModelForCausalLM.from_pretrained(checkpoint, device_map=places, offload_folder=tmp_path)
    backends = ggsteer.load_checkpoint(spread), ggsteer.load_checkpoint(checkpoint, device="auto", dtype=torch.float32)
    assert distance(*(stacked(ggsteer.train(backend, "Be bold.", **BRIEFLY)) for backend in backends)) < 1e-2
