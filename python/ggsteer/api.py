"""The two ways in: a model that ggsteer runs, or one that an app already has."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from ggsteer_convert.files import user_path

from .backends.interface import Backend
from .backends.llama import conversion
from .backends.llama.adapters import Lora
from .backends.llama.backend import LlamaBackend, check_limits
from .backends.llama.existing import borrowed_weights, steering_llama
from .backends.llama.placement import Placement
from .backends.llama.weights import Weights
from .core.errors import Error, warn
from .core.extras import require_extra
from .core.files import check_spares_models, check_writable, file_errors
from .core.sampling import Reasoning, checked
from .core.steering import Rule, Shift, Steer, flatten
from .core.vector import Vector
from .library import specs
from .library.lookup import Lookup
from .model import Model
lazy from .backends.torch.backend import load_checkpoint
lazy from .backends.torch.hooks import steering_module
lazy from .exporting.adapter import fit_adapter
lazy from .exporting.baking import write_baked
lazy from .exporting.fidelity import GOAL, Fidelity, Reference


def load(
    source: str | os.PathLike[str] | None = None,
    *,
    file: str | None = None,
    revision: str | None = None,
    context: int | None = None,
    threads: int | None = None,
    gpu_layers: int = -1,
    rpc: Sequence[str] = (),
    parallel: int | None = None,
    lora: Lora = (),
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    reasoning: Reasoning | None = None,
    reasoning_budget: int | None = None,
    **memory: Any,
) -> Model:
    """Loads a GGUF file, a checkpoint's folder, "user/repo" or a name from `ggsteer models`; or the default model.

    The first three may end in ":QUANT". `file` and `revision` choose within a repository. `lora` lists LoRA adapters'
    files, each alone or paired with its scale. `chat_template` is Jinja or the name of one of llama.cpp's, and the
    three options after it are defaults for each reply.

    `context` is the tokens that all sequences share (0: as many as the model was trained on), and `parallel` bounds one
    batch's sequences. By default, `context` and `gpu_layers` are fitted to the memory of the GPUs, and of the workers
    that `rpc` lists as "HOST:PORT". `memory` takes llama.cpp's `tensor_split`, `override_tensor`, `n_cpu_moe`,
    `cache_type_k`, `cache_type_v`, `flash_attn`, `fit_target` and `fit_ctx`.
    """
    check_limits(threads, parallel)
    placement = Placement(context, gpu_layers, [rpc] if isinstance(rpc, str) else rpc, **memory)
    chat = {"reasoning": reasoning, "reasoning_budget": reasoning_budget, "chat_template_kwargs": chat_template_kwargs}
    chat_options = checked(chat)
    found = conversion.find(source, file, revision)
    try:
        weights = Weights.load(found.path, placement)
    except Error:
        if not conversion.discard_if_damaged(found.path):
            raise
        weights = Weights.load(conversion.find(source, file, revision).path, placement)
    model = Model(LlamaBackend(weights, threads, parallel, chat_template, chat_options), found.checkpoint)
    model.adapt(lora)
    return model


@file_errors()
def export(model: Model, steer: Steer, output: str | os.PathLike[str], *, device: str | None = None) -> Fidelity:
    """Writes to `output` a LoRA adapter that steers as `steer` does, and gives how closely. `device` is PyTorch's."""
    require_extra("train", "An adapter")
    vector, path = _one_vector(model, steer, "An adapter"), user_path(output)
    check_writable(path)
    check_spares_models(path)
    adapter, fidelity = fit_adapter(model, vector, Reference(model, vector), device)
    if not fidelity.is_usable:
        raise Error(f"The adapter would leave {fidelity}, so it was not written. Try a lower strength.")
    adapter.save(path)
    return _warned_of(fidelity)


@file_errors()
def bake(model: Model, steer: Steer, output: str | os.PathLike[str], *, device: str | None = None) -> Fidelity:
    """Writes to `output` a copy of the model that has `steer` built in, and gives how closely it steers."""

    def load_copy(path: Path) -> Backend:
        weights = Weights.load([path], Placement(model.context_length, gpu_layers=0))  # the model may fill the GPU
        return LlamaBackend(weights, model.backend.threads, parallel=1)

    vector = _one_vector(model, steer, "A baked model")
    return _warned_of(write_baked(model, vector, user_path(output), load_copy, device))


def _one_vector(model: Model, steer: Steer, user: str) -> Vector:
    if model.weights.adapters.chosen:
        raise Error(
            "A LoRA adapter cannot be baked in or exported. Merge it first, with llama.cpp's llama-export-lora."
        )
    vector = model.info.plain_vector(model.backend.rules(model.parts(steer)), user)
    if vector is None or not any(direction.any() for direction in vector.directions.values()):
        raise Error("There is no steering to write. Give a vector, at a strength other than 0.")
    return vector


def _warned_of(fidelity: Fidelity) -> Fidelity:
    if not fidelity.is_within(GOAL):
        warn(f"It steers less exactly than usual: it leaves {fidelity}.")
    return fidelity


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
