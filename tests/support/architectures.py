"""Steering, the gradient and baking on llama.cpp's random models, against stock llama.cpp. As a script, on all."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from ctypes import c_char_p, c_void_p
from pathlib import Path
from unittest.mock import patch

import gguf
import llama_cpp
import numpy as np
import torch

import ggsteer
from common import PEERS
from ggsteer.backends.llama.native import Quiet, function, ggml
from ggsteer.core.probabilities import divergence, log_softmax
from tiny import all_logits, distance

WRITER = PEERS / "test-llama-archs"
TOKENS = np.random.default_rng(0).integers(128, size=72).tolist()  # past the sliding windows, and a recurrent chunk
MOST_LOGIT_ERROR = 5e-3
MOST_SLOPE_ERROR = 0.03
DIAL_SIZE = 0.4  # over all of its layers, against an activation, as a trained one has


def write_models(folder, architectures="."):
    """As written, their norms' weights are near 0, which makes attention so flat that a wrong rope would pass."""
    subprocess.run([WRITER, "-o", folder, "-s", "1", "-a", architectures], check=True, capture_output=True)
    paths = sorted(Path(folder).glob("*.gguf"))
    for path in paths:
        for tensor in gguf.GGUFReader(path, "r+").tensors:
            if "norm" in tensor.name and not tensor.name.endswith(".bias") and abs(tensor.data.mean()) < 0.5:
                tensor.data[...] += 1
    return paths


class Stock:
    """Through llama.cpp's C API, with no flash attention and a float32 cache, so that it shares little with ours."""

    def __init__(self, path, context=256):
        self.context = context  # by which some models choose their rope
        ggml()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = 0
        with Quiet():
            self.model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        self.shape = llama_cpp.llama_model_n_layer(self.model), llama_cpp.llama_model_n_embd(self.model)
        self.first_outputs = 0  # nodes named as block 0's output, of which the last is

    def logits(self, tokens, directions):
        """`directions` is [blocks, width]. A control vector cannot reach block 0, so a callback edits its output:
        most of the models have two blocks, and without it no gradient would pass through either."""
        seen = []

        @llama_cpp.ggml_backend_sched_eval_callback
        def edit(node, asking, user):
            if asking:
                return function("ggml_get_name", c_char_p, c_void_p)(node) == b"l_out-0"
            seen.append(node)
            if len(seen) == self.first_outputs:
                start = function("ggml_get_data", ctypes.POINTER(ctypes.c_float), c_void_p)(node)
                rows = function("ggml_nrows", ctypes.c_int64, c_void_p)(node)
                np.ctypeslib.as_array(start, (rows, self.shape[1]))[...] += directions[0]
            return True

        params = llama_cpp.llama_context_default_params()
        params.cb_eval = edit
        params.n_ctx, params.n_threads, params.n_threads_batch = self.context, 1, 1
        params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.op_offload = False
        table = np.ascontiguousarray(directions[1:], np.float32)
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(ids, len(tokens))
        batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        with Quiet():
            context = llama_cpp.llama_init_from_model(self.model, params)
            values = table.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            llama_cpp.llama_set_adapter_cvec(context, values, table.size, self.shape[1], 1, len(table))
            assert llama_cpp.llama_decode(context, batch) == 0
            size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), size)).copy()
            llama_cpp.llama_free(context)
        self.first_outputs = len(seen)
        return logits


def errors(path, device="cpu"):
    """The relative errors of the steered logits and of their slope; None if stock llama.cpp ignores a vector."""
    stock, random = Stock(path), np.random.default_rng(0)
    vector, along = 0.3 * random.standard_normal((2, *stock.shape), np.float32)
    if np.array_equal(stock.logits(TOKENS, vector), stock.logits(TOKENS, 0 * vector)):
        return None
    expected = stock.logits(TOKENS, vector)
    with ggsteer.load(path, threads=1) as model:
        forward = model.differentiable(device)
    directions = torch.tensor(vector, requires_grad=True)
    add = {layer: directions[layer] for layer in forward.layers}
    logits = forward(TOKENS, add).cpu()

    # In a batch whose texts share a start, each must get what it gets alone.
    other = TOKENS[:20] + TOKENS[:25]
    together = forward.logits([TOKENS[:30], other[:22]], [TOKENS[30:], other[22:]], add).detach().cpu()
    apart = np.concatenate([expected[29:], stock.logits(other, vector)[21:]])

    def slope_error(step):
        """Along the change itself, and along a random blend of the logits."""
        change = (stock.logits(TOKENS, vector + step * along) - stock.logits(TOKENS, vector - step * along)) / (
            2 * step
        )
        size = np.linalg.norm(change)
        blends = change / size, random.standard_normal(change.shape, np.float32)
        gradients = (torch.autograd.grad(logits, directions, torch.tensor(b), retain_graph=True)[0] for b in blends)
        return max(
            abs((g.numpy() * along).sum() - (b * change).sum()) / size for g, b in zip(gradients, blends, strict=True)
        )

    # Too short a step drowns in rounding, and too long a one bends or changes a choice of experts.
    slope = np.inf
    for step in (1e-2, 1e-3, 1e-1):
        slope = slope if slope < MOST_SLOPE_ERROR / 3 else min(slope, slope_error(step))
    return float(max(distance(logits.detach(), expected), distance(together, apart))), float(slope)


