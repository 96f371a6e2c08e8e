"""Getting a transformers model onto a device. No checkpoint's own code is ever run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
lazy from transformers import AutoModelForCausalLM
lazy from transformers.utils import logging

from ...core.errors import Error
from ..torch_devices import choose_device, explaining_memory, fastest_dtype


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Around all work in transformers: no logs or bars, and a plain error when memory runs out."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with explaining_memory():
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """No dropout, whatever mode the caller keeps the model in."""
    training = [part for part in module.modules() if part.training]
    module.eval()
    try:
        with quiet_transformers():
            yield
    finally:
        for part in training:
            part.training = True


def load_module(folder: Path, device: str | None, dtype: torch.dtype | None = None) -> Any:
    """A frozen causal model. The device "auto" spreads it over all GPUs."""
    chosen = choose_device(None if device == "auto" else device)
    module, report = from_pretrained(
        AutoModelForCausalLM,
        folder,
        dtype=dtype or fastest_dtype(chosen),
        device_map="auto" if device == "auto" else chosen,
        output_loading_info=True,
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
