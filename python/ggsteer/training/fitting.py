"""Fits a vector by gradient, so that the steered model's probabilities for each token become those of examples."""

from collections.abc import Sequence
from itertools import batched, groupby

import numpy as np
import torch

from ggsteer_convert import Array

from ..backends.differentiable import Differentiable
from ..backends.torch import processes
from ..backends.torch_devices import explaining_memory
from ..core import progress
from ..core.errors import Error
from ..core.prefix_tree import PrefixTree
from .estimate import TimedStep
from .examples import Batch, Example

_USUAL_LAYERS = 9  # for which rates are given. The layers' steps add up, so with more of them each is shorter.


class Fit:
    """A step moves each layer along its gradient by a share of its typical activation, so one rate suits any model.

    Adam would move every channel as far, even those that the loss hardly depends on, which disturbs the model more.
    """

    def __init__(self, student: Differentiable, layers: list[int]) -> None:
        self._student = student
        self._layers = layers
        self._learned = torch.zeros(len(layers), student.info.width, device=student.device)
        self._unit: torch.Tensor | None = None

    def timed(self, batches: Sequence[Batch]) -> TimedStep:
        """A step on the batch whose size is nearest to the mean."""
        sizes = np.array([PrefixTree([[*each.prompt, *each.reply] for each in batch]).size for batch in batches])
        batch = batches[int(abs(sizes - sizes.mean()).argmin())]
        logits = sum(len(example.reply) for example in batch)
        return TimedStep.measure(self._student, logits, lambda: self._gradient(batch, torch.zeros_like(self._learned)))

    def run(self, batches: Sequence[Batch], rate: float, is_last: bool = True) -> Array:
        """Goes on from the last run, and gives [layers, width]. In the last, the rate fades."""
        with progress.stage("Fitting", len(batches)) as advance:
            for step, batch in enumerate(batches):
                fading = min(1.0, 1.5 * (1 - step / len(batches))) if is_last else 1.0
                directions = self.step(batch, rate * fading)
                advance(1)
        return directions

    def step(self, batch: Batch, rate: float) -> Array:
        """Gives [layers, width]."""
        self._student.settle()
        with explaining_memory():
            unit = self._unit = self._typical_sizes(batch[0]) if self._unit is None else self._unit
            gradient = self._gradient(batch, unit * self._learned)
        if not gradient.isfinite().all():
            raise Error("The fit's gradient became NaN. Try another --device or --seed.")
        rate *= min(1, _USUAL_LAYERS / len(self._layers))
        self._learned -= rate * torch.nn.functional.normalize(gradient, eps=1e-30)
        return (unit * self._learned).cpu().numpy()

    def _typical_sizes(self, example: Example) -> torch.Tensor:
        """[layers, 1]: the length of each layer's output, in a reply."""
        with torch.no_grad():
            hidden = self._student.hidden([example.prompt], [example.reply], self._layers)
        return hidden.norm(dim=-1).median(0).values[:, None]

    def _gradient(self, batch: Batch, directions: torch.Tensor) -> torch.Tensor:
        """Of the batch's loss, over all processes."""
        student, directions = self._student, directions.detach().requires_grad_()
        longest = max(len(each.prompt) + len(each.reply) for each in batch)
        at_once = min(len(batch), max(1, student.most_tokens() // longest))
        # A prefix tree's order spares copying the logits.
        own = sorted(processes.own_part(batch), key=lambda each: (each.sign, tuple(each.prompt)))
        gradient = torch.zeros_like(directions)
        for sign, side in groupby(own, lambda each: each.sign):
            for part in batched(side, at_once, strict=False):
                add = dict(zip(self._layers, sign * directions, strict=True))
                logits = student.logits([each.prompt for each in part], [each.reply[:-1] for each in part], add)
                gradient += torch.autograd.grad(logits, directions, _cross_entropy_gradient(logits.detach(), part))[0]
        return processes.summed(gradient)


def _cross_entropy_gradient(logits: torch.Tensor, examples: Batch) -> torch.Tensor:
    """Written out, because autograd would make three more arrays as large as the logits."""
    choices = torch.from_numpy(np.concatenate([example.choices for example in examples])).to(logits.device)
    wanted = torch.from_numpy(np.concatenate([example.weights for example in examples])).to(logits)
    return logits.softmax(-1).mul_(wanted.sum(1, keepdim=True)).scatter_add_(1, choices, -wanted)
