"""What every method that fits a vector is given, and what it offers."""

from dataclasses import dataclass
from typing import Protocol

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..core.extras import require_extra
from .estimate import Estimate, Speed
lazy from .fitting import Fit


@dataclass(frozen=True)
class Task:
    model: Backend
    layers: list[int]
    effort: float = 1.0
    seed: int = 0
    device: str | None = None

    def scaled(self, count: int) -> int:
        """A number of steps or examples, at this effort."""
        return max(1, round(count * self.effort))

    def gradient_fit(self, what: str) -> Fit:
        require_extra("train", what)
        return Fit(self.model.differentiable(self.device), self.layers)


class Method(Protocol):
    """Whatever would keep it from running is an error when it is made, before any long work."""

    def estimate(self, speed: Speed) -> Estimate:
        """The time of each stage of `fit`, and its memory."""

    def fit(self) -> Array:
        """[layers, width]"""
