"""How ggsteer refuses and warns."""

import warnings
from contextvars import ContextVar
from numbers import Real


class Error(ValueError):
    """Something was refused. The message names the cause and, where there is one, the remedy."""


class TooLong(Error):
    """A prompt of so many `tokens` does not fit the `context`."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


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
    if not isinstance(value, Real) or not abs(value) < 3e38:  # type: ignore[operator]
        raise Error(f"{what} must be a finite number, not {value!r:.60}.")
    return float(value)
