"""PyTorch's devices: which to use, in which precision, and how much memory they have."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from ..core.errors import Error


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
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # in PyTorch's own cache
        return torch.cuda.mem_get_info(device)[0] + unused
    return psutil.virtual_memory().available


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as fault:
        raise Error(
            "The device ran out of memory. Leave more of it free with a lower -ngl, or try --device cpu; "
            "--device auto spreads a --checkpoint over all GPUs."
        ) from fault
