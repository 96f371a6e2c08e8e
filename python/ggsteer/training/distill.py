"""Fits a vector by gradient, so that the steered model's odds for each token become the teacher's."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ggsteer_convert import Array

from .. import progress
from ..errors import Error
from ..pytorch import processes
from ..pytorch.backend import TorchModel
from ..pytorch.hooks import adding
from .teacher import GROUP, Lesson

_LEARNING_RATE = 1.5e-2
_EPOCHS = 2.5
_ACTIVATION_BYTES = 2**31  # one forward pass keeps about this much for its backward pass, at most
_BYTES_PER_UNIT = 100  # of that, for each token, block and unit of width


def fit(
    model: TorchModel,
    lessons: Sequence[Lesson],
    layers: list[int],
    scales: Array,
    seed: int,
    start: Array | None = None,
) -> Array:
    """[layers, width]. `scales` is each layer's typical activation, the unit in which its direction is learned."""
    device = model.module.device
    unit = torch.tensor(scales, dtype=torch.float32, device=device)[:, None]
    first = torch.zeros(len(layers), model.shape.width) if start is None else torch.tensor(start)
    learned = (first.to(device) / unit).requires_grad_()
    steps = math.ceil(_EPOCHS * len(lessons) / GROUP)
    optimizer = torch.optim.Adam([learned], betas=(0.8, 0.95))
    with model.evaluating(), progress.stage("Fitting", steps) as advance:
        for step, batch in zip(range(steps), _batches(lessons, seed), strict=False):
            gradient = torch.zeros_like(learned)
            for part in _within_memory(model, processes.own_part(batch)):
                directions = dict(zip(layers, part[0].sign * unit * learned, strict=True))
                gradient += torch.autograd.grad(_loss(model, part, directions), learned)[0]
            learned.grad = processes.summed(gradient) / sum(len(lesson.reply) for lesson in batch)
            if not learned.grad.isfinite().all():
                raise Error(f"The fit's gradient became NaN at step {step + 1}. Try another device, or --method quick.")
            torch.nn.utils.clip_grad_norm_([learned], 1.0)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1.0, 1.5 * (1 - step / steps))
            optimizer.step()
            advance(1)
    return (unit * learned).detach().cpu().numpy()


def _batches(lessons: Sequence[Lesson], seed: int) -> Iterator[list[Lesson]]:
    """Groups, each of one sign; the signs take turns."""
    random = np.random.default_rng(seed)
    sides = [[lesson for lesson in lessons if lesson.sign == sign] for sign in (1, -1)]
    while True:
        for start in random.permutation(range(0, len(sides[0]), GROUP)):
            yield from (side[start : start + GROUP] for side in sides if side)


def _within_memory(model: TorchModel, lessons: Sequence[Lesson]) -> Iterator[Sequence[Lesson]]:
    if not lessons:
        return
    vocabulary = model.module.get_output_embeddings().weight.shape[0]
    row_bytes = _BYTES_PER_UNIT * model.shape.blocks * model.shape.width + 12 * vocabulary
    longest = max(len(lesson.prompt) + len(lesson.reply) for lesson in lessons)
    count = max(1, _ACTIVATION_BYTES // (row_bytes * longest))
    yield from (lessons[start : start + count] for start in range(0, len(lessons), count))


def _loss(model: TorchModel, lessons: Sequence[Lesson], directions: dict[int, torch.Tensor]) -> torch.Tensor:
    inputs, places = model.packed([lesson.prompt for lesson in lessons], [lesson.reply[:-1] for lesson in lessons])

    def replies_only(head: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return inputs[0].flatten(0, 1)[places.to(inputs[0].device)][None]

    with adding(model.module, directions), model.module.get_output_embeddings().register_forward_pre_hook(replies_only):
        logits = model.module(**inputs, use_cache=False).logits[0].float()
    choices = torch.from_numpy(np.concatenate([lesson.choices for lesson in lessons])).to(logits.device)
    odds = torch.from_numpy(np.concatenate([lesson.weighted_odds for lesson in lessons])).to(logits)
    return -(odds * logits.log_softmax(-1).gather(1, choices)).sum()
