"""Whether steering, reading and the gradient give on the user's devices what they give on the CPU."""

from collections.abc import Sequence

import numpy as np
lazy import torch

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..core.errors import Error
from ..core.steering import Reading, Rule, Steer, unit
from ..core.vector import Vector

_PROMPT, _STEPS = 40, 6  # tokens. A GPU has other kernels for a prompt, and captures a graph once it has repeated.
_SIZE = 0.5  # of the test vector over all of its layers, against an activation
_MOST_ERROR = 0.25  # as a share of what is measured. Devices round a quantized model's activations differently.


class Agreement:
    """Each comparison gives its error, or raises an `Error` if that is more than rounding."""

    def __init__(self, model: Backend, on_cpu: Backend) -> None:
        self._model, self._on_cpu = model, on_cpu
        random = np.random.default_rng(0)
        self._tokens = random.integers(min(model.weights.vocabulary_size, 1000), size=_PROMPT + _STEPS).tolist()
        self._layers = on_cpu.steerable_layers()
        self._hidden = on_cpu.trace(self._tokens, self._layers)
        sizes = _SIZE / len(self._layers) ** 0.5 * np.median(np.linalg.norm(self._hidden, axis=-1), 0)
        directions = unit(random.standard_normal((len(sizes), model.info.width))) * sizes[:, None]
        self._vector = Vector(dict(zip(self._layers, directions, strict=True)))

    def steering(self) -> float:
        """Alone and in a batch, by the graph's own addition and by edits of its rows."""
        vector = self._vector
        batches: list[list[Steer]] = [
            [vector],
            [None, -vector, Rule(vector, keep_norm=True), Rule(vector, when="reply")],
        ]

        def effects(model: Backend) -> Array:
            alone, (plain, *mixed) = (self._stepped(model, steers) for steers in batches)
            return np.array([*alone, *mixed]) - plain

        return _checked("Steering's effect", max(map(_error, effects(self._model), effects(self._on_cpu), strict=True)))

    def reading(self) -> float:
        """Of a prompt's activations, and of readings as a reply is written."""
        middle = len(self._layers) // 2
        last = self._hidden[-1, middle]
        watch = [Reading(self._layers[middle], last / (last @ last))]  # which is 1 on the CPU
        (token,) = self._model.batch([self._tokens], watch=watch, max_tokens=1, ignore_end=True)[0].tokens
        traced = _error(self._model.trace(self._tokens, self._layers), self._hidden)
        return _checked("What is read", max(traced, abs(token.readings[0] - 1)))

    def gradient(self, device: str | None) -> float:
        """`device` is PyTorch's."""

        def on(model: Backend, device: str | None) -> Array:
            forward = model.differentiable(device)
            add = {n: torch.tensor(values, requires_grad=True) for n, values in self._vector.directions.items()}
            logits = forward(self._tokens[:-1], add)
            torch.nn.functional.cross_entropy(logits, torch.tensor(self._tokens[1:], device=logits.device)).backward()
            return np.array([each.grad.numpy() for each in add.values() if each.grad is not None])

        return _checked("The gradient", _error(on(self._model, device), on(self._on_cpu, "cpu")))

    def _stepped(self, model: Backend, steers: Sequence[Steer]) -> Array:
        """[sequences, steps, vocabulary]"""
        rows = []
        model.forget()
        with model.branches([self._tokens[:_PROMPT]] * len(steers), steers) as branches:
            for token in self._tokens[_PROMPT:]:
                rows.append(np.maximum(branches.logits(), -1e4))  # finite, for a token that is never written
                branches.extend([token] * len(steers))
        return np.stack(rows, 1)


def _error(actual: Array, expected: Array) -> float:
    """The median of the rows, since rounding can send a token to other experts."""
    return float(np.median(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))


def _checked(what: str, error: float) -> float:
    if not error <= _MOST_ERROR:
        raise Error(f"{what} differs from the CPU's by {error:.0%}. Please report this, with all of these lines.")
    return error
