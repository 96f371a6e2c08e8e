"""Getting a transformers model onto a device. No checkpoint's own code is ever run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
lazy from transformers import AutoModelForCausalLM, GgufConfig
lazy from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
lazy from transformers.utils import logging

from ggsteer_convert import Array
lazy from ggsteer_convert.checkpoint import restored_tensors

from .. import hub
from ..errors import Error


def choose_device(name: str | None) -> torch.device:
    """CUDA, MPS or the CPU, whichever comes first. Under torchrun, each process takes its own GPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError as fault:
        raise Error(f"{name!r} is not a PyTorch device. Try cpu, cuda, cuda:1 or mps.") from fault
    if device.type != "cpu" and (not accelerator or device.type != accelerator.type):
        raise Error(f"PyTorch finds no {device.type} device on this machine.")
    if device.type != "cpu" and (device.index or 0) >= torch.accelerator.device_count():
        raise Error(f"There is no {device}: PyTorch finds {torch.accelerator.device_count()} of them.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return device


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it; emulated, it is several times slower than float32."""
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    else:
        native = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Around all work in transformers: no logs or bars, and a plain error when memory runs out."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError as fault:
        raise Error("The device ran out of memory. Try --device auto, --device cpu or --method quick.") from fault
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def load_module(folder: Path, device: str | None, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """A frozen causal model. The device "auto" spreads it over all GPUs."""
    chosen = choose_device(None if device == "auto" else device)
    module, report = from_pretrained(
        AutoModelForCausalLM,
        folder,
        dtype=dtype or fastest_dtype(chosen),
        device_map="auto" if device == "auto" else chosen,
        output_loading_info=True,
        **options,
    )
    if report["missing_keys"]:  # transformers would fill them with noise
        raise Error(f"{folder} lacks weights of a language model, such as {min(report['missing_keys'])}.")
    return module.eval().requires_grad_(False)


def from_pretrained(loader: Any, folder: Path, **options: Any) -> Any:
    try:
        with quiet_transformers():
            return loader.from_pretrained(folder, trust_remote_code=False, **options)
    except (ValueError, OSError) as fault:
        raise Error(f"transformers cannot load {folder}: {str(fault).strip().splitlines()[0]}") from fault


def load_twin(gguf: Path, checkpoint: str | None, device: str | None, read: Callable[[str], Array | None]) -> Any:
    """A GGUF model's own weights in PyTorch, rounding included, so that a fit suits the model that it will steer."""
    if checkpoint is None:
        return load_module(gguf.parent, device, gguf_file=gguf.name, quantization_config=GgufConfig(dequantize=True))
    # Several times as fast as transformers' GGUF reader.
    folder = hub.checkpoint_folder(checkpoint)
    # For a few hundred tokens, plain attention has much the faster backward pass.
    module = load_module(folder, device, attn_implementation="eager")
    parameters = dict(module.named_parameters())
    for key, values in restored_tensors(folder, {key: tuple(p.shape) for key, p in parameters.items()}, read):
        parameters[key].copy_(torch.from_numpy(values))
    return module


def reads_gguf(architecture: str) -> bool:
    return architecture in GGUF_CONFIG_MAPPING
