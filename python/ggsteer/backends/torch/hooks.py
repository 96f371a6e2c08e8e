"""Reading and editing the output of a transformers model's blocks. The model is left as it was."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ggsteer_convert import Array

from ...core.errors import Error
from ...core.model_info import ModelInfo
from ...core.steering import Steer


class StopEarly(Exception):
    """Raised in a hook, to skip the deeper blocks."""


def blocks_of(module: Any) -> torch.nn.ModuleList:
    count = module.config.get_text_config().num_hidden_layers
    # A vision tower beside the decoder may have as many blocks, and larger ones.
    lists = [
        part for part in module.get_decoder().modules() if isinstance(part, torch.nn.ModuleList) and len(part) == count
    ]
    if not lists:
        raise Error(f"Cannot find the {count} blocks of this {module.config.model_type!r} model.")
    return max(lists, key=lambda blocks: sum(parameter.numel() for parameter in blocks.parameters()))


def info_of(module: Any, name: str | None = None) -> ModelInfo:
    config = module.config.get_text_config()
    name = name or module.config.name_or_path or config.model_type
    return ModelInfo(
        name, config.model_type, config.num_hidden_layers, config.hidden_size, partial(_final_norm, module)
    )


def _final_norm(module: Any) -> Array | None:
    for name in ("norm", "ln_f", "norm_f", "final_layernorm", "final_layer_norm"):
        norm = getattr(module.get_decoder(), name, None) or getattr(module.base_model, name, None)
        weight = getattr(norm, "weight", None)
        if weight is not None and not weight.is_meta:
            # These store the weight less one, and their GGUF files store it whole.
            less_one = module.config.get_text_config().model_type in (
                "gemma",
                "gemma2",
                "gemma3_text",
                "qwen3_next",
                "qwen3_5_text",
            )
            return weight.detach().float().cpu().numpy() + less_one
    return None


@contextmanager
def watching(module: Any, layers: Iterable[int], visit: Callable[[int, torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Each block's output, [batch, tokens, width], is replaced by what `visit` returns."""

    def hook(layer: int, block: Any, inputs: Any, output: Any) -> Any:
        return (visit(layer, output[0]), *output[1:]) if isinstance(output, tuple) else visit(layer, output)

    blocks = blocks_of(module)
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(blocks[layer].register_forward_hook(partial(hook, layer)))
        yield


def adding(module: Any, directions: Mapping[int, torch.Tensor]) -> Any:
    return watching(module, directions, lambda layer, hidden: hidden + directions[layer].to(hidden))


def directions_of(steer: Steer, info: ModelInfo) -> dict[int, torch.Tensor]:
    vector = info.plain_vector(steer, "A PyTorch model")
    return {layer: torch.tensor(values) for layer, values in vector.directions.items()} if vector else {}


_applied: WeakKeyDictionary[Any, list[dict[int, torch.Tensor]]] = WeakKeyDictionary()


@contextmanager
def steering_module(llm: Any, steer: Steer) -> Iterator[None]:
    directions = directions_of(steer, info_of(llm))
    nested = _applied.setdefault(llm, [])

    def add_if_innermost(layer: int, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + directions[layer].to(hidden) if nested[-1] is directions else hidden

    nested.append(directions)
    try:
        with watching(llm, directions, add_if_innermost):
            yield
    finally:
        nested[:] = [each for each in nested if each is not directions]  # blocks need not end in order
