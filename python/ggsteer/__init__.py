"""Steer and read quantized language models inside llama.cpp's forward pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import Error, SteeringWarning

if TYPE_CHECKING:
    from .api import apply, bake, load
    from .pytorch.backend import load_checkpoint
    from .runtime.generation import Reply, Stream, Token
    from .runtime.model import Model
    from .steering import Contrast, Gate, Reading, Rule, When
    from .training.calibration import calibrate
    from .training.specs import rule
    from .training.trainer import train
    from .vector import Vector

# Imported on use, so that `ggsteer --help` and reading a vector never wait for llama.cpp or PyTorch.
_HOMES = {
    "api": ["apply", "bake", "load"],
    "pytorch.backend": ["load_checkpoint"],
    "runtime.generation": ["Reply", "Stream", "Token"],
    "runtime.model": ["Model"],
    "steering": ["Contrast", "Gate", "Reading", "Rule", "When"],
    "training.calibration": ["calibrate"],
    "training.specs": ["rule"],
    "training.trainer": ["train"],
    "vector": ["Vector"],
}
__all__ = [
    "Contrast",
    "Error",
    "Gate",
    "Model",
    "Reading",
    "Reply",
    "Rule",
    "SteeringWarning",
    "Stream",
    "Token",
    "Vector",
    "When",
    "apply",
    "bake",
    "calibrate",
    "load",
    "load_checkpoint",
    "rule",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module 'ggsteer' has no attribute {name!r}")
