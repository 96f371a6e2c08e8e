"""Runs llama.cpp's own server tests, from its source package, against stock llama-server and then against ggsteer.

Their models are replaced by a small random one, so a test counts only if stock llama-server passes it with that.
As a plugin of pytest, this module starts the server that the variable SERVER names.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "build/source/vendor/llama.cpp"
RESULTS = ROOT / "build/server-suite"
STAND_IN = RESULTS / "stand-in.gguf"
# The others need speech, vision, embedding or decision models, or downloads; or test the router, proxy and agent.
FILES = """basic chat_completion compat_anthropic compat_gcp compat_oai_responses completion ctx_shift ignore_eos infill
kv_keep_only_active metrics security sleep slot_save template tokenize tool_call"""
# These tune llama-server's own scheduling, or turn on what ggsteer always has.
SWITCHES = {
    "--offline",
    "--jinja",
    "--no-jinja",
    "--kv-unified",
    "--backend_sampling",
    "--metrics",
    "--slots",
}
SETTINGS = {"--batch-size", "--ubatch-size"}


def write_stand_in():
    """With 512 of Llama's tokens, as the tests' own model has. It writes only words, and so never stops."""
    source = gguf.GGUFReader(SOURCE / "models/ggml-vocab-llama-spm.gguf").fields
    pieces, scores, types = (source[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "scores", "token_type"))
    letters = [n for n, piece in enumerate(pieces) if piece == "▁" or (len(piece) == 1 and piece.isascii())]
    kept = [*range(509 - len(letters)), *letters]
    writer = gguf.GGUFWriter(STAND_IN, "llama")
    sizes = {"context_length": 8192, "embedding_length": 64, "block_count": 2, "feed_forward_length": 64}
    for key, size in (sizes | {"attention.head_count": 2}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*(pieces[n] for n in kept), "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    writer.add_token_scores([*(scores[n] for n in kept), 0.0, 0.0, 0.0])
    writer.add_token_types([*(types[n] for n in kept), 3, 3, 3])
    writer.add_chat_template("chatml")
    random = np.random.default_rng(0)
    output = random.standard_normal((512, 64)) * 0.3
    output[:259] = output[-3:] = 0
    tensors = {"token_embd": random.standard_normal((512, 64)), "output": output, "output_norm": np.ones(64)}
    for block in range(2):
        tensors |= {f"blk.{block}.{name}_norm": np.ones(64) for name in ("attn", "ffn")}
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{block}.{name}"] = random.standard_normal((64, 64)) * 0.1
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def take(words, flag):
    if flag in words:
        words.pop(place := words.index(flag))
        return words.pop(place)


def start(command, **options):
    words = [*command[1:], "--model", str(STAND_IN), "--threads", "1"]
    take(words, "--hf-file")
    if "stories260K" not in (take(words, "--hf-repo") or ""):
        pytest.skip("needs the router or another model")
    if words[words.index("--host") + 1] == "0.0.0.0":
        pytest.skip("would listen on the network")
    if os.environ["SERVER"] == "stock":
        return subprocess.Popen([ROOT / "build/peers/bin/llama-server", *words], **options)
    if "--kv-unified" not in words and "--parallel" in words:  # llama-server divides the context among its slots
        share = int(take(words, "--ctx-size")) // int(words[words.index("--parallel") + 1])
        words += ["--ctx-size", str(share)]
    if "--api-key" in words and "--cors-origins" not in words:  # llama-server's default, which ours has to be given
        words += ["--cors-origins", "*"]
    for flag in SETTINGS:
        take(words, flag)
    words = [word for word in words if word not in SWITCHES]
    return subprocess.Popen([sys.executable, "-m", "ggsteer", "serve", *words], **options)


def pytest_collection_finish(session):
    utils = sys.modules["utils"]
    utils.ServerPreset.load_all = lambda: None
    utils.subprocess = SimpleNamespace(Popen=start, TimeoutExpired=subprocess.TimeoutExpired)


def pytest_terminal_summary(terminalreporter):
    kinds = ("passed", "failed", "skipped", "error")
    outcomes = {report.nodeid: kind for kind in kinds for report in terminalreporter.stats.get(kind, [])}
    (RESULTS / f"{os.environ['SERVER']}.json").write_text(json.dumps(outcomes))


def run(server, tests):
    options = ["-q", "--tb=line", "--show-capture=no", "-p", Path(__file__).stem, "-m", "not slow"]
    environment = os.environ | {"SERVER": server, "PYTHONPATH": str(Path(__file__).parent)}
    subprocess.run(
        [sys.executable, "-m", "pytest", *options, *tests], cwd=SOURCE / "tools/server/tests", env=environment
    )
    return json.loads((RESULTS / f"{server}.json").read_text())


if __name__ == "__main__":
    RESULTS.mkdir(parents=True, exist_ok=True)
    write_stand_in()
    stock = run("stock", [f"unit/test_{name}.py" for name in FILES.split()])
    ours = run("ggsteer", [test for test, outcome in stock.items() if outcome == "passed"])
    print("llama-server:", dict(Counter(stock.values())))
    print("ggsteer, on those that passed:", dict(Counter(ours.values())))