def steering_error(path):
    """The worst relative error of several ways to steer and read; None if stock llama.cpp ignores a vector."""
    stock = Stock(path, 512)
    directions = 0.3 * np.random.default_rng(0).standard_normal(stock.shape, np.float32)
    directions[0] = 0
    plain, up, down = (stock.logits(TOKENS, sign * directions) for sign in (0, 1, -1))
    if np.array_equal(plain, up):
        return None
    vector, prompts = ggsteer.Vector(dict(enumerate(directions[1:], 1))), [TOKENS, TOKENS[:40], TOKENS[:9]]
    exact = {"cache_type_k": "f32", "cache_type_v": "f32", "flash_attn": "off"}  # rounding sets some of them adrift
    with (
        ggsteer.load(path, threads=1, context=512, parallel=4, **exact) as model,
        warnings.catch_warnings(action="ignore"),
    ):
        found = [distance(all_logits(model, TOKENS, vector), up)]
        for model.backend.loop.context.tap.add_in_graph in (False, True):
            model.forget()
            with model.branches(prompts, [vector, -vector, None]) as mixed:
                found.append(distance(mixed.logits(), [up[-1], down[39], plain[8]]))
                mixed.extend([None, TOKENS[40], TOKENS[9]])
                found.append(distance(mixed.logits()[1:], [down[40], plain[9]]))
        (first,) = model.complete(TOKENS[:20], vector, temperature=0, max_tokens=1, ignore_end=True, logprobs=0).tokens
        found.append(abs(first.logprob - log_softmax(up[19])[first.id]) / up[19].std())

        layer = model.native_layers()[-1]
        alone = model.trace(TOKENS, [layer])[:, 0]
        moved = model.trace(TOKENS, [layer], vector.only([layer]))[:, 0] - alone
        found.append(distance(moved, np.broadcast_to(directions[layer], moved.shape)))
        found.append(distance(model.hidden(prompts, [layer])[:, 0], alone[[-1, 39, 8]]))
    return float(max(found))


def as_if_trained(path, random):
    """Trained tokens have a direction in common, of which an adapter makes its constant. And where attention has no
    scale of its own, training makes its norms small, without which any rounding sends the model adrift."""
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.name == "token_embd.weight":
            tensor.data[...] += tensor.data.std() * random.standard_normal(tensor.data.shape[-1])
        elif path.name.startswith(("gemma4", "gemma3n")) and tensor.name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.data[...] *= len(tensor.data) ** -0.25
        elif path.name.startswith("kimi-k3") and tensor.name.endswith(".scale"):
            tensor.data[...] = 1  # its graph ignores them, so a real file can have none


def baking_error(path, device):
    """The share of the KL divergence that a baked copy leaves, and its growth. None if the vector hardly acts."""
    random = np.random.default_rng(0)
    as_if_trained(path, random)
    stock = Stock(path)
    directions = np.zeros(stock.shape, np.float32)
    with ggsteer.load(path, threads=1, context=256, parallel=2) as model:
        if not (layers := model.native_layers()):
            return None
        sizes = np.median(model.trace(TOKENS, layers).std(-1), 0)[:, None]
    directions[layers] = DIAL_SIZE / len(layers) ** 0.5 * sizes * random.standard_normal((len(layers), stock.shape[1]))
    plain, steered = (stock.logits(TOKENS, sign * directions) for sign in (0, 1))
    if divergence(steered, plain).mean() < 1e-3:  # any copy would pass for steered
        return None

    def texts(model, vector, questions):  # these models have no tokenizer
        return random.integers(128, size=(len(questions) // 2, 64)).tolist()

    baked = path.with_name("baked.out")
    with (
        patch.multiple("ggsteer.exporting.adapter", conversations=texts, _written_texts=lambda model: []),
        patch("ggsteer.exporting.fidelity.conversations", texts),
        warnings.catch_warnings(action="ignore"),
        ggsteer.load(path, threads=1, context=256, parallel=2) as model,
    ):
        ggsteer.bake(model, ggsteer.Vector({n: directions[n] for n in layers}), baked, device=device)
    left = divergence(steered, Stock(baked).logits(TOKENS, 0 * directions)).mean() / divergence(steered, plain).mean()
    return float(left), baked.stat().st_size / path.stat().st_size - 1


def verdict(path, what, device):
    torch.set_num_threads(1)
    try:
        found = (
            steering_error(path)
            if what == "steering"
            else {"gradient": errors, "bake": baking_error}[what](path, device)
        )
    except ggsteer.Error as fault:
        return "refused", str(fault)
    if found is None:
        return "ignores vectors", ""
    if what == "bake":
        kind = "matches" if found[0] <= 0.05 else "is near" if found[0] <= 0.25 else "WRONG"
        return kind if found[1] <= 0.15 else "WRONG", "leaves {:.1%}, grows {:.0%}".format(*found)
    if what == "steering":
        return "matches" if found < MOST_LOGIT_ERROR else "WRONG", f"{found:.0e}"
    matches = found[0] < MOST_LOGIT_ERROR and found[1] < MOST_SLOPE_ERROR
    return "matches" if matches else "WRONG", "logits {:.0e}, slope {:.0e}".format(*found)


def main(what, architectures=".", device="cpu"):
    """`what` is "steering", "gradient" or "bake"."""
    os.environ["GGML_NO_BACKTRACE"] = "1"
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        pool = ProcessPoolExecutor(1)  # llama.cpp aborts the process when it is unhappy
        for path in write_models(folder, architectures):
            try:
                kind, details = pool.submit(verdict, path, what, device).result()
            except BrokenProcessPool:
                kind, details, pool = "CRASHED", "", ProcessPoolExecutor(1)
            counts[kind] += 1
            print(f"{path.stem:28}{kind:16}{details}", flush=True)
    print(json.dumps(counts))
    return bool(counts["WRONG"] or counts["CRASHED"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
