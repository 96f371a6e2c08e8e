"""The two ways in: a model that ggsteer runs, or one that an app already has."""

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

lazy from ggsteer_convert import bake as baking

from .backends.interface import Backend
from .backends.llama import conversion
from .backends.llama.adapters import Lora
from .backends.llama.backend import LlamaBackend, check_limits
from .backends.llama.existing import borrowed_weights, steering_llama
from .backends.llama.weights import Weights
from .core.errors import Error, warn
from .core.files import file_errors
from .core.steering import Rule, Shift, Steer, flatten
from .library import specs
from .library.lookup import Lookup
from .model import Model
lazy from .backends.torch.backend import load_checkpoint
lazy from .backends.torch.hooks import steering_module


def load(
    source: str | os.PathLike[str] | None = None,
    *,
    context: int = 4096,
    threads: int | None = None,
    gpu_layers: int = -1,
    rpc: Sequence[str] = (),
    parallel: int | None = None,
    lora: Lora = (),
) -> Model:
    """Loads a GGUF file, a checkpoint's folder or "user/repo", each with an optional ":QUANT"; or the default model.

    `context` is the tokens that all sequences share (0: as many as the model was trained on). `gpu_layers` is all by
    default, where the build has a GPU. `rpc` lists workers as "HOST:PORT". `parallel` bounds one batch's sequences.
    `lora` lists LoRA adapters' files, each alone or paired with its scale.
    """
    check_limits(context, threads, parallel)
    found = conversion.find(source)
    workers = [rpc] if isinstance(rpc, str) else rpc
    try:
        weights = Weights.load(found.path, gpu_layers, workers)
    except Error:
        if not conversion.discard_if_damaged(found.path):
            raise
        weights = Weights.load(conversion.find(source).path, gpu_layers, workers)
    model = Model(LlamaBackend(weights, context=context, threads=threads, parallel=parallel), found.checkpoint)
    model.adapt(lora)
    return model


@file_errors()
def bake(model: Model, steer: Steer, output: str | os.PathLike[str]) -> None:
    """Writes to `output` a copy of the model that has `steer` built in, and needs no support for vectors."""
    if model.weights.adapters.chosen:
        raise Error("A LoRA adapter cannot be baked in. Merge it first, with llama.cpp's llama-export-lora.")
    vector = model.info.plain_vector(model.parts(steer), "A baked model")
    if vector is None:
        raise Error("There is nothing to bake. Give a vector.")
    baking.bake(model.weights.files.paths(), Path(output), vector.directions)


def rule(spec: str, model: Any) -> Rule | Shift:
    """Gives the rule for a text such as "pirate", "happy.gguf:-0.5", "dogs:1.2:reply" or "words:male-female".

    `model` is ours, a `llama_cpp.Llama` or a transformers model. Its weights are not loaded again.
    """
    if not isinstance(spec, str):
        raise Error(f'`rule` takes a text and then a model, as in rule("pirate", model), not {spec!r:.60}.')
    if isinstance(model, Backend):
        return specs.parse(spec, Lookup(model))
    if _is_llama(model):
        with Model(LlamaBackend(borrowed_weights(model))) as borrowed:
            return rule(spec, borrowed)
    return rule(spec, load_checkpoint(model))


def apply(llm: Any, steer: Steer) -> AbstractContextManager[None]:
    """Steers a `llama_cpp.Llama` or a transformers model inside a `with` block. An inner block replaces the outer."""
    steering = steering_llama if _is_llama(llm) else steering_module
    parts = flatten(steer, lambda spec: rule(spec, llm))

    @contextmanager
    def block() -> Iterator[None]:
        unused.detach()
        with steering(llm, parts):
            yield

    manager = block()
    unused = weakref.finalize(manager, warn, "`apply` steered nothing. Write `with ggsteer.apply(llm, vector):`.")
    return manager


def _is_llama(model: Any) -> bool:
    """Else it is a transformers model."""
    if not hasattr(model, "create_chat_completion") and not hasattr(model, "named_modules"):
        raise Error(f"Expected a llama_cpp.Llama or a transformers model, not a {type(model).__name__}.")
    return hasattr(model, "create_chat_completion")
