"""LoRRA: a low-rank adapter whose activations move as a contrast between two prompts says they should."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
lazy import peft
lazy import torch

from ggsteer_convert import Array
from ggsteer_convert.lora import Adapter, check_architecture

from .. import progress
from ..backend import Reads
from ..errors import Error, finite, require_extra
from ..runtime.model import Model
from ..tokenizer import Tokens
from .recipes import Recipe
from .sentence import in_pytorch
from .teacher import GROUP, NEUTRAL, material
from .trainer import check_settings
lazy from ..pytorch.hooks import StopEarly, blocks_of, watching

_QUESTIONS = 48
_REPLY_TOKENS = 24
_EPOCHS = 3
_LEARNING_RATE = 3e-3


def train_lorra(
    model: Model,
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
    """At `layers`, the adapter learns to add `strength` times what the sentence changes, against its opposite."""
    require_extra("train", "LoRRA")
    check_settings(seed, effort)
    if not isinstance(rank, int) or not 1 <= rank <= 256:
        raise Error(f"An adapter's rank goes from 1 to 256, not {rank!r}.")
    recipe, blocks = Recipe(sentence, against or NEUTRAL), model.shape.blocks
    check_architecture(model.shape.architecture)
    targets = sorted(
        set(model.shape.layers(range(blocks * 9 // 32, blocks * 5 // 8 + 1, 2) if layers is None else layers))
    )
    student = in_pytorch(model, device)

    questions = list(islice(cycle(material()["questions"]), GROUP * math.ceil(effort * _QUESTIONS / GROUP)))
    prompts = list(map(model.tokenizer.encode_chat, questions))
    model.forget()
    replies = model.greedy(prompts, None, _REPLY_TOKENS)

    def states(suffix: str) -> Array:
        told = [model.tokenizer.encode_chat(f"{question} {suffix}".strip()) for question in questions]
        texts = [[*prompt, *reply] for prompt, reply in zip(told, replies, strict=True)]
        return model.capture(texts, Reads.of_replies(told, replies), targets)

    goals = states("") + finite(strength, "A strength") * (states(recipe.sentence) - states(str(recipe.against)))
    by_reply = np.split(goals, np.cumsum([len(reply) + 1 for reply in replies])[:-1])
    matrices = _fit(student, prompts, replies, by_reply, targets, rank, seed)
    facts = replace(model.shape.facts(), method="lorra", sentence=sentence, against=against, seed=seed)
    return Adapter(
        model.shape.architecture, 2.0 * rank, student.module.config.num_attention_heads, matrices, asdict(facts)
    )


def _fit(
    student: Any,
    prompts: Sequence[Tokens],
    replies: Sequence[Tokens],
    goals: Sequence[Array],
    targets: list[int],
    rank: int,
    seed: int,
) -> dict[tuple[int, str], tuple[Array, Array]]:
    adapted = list(range(targets[-1] + 1))
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=["q_proj", "v_proj"], layers_to_transform=adapted
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        learned = [each for each in peft.get_peft_model(student.module, config).parameters() if each.requires_grad]

    def loss(batch: list[int]) -> torch.Tensor:
        inputs, places = student.packed([prompts[i] for i in batch], [replies[i] for i in batch])
        states = []

        def keep(layer: int, hidden: torch.Tensor) -> torch.Tensor:
            states.append(hidden.flatten(0, 1)[places.to(hidden.device)].float().to(learned[0].device))
            if layer == targets[-1]:
                raise StopEarly
            return hidden

        with watching(student.module, targets, keep), suppress(StopEarly):
            student.module(**inputs, use_cache=False)
        goal = torch.from_numpy(np.concatenate([goals[i] for i in batch])).to(learned[0].device)
        return (torch.stack(states, 1) - goal).norm(dim=-1).mean()

    random = np.random.default_rng(seed)
    batches = np.concatenate([random.permutation(len(prompts)) for _ in range(_EPOCHS)]).reshape(-1, GROUP).tolist()
    optimizer = torch.optim.AdamW(learned, _LEARNING_RATE, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    with student.evaluating(), progress.stage("Fitting", len(batches)) as advance:
        for batch in batches:
            optimizer.zero_grad()
            loss(batch).backward()
            if not torch.nn.utils.clip_grad_norm_(learned, 1.0).isfinite():
                raise Error("The fit's gradient became NaN. Try another device, or a lower strength.")
            optimizer.step()
            schedule.step()
            advance(1)

    def pair(block: int, name: str) -> tuple[Array, Array]:
        layer = getattr(blocks_of(student.module)[block].self_attn, f"{name}_proj")
        down, up = (part["default"].weight.detach().float().cpu().numpy() for part in (layer.lora_A, layer.lora_B))
        return down, up

    return {(block, name): pair(block, name) for block in adapted for name in "qv"}
