"""How ggsteer refuses and warns."""

import importlib.util
import math
import warnings
from numbers import Real

from ggsteer_convert import Error

__all__ = ["Error", "SteeringWarning", "finite", "is_installed", "require_extra", "warn"]

_EXTRAS = {
    "train": ["torch", "transformers", "accelerate"],
    "bench": ["torch", "transformers", "matplotlib", "py3langid"],
}


class SteeringWarning(UserWarning):
    """The request is obeyed, but it is probably not what was meant."""


def warn(message: str) -> None:
    warnings.warn(message, SteeringWarning, stacklevel=2)


def finite(value: object, what: str) -> float:
    """`value` as a number that fits a float32."""
    if not isinstance(value, Real) or not math.fabs(value) < 3e38:
        raise Error(f"{what} must be a finite number, not {value!r}.")
    return float(value)


def is_installed(extra: str) -> bool:
    return all(importlib.util.find_spec(module) for module in _EXTRAS[extra])


def require_extra(extra: str, purpose: str) -> None:
    if not is_installed(extra):
        raise Error(f'{purpose} needs the {extra} extra. In ggsteer\'s folder, run: pip install ".[{extra}]"')
