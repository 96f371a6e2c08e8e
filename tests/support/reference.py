"""Independent implementations to test against: hooks on transformers, and stock llama.cpp."""

import ctypes
from contextlib import ExitStack

import llama_cpp
import numpy as np
import torch


def hooked(module, tokens, edit=lambda layer, hidden: hidden):
    """Logits [tokens, vocabulary] and block outputs [layers, tokens, width], with `edit` applied to each output."""
    outputs = []

    def hook(block, inputs, output):
        outputs.append(np.asarray(edit(len(outputs), output[0].numpy().copy()), np.float32))
        return torch.from_numpy(outputs[-1].copy())[None]

    blocks = module.transformer.h if hasattr(module, "transformer") else module.model.layers
    with ExitStack() as stack, torch.no_grad():
        for block in blocks:
            stack.enter_context(block.register_forward_hook(hook))
        logits = module(torch.tensor([tokens])).logits[0].numpy()
    return logits, np.stack(outputs)


def adding(vector, strength=1.0):
    return lambda layer, hidden: hidden + strength * vector.directions.get(layer, 0)


def stock_logits(path, tokens, vector=None, **options):
    llm = llama_cpp.Llama(
        str(path), n_ctx=1024, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1, **options
    )
    if vector:
        blocks = llama_cpp.llama_model_n_layer(llm.model)
        table = np.array(
            [vector.directions.get(block, np.zeros(vector.width)) for block in range(1, blocks)], np.float32
        )
        values = table.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        assert llama_cpp.llama_set_adapter_cvec(llm.ctx, values, table.size, vector.width, 1, blocks - 1) == 0
    llm.eval(tokens)
    logits = llm.scores[: len(tokens)].copy()
    llm.close()
    return logits
