"""LoRRA: a low-rank adapter whose activations move as a contrast between two prompts says they should."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import batched, cycle, islice

import numpy as np
lazy import torch

from ggsteer_convert import lora

from ..backends.interface import Backend
from ..core import progress
from ..core.errors import Error, finite
from ..core.extras import require_extra
from ..core.files import file_errors
from ..core.prompts import Tokens
from .estimate import Estimate, Speed, TimedStep
from .material import material
from .recipe import NEUTRAL, Recipe
from .teacher import check_can_teach
from .trainer import check_settings
lazy from ..backends.differentiable import Differentiable
lazy from ..backends.torch_devices import explaining_memory

_QUERIES_AND_VALUES = re.compile(r"blk\.\d+\.attn_(q|v|qkv|q_b)\.weight")
_QUESTIONS = 48
_BATCH = 4
_REPLY_TOKENS = 24
_EPOCHS = 3
_LEARNING_RATE = 3e-3


class Adapter(lora.Adapter):
    """A trained LoRA adapter."""

    @file_errors()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as a GGUF file for `--lora`, here or in llama.cpp."""
        super().save(path)


def train_lorra(
    model: Backend,
    sentence: str,
    against: str | None = None,
    *,
    strength: float = 5.0,
    layers: Iterable[int] | None = None,
    rank: int = 8,
    effort: float = 1.0,
    seed: int = 0,
    device: str | None = None,
) -> Adapter:
    """Gives a LoRA adapter of this `rank` for the behaviour in `sentence`. Write it with its `save`.

    At `layers`, it learns to add `strength` times what the sentence changes, compared with `against`. `effort` scales
    the examples and steps, and `device` is PyTorch's.
    """
    require_extra("train", "LoRRA")
    check_settings(seed, effort)
    if not isinstance(rank, int) or not 1 <= rank <= 256:
        raise Error(f"An adapter's rank goes from 1 to 256, not {rank!r}.")
    recipe, blocks = Recipe(sentence, against or NEUTRAL), model.info.blocks
    strength = finite(strength, "A strength")
    check_can_teach(model)
    usual = range(blocks * 9 // 32, blocks * 5 // 8 + 1, 2)
    targets = sorted(set(model.info.layers(usual if layers is None else layers)))
    student = model.differentiable(device)
    matrices = adapted_matrices(student, targets[-1])
    student.attach(matrices, rank, 2.0 * rank)

    questions = list(islice(cycle(material()["questions"]), _BATCH * math.ceil(effort * _QUESTIONS / _BATCH)))
    prompts = list(map(model.tokenizer.encode_chat, questions))
    estimate = _estimate(model, student, prompts, targets)
    progress.note(f"Training the adapter will take {estimate}.")
    with progress.job(estimate.stages), explaining_memory():
        replies: list[Tokens] = []
        with progress.stage("Writing examples", len(prompts)) as advance:
            for together in batched(prompts, model.most_branches, strict=False):
                replies += model.greedy(together, None, _REPLY_TOKENS)
                advance(len(together))
        student.settle()
        plain, positive, negative = (
            _activations(
                student, [model.tokenizer.encode_chat(f"{each} {told}".strip()) for each in questions], replies, targets
            )
            for told in ("", recipe.sentence, recipe.against)
        )
        goals = (plain + strength * (positive - negative)).split([len(reply) + 1 for reply in replies])
        _fit(student, prompts, replies, goals, targets, seed)
    trained = {name: values.detach().cpu().numpy() for name, values in student.parameters.items()}
    metadata = replace(model.info.metadata(), method="lorra", sentence=sentence, against=against, seed=seed)
    pairs = {name: (trained[f"{name}.lora_a"], trained[f"{name}.lora_b"]) for name in matrices}
    return Adapter(model.info.architecture, 2.0 * rank, pairs, asdict(metadata))


def adapted_matrices(student: Differentiable, deepest: int) -> Mapping[str, tuple[int, int]]:
    """Attention's queries and values; in a block that has none, such as a recurrent one, its first matrix."""
    shapes = student.adaptable()
    chosen = []
    for block in range(deepest + 1):
        own = [name for name in shapes if name.startswith(f"blk.{block}.")]
        chosen += list(filter(_QUERIES_AND_VALUES.fullmatch, own)) or own[:1]
    if not chosen:
        raise Error(f"llama.cpp applies no adapter to a {student.info.architecture!r} model up to layer {deepest}.")
    return {name: shapes[name] for name in chosen}


def _estimate(model: Backend, student: Differentiable, prompts: Sequence[Tokens], targets: list[int]) -> Estimate:
    speed, groups = Speed.measure(model), len(prompts) // _BATCH
    stand_ins = [[token] * _REPLY_TOKENS for token in range(_BATCH)]
    step = TimedStep.measure(student, 0, lambda: student.hidden(prompts[:_BATCH], stand_ins, targets).sum().backward())
    writing = speed.reading(prompts) + sum(
        speed.writing(len(together), _REPLY_TOKENS) for together in batched(prompts, model.most_branches, strict=False)
    )
    reading = ("Reading", groups * step.seconds / 2)  # a forward pass is half of a step
    stages = [("Writing examples", writing), *[reading] * 3, ("Fitting", _EPOCHS * groups * step.seconds)]
    return Estimate(stages, step.memory, step.gpu_memory)


def _activations(
    student: Differentiable, prompts: Sequence[Tokens], replies: Sequence[Tokens], targets: list[int]
) -> torch.Tensor:
    parts = []
    with torch.no_grad(), progress.stage("Reading", len(prompts)) as advance:
        for start in range(0, len(prompts), 2 * _BATCH):
            parts.append(
                student.hidden(prompts[start : start + 2 * _BATCH], replies[start : start + 2 * _BATCH], targets)
            )
            advance(2 * _BATCH)
    return torch.cat(parts)


def _fit(
    student: Differentiable,
    prompts: Sequence[Tokens],
    replies: Sequence[Tokens],
    goals: Sequence[torch.Tensor],
    targets: list[int],
    seed: int,
) -> None:
    random = np.random.default_rng(seed)
    for name, values in student.parameters.items():
        if name.endswith(".lora_a"):  # the other half stays zero, so that the adapter begins with no effect
            values.detach().copy_(torch.from_numpy(random.uniform(-1, 1, values.shape) / math.sqrt(values.shape[1])))
    learned = list(student.parameters.values())
    batches = np.concatenate([random.permutation(len(prompts)) for _ in range(_EPOCHS)]).reshape(-1, _BATCH).tolist()
    optimizer = torch.optim.AdamW(learned, _LEARNING_RATE, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    with progress.stage("Fitting", len(batches)) as advance:
        for batch in batches:
            optimizer.zero_grad()
            hidden = student.hidden([prompts[i] for i in batch], [replies[i] for i in batch], targets)
            (hidden - torch.cat([goals[i] for i in batch])).norm(dim=-1).mean().backward()
            if not torch.nn.utils.clip_grad_norm_(learned, 1.0).isfinite():
                raise Error("The fit's gradient became NaN. Try another device, or a lower strength.")
            optimizer.step()
            schedule.step()
            advance(1)
