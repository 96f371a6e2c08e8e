"""How long a training will take and how much memory it needs, from a few timed steps."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
lazy import psutil
lazy import torch

from ..backends.interface import Backend
from ..core.errors import Error
from ..core.prefix_tree import PrefixTree
from ..core.progress import Plan, repeating
from ..core.prompts import Tokens
lazy from ..backends.differentiable import Differentiable
lazy from ..backends.torch_devices import explaining_memory, free_memory

_GIB = 2**30
_TIMED_TOKENS = 64
_LEAST_FREE = 2**29  # bytes for one block's activations and a slab of weights, beside the logits
_PEAK = 1.08  # of a whole training, against that of a step of mean length
_COPIES_OF_LOGITS = 3  # in a step and its backward pass


@dataclass(frozen=True)
class Estimate:
    stages: Plan
    memory: int = field(default_factory=lambda: _resident())  # bytes, at the peak, with the model
    gpu_memory: int = 0  # PyTorch's alone

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.stages)

    def __str__(self) -> str:
        minutes = self.seconds / 60
        amount, unit = (
            (minutes / 60, "hours")
            if minutes > 100
            else (minutes, "minutes")
            if minutes > 1.5
            else (self.seconds, "seconds")
        )
        on_gpu = f", and {self.gpu_memory / _GIB:.1f} GiB on the GPU" if self.gpu_memory else ""
        return f"about {max(2, float(f'{amount:.2g}')):g} {unit} and {self.memory / _GIB:.1f} GiB of memory{on_gpu}"


@dataclass(frozen=True)
class Speed:
    """Of the model that writes and judges, in seconds."""

    read: float  # each token of a prompt
    step: float  # each step of a batch of replies, however many
    row: float  # and each reply in it

    @classmethod
    def measure(cls, model: Backend) -> Speed:
        count = min(model.most_branches, 16)
        prompt = list(range(1, min(_TIMED_TOKENS, model.context_length - 4) + 1))
        next(model.logits([[0]], [[0]]))  # the first pass makes the context
        read = _timed(lambda: next(model.logits([prompt], [[0]]))) / len(prompt)
        with model.branches([[token] for token in range(count)], [None] * count) as branches:
            branches.logits()

            def step(going: int) -> None:
                branches.extend([0] * going + [None] * (count - going))
                np.argpartition(branches.logits()[: going // 2], -1)  # as a teacher does with half of its runs

            many, few = (_timed(lambda going=going: step(going)) for going in (count, -(-count // 4)))  # type: ignore[misc]
        model.forget()
        row = min(max(0, many - few) / max(1, count - -(-count // 4)), many / count)
        return cls(read, many - count * row, row)

    def reading(self, texts: Sequence[Tokens], share: bool = True) -> float:
        return self.read * PrefixTree(texts, share).size if texts else 0

    def writing(self, replies: int, tokens: int) -> float:
        """Side by side."""
        return tokens * (self.step + replies * self.row)

    def plain_replies(self, replies: int, tokens: int) -> float:
        """They are written, and then read for their probabilities."""
        return self.writing(replies, tokens) + self.read * replies * tokens if replies else 0


@dataclass(frozen=True)
class TimedStep:
    seconds: float
    memory: int
    gpu_memory: int

    @classmethod
    def measure(cls, student: Differentiable, logits: int, step: Callable[[], object]) -> TimedStep:
        """`step` is a forward and backward pass, which computes so many rows of `logits`."""
        needed = _LEAST_FREE + _COPIES_OF_LOGITS * 4 * logits * student.vocabulary_size
        if needed > (free := free_memory(student.device)):
            remedy = (
                "Close other programs, or take a smaller quantization"
                if student.device.type == "cpu"
                else "Lower -ngl, or give --device cpu"
            )
            raise Error(
                f"Training needs at least {needed / _GIB:.1f} GiB beside the model, and {free / _GIB:.1f} GiB are free "
                f"on the {student.device.type}. {remedy}."
            )

        def whole_step() -> None:
            step()
            if student.device.type != "cpu":
                torch.accelerator.synchronize(student.device)

        with explaining_memory():
            student.settle()
            _warm_up(student)
            samples = [_resident()]  # the system keeps a peak too, but of the process's whole life
            with repeating(lambda: samples.append(_resident()), 0.02):
                seconds = _timed(whole_step)
        return cls(seconds, int(_PEAK * max(samples)), _gpu_memory(student.device))


def _warm_up(student: Differentiable) -> None:
    """PyTorch imports and sets up much on first use, which would count for every step."""
    direction = torch.zeros(student.info.width, requires_grad=True)
    student([0, 0], {student.layers[0]: direction}).sum().backward()


def _gpu_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return 0 if device.type == "cpu" else torch.accelerator.max_memory_reserved(device)


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _resident() -> int:
    return psutil.Process().memory_info().rss
