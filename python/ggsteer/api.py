"""The two ways in: a model that ggsteer runs, or one that an app already has."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from .errors import Error
from .runtime import sources
from .runtime.adapters import Lora
from .runtime.existing import steering_llama
from .runtime.model import Model
from .runtime.tensors import shard_names
from .steering import Steer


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
    """A GGUF file, a checkpoint's folder or "user/repo", each with an optional ":QUANT"; or the default model.

    `context` is the tokens that all sequences share (0: as many as the model was trained on). `gpu_layers` is all by
    default, where the build has a GPU. `rpc` lists workers as "HOST:PORT". `parallel` bounds one batch's sequences.
    `lora` lists LoRA adapters' files, each alone or paired with its scale.
    """
    found = sources.find(source)
    model = Model(
        found.path,
        context=context,
        threads=threads,
        gpu_layers=gpu_layers,
        rpc=rpc,
        parallel=parallel,
        checkpoint=found.checkpoint,
    )
    model.adapt(lora)
    return model


def bake(model: Model, steer: Steer, output: str | os.PathLike[str]) -> None:
    """Writes a copy of the model that is steered for good, and needs no support for vectors."""
    from ggsteer_convert import bake as baking

    if model.weights.adapters.chosen:
        raise Error("A LoRA adapter cannot be baked in. Merge it first, with llama.cpp's llama-export-lora.")
    vector = model.shape.plain_vector(steer, "A baked model")
    if vector is None:
        raise Error("There is nothing to bake. Give a vector.")
    baking.bake([Path(name) for name in shard_names(str(model.weights.path))], Path(output), vector.directions)


def apply(llm: Any, steer: Steer) -> AbstractContextManager[None]:
    """Steers a `llama_cpp.Llama` or a transformers model inside a `with` block. An inner block replaces the outer."""
    if hasattr(llm, "create_chat_completion"):
        return steering_llama(llm, steer)
    if hasattr(llm, "named_modules"):
        from .pytorch.hooks import steering_module

        return steering_module(llm, steer)
    raise Error(f"`apply` steers a llama_cpp.Llama or a transformers model, not a {type(llm).__name__}.")
