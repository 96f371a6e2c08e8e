"""How ggsteer refuses and warns."""

import importlib.util
import math
import warnings
from contextvars import ContextVar
from numbers import Real

from ggsteer_convert import Error
from ggsteer_convert.extras import install_command

__all__ = ["Error", "SteeringWarning", "collected_warnings", "finite", "require_extra", "warn"]

_EXTRAS = {
    "train": ["torch", "transformers", "accelerate"],
    "plot": ["matplotlib"],
    "serve": ["fastapi", "uvicorn"],
    "bench": ["torch", "transformers", "matplotlib", "py3langid"],
}


class SteeringWarning(UserWarning):
    """The request is obeyed, but it is probably not what was meant."""


# Where set, this thread's warnings are also kept here, for someone who cannot see stderr.
collected_warnings: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


def warn(message: str) -> None:
    if (collected := collected_warnings.get()) is not None:
        collected.append(message)
    warnings.warn(message, SteeringWarning, stacklevel=2)


def finite(value: object, what: str) -> float:
    """`value` as a number that fits a float32."""
    if not isinstance(value, Real) or not math.fabs(value) < 3e38:
        raise Error(f"{what} must be a finite number, not {value!r}.")
    return float(value)


def require_extra(extra: str, purpose: str) -> None:
    if not all(importlib.util.find_spec(module) for module in _EXTRAS[extra]):
        raise Error(f"{purpose} needs the {extra} extra. Run: {install_command(extra)}")
