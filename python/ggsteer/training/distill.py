"""Fits a vector by gradient, so that the steered model's probabilities for each token become the teacher's."""

import math
from collections.abc import Iterator, Sequence
from itertools import batched

import numpy as np
import torch

from ggsteer_convert import Array

from ..backends.differentiable import Differentiable
from ..backends.torch import processes
from ..backends.torch_devices import explaining_memory
from ..core import progress
from ..core.errors import Error
from ..core.prefix_tree import PrefixTree
from ..core.vector import Vector
from .estimate import Estimate, Speed, TimedStep
from .task import Task
from .teacher import GROUP, TeacherExample

_LEARNING_RATE = 1.5e-2
_EPOCHS = 2.5
_QUESTIONS = 32, 20  # in each round


class Distill:
    """In two rounds: a draft from the teacher's replies, then corrections to what the draft makes the model write."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._student = task.model.differentiable(task.device)

    def estimate(self, speed: Speed) -> Estimate:
        task = self._task
        first, second = task.prompts(_QUESTIONS)
        step = timed_step(self._student, task.stand_ins(first), task.layers)
        stages = [
            ("Writing examples", task.writing_seconds(speed, first)),
            ("Fitting", steps(len(first)) * step.seconds),
            ("Writing examples", task.writing_seconds(speed, second, has_student=True)),
            ("Fitting", steps(2 * len(second)) * step.seconds),
        ]
        return Estimate(stages, step.memory, step.gpu_memory)

    def fit(self, strict: bool) -> Array:
        task, student, layers = self._task, self._student, self._task.layers
        first, second = task.prompts(_QUESTIONS, strict)
        examples = task.examples(first)
        sizes = typical_sizes(student, examples, layers)
        draft = fit(student, examples, layers, sizes, task.seed)
        corrections = task.examples(second, Vector(dict(zip(layers, draft, strict=True))))
        return fit(student, corrections + examples[: len(corrections)], layers, sizes, task.seed, draft)


def fit(
    student: Differentiable,
    examples: Sequence[TeacherExample],
    layers: list[int],
    scales: Array,
    seed: int,
    start: Array | None = None,
) -> Array:
    """[layers, width]. `scales` is each layer's typical activation, the unit in which its direction is learned."""
    device = student.device
    unit = torch.tensor(scales, dtype=torch.float32, device=device)[:, None]
    first = torch.zeros(len(layers), student.info.width) if start is None else torch.tensor(start)
    learned = (first.to(device) / unit).requires_grad_()
    count = steps(len(examples))
    student.settle()
    optimizer = torch.optim.Adam([learned], betas=(0.8, 0.95))
    with explaining_memory(), progress.stage("Fitting", count) as advance:
        for step, batch in zip(range(count), _batches(examples, seed), strict=False):
            learned.grad = unit * _gradient(student, batch, layers, unit * learned)
            if not learned.grad.isfinite().all():
                raise Error(f"The fit's gradient became NaN at step {step + 1}. Try another --device or --seed.")
            torch.nn.utils.clip_grad_norm_([learned], 1.0)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1.0, 1.5 * (1 - step / count))
            optimizer.step()
            advance(1)
    return (unit * learned).detach().cpu().numpy()


def steps(examples: int) -> int:
    return math.ceil(_EPOCHS * examples / GROUP)


def timed_step(student: Differentiable, examples: Sequence[TeacherExample], layers: list[int]) -> TimedStep:
    """On the group whose length is nearest to the mean."""
    groups = [examples[start : start + GROUP] for start in range(0, len(examples), GROUP)]
    sizes = np.array([PrefixTree([[*each.prompt, *each.reply] for each in group]).size for group in groups])
    batch = groups[abs(sizes - sizes.mean()).argmin()]
    zeros = torch.zeros(len(layers), student.info.width, device=student.device)
    logits = sum(len(example.reply) for example in batch)
    return TimedStep.measure(student, logits, lambda: _gradient(student, batch, layers, zeros))


def typical_sizes(student: Differentiable, examples: Sequence[TeacherExample], layers: list[int]) -> Array:
    """Of one unit of each layer's output, in a reply."""
    few = examples[:GROUP]
    student.settle()
    with torch.no_grad(), explaining_memory():
        hidden = student.hidden([each.prompt for each in few], [each.reply[:16] for each in few], layers)
    return np.median(hidden.square().mean(-1).sqrt().cpu().numpy(), axis=0)


def _batches(examples: Sequence[TeacherExample], seed: int) -> Iterator[list[TeacherExample]]:
    """Groups, each of one sign; the signs take turns."""
    random = np.random.default_rng(seed)
    sides = [[example for example in examples if example.sign == sign] for sign in (1, -1)]
    while True:
        for start in random.permutation(range(0, len(sides[0]), GROUP)):
            yield from (side[start : start + GROUP] for side in sides if side)


def _gradient(
    student: Differentiable, batch: Sequence[TeacherExample], layers: list[int], directions: torch.Tensor
) -> torch.Tensor:
    """Of the mean loss of the batch's tokens, over all processes."""
    directions = directions.detach().requires_grad_()
    own = processes.own_part(batch)
    longest = max(len(example.prompt) + len(example.reply) for example in batch)
    gradient = torch.zeros_like(directions)
    for some in batched(own, min(GROUP, max(1, student.most_tokens() // longest)), strict=False):
        part = sorted(some, key=lambda each: tuple(each.prompt))  # a prefix tree's order spares copying the logits
        add = dict(zip(layers, part[0].sign * directions, strict=True))
        logits = student.logits([each.prompt for each in part], [each.reply[:-1] for each in part], add)
        gradient += torch.autograd.grad(logits, directions, _cross_entropy_gradient(logits.detach(), part))[0]
    return processes.summed(gradient) / sum(len(example.reply) for example in batch)


def _cross_entropy_gradient(logits: torch.Tensor, examples: Sequence[TeacherExample]) -> torch.Tensor:
    """Written out, because autograd would make three more arrays as large as the logits."""
    choices = torch.from_numpy(np.concatenate([example.choices for example in examples])).to(logits.device)
    wanted = torch.from_numpy(np.concatenate([example.weighted_probabilities for example in examples])).to(logits)
    return logits.softmax(-1).mul_(wanted.sum(1, keepdim=True)).scatter_add_(1, choices, -wanted)
