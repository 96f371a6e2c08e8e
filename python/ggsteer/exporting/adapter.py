"""A control vector as a LoRA adapter.

An adapter has no bias, so it makes one from the input of the matrix that it sits on: its first factor is fitted to
give the same number at every token, and its second is the direction. Where a norm follows the matrix, that number
is what the norm will divide by. Where that is not close enough, as behind experts, the gradient does the rest.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import batched, cycle
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor

from ..backends.differentiable import Differentiable, Writer
from ..backends.interface import Backend
from ..backends.torch_devices import explaining_memory
from ..core import progress
from ..core.errors import Error
from ..core.prompts import Tokens
from ..core.sites import Site
from ..core.vector import Vector
from ..training.lorra import Adapter
from ..training.material import material
from .fidelity import GOAL, Fidelity, Reference, as_tokens, conversations, each_token

_QUESTIONS = 32
_SCALES = 1, 0.5, 1, -1, 1, 0  # of the steering as texts are read, or the fit would lean on what only +1 brings out
_RIDGE = 0.1  # of a typical row's squared length
_SMALL_GAIN = 0.02  # of the mean square, below which a norm's weight is not divided by in full
_CLOSE_ENOUGH = 0.8 * GOAL  # which leaves room for other texts
_RANK = 4  # where the gradient is used
_RATE = 0.03
_MOST_ROUNDS = 8  # over all texts

type _Factors = dict[str, tuple[Tensor, Tensor]]  # by the matrix's name: down [rank, in], up [out, rank]


def fit_adapter(model: Backend, vector: Vector, reference: Reference, device: str | None) -> tuple[Adapter, Fidelity]:
    forward = model.differentiable(device)
    if not (writers := forward.writers(adaptable=True)):
        raise Error(
            f"llama.cpp applies no adapter to the last matrices of a {model.info.architecture!r} model's blocks."
        )
    return _best(model, forward, writers, vector, reference)


def fit_update(model: Backend, vector: Vector, reference: Reference, device: str | None) -> Adapter:
    """To merge into the weights. Where llama.cpp would not apply it as an adapter, there is only the closed form."""
    forward = model.differentiable(device)
    if writers := forward.writers(adaptable=True):
        return _best(model, forward, writers, vector, reference)[0]
    writers = mergeable_writers(forward)
    return _as_adapter(model, vector, _closed_form(forward, writers, vector, _texts(model, vector)))


def mergeable_writers(forward: Differentiable) -> list[Writer]:
    if not (writers := forward.writers(adaptable=False)):
        raise Error(
            f"No block of a {forward.info.architecture!r} model has a last matrix of its own to carry a vector."
        )
    return writers


def _best(
    model: Backend, forward: Differentiable, writers: Sequence[Writer], vector: Vector, reference: Reference
) -> tuple[Adapter, Fidelity]:
    def judged(factors: _Factors) -> tuple[Adapter, Fidelity]:
        with _adapted(model, adapter := _as_adapter(model, vector, factors)):
            return adapter, reference.fidelity(model)

    texts = _texts(model, vector)
    best = judged(factors := _closed_form(forward, writers, vector, texts))
    if not best[1].is_within(_CLOSE_ENOUGH):
        progress.note(f"The closed form leaves {best[1]}, so the gradient takes over.")
        with explaining_memory():
            for improved in _refined(model, forward, vector, texts, factors):
                best = min(best, judged(improved), key=lambda each: each[1].left)
                if best[1].is_within(_CLOSE_ENOUGH):
                    break
    return best


def _as_adapter(model: Backend, vector: Vector, factors: _Factors) -> Adapter:
    matrices = {name: (down.detach().cpu().numpy(), up.detach().cpu().numpy()) for name, (down, up) in factors.items()}
    origin = asdict(replace(model.info.metadata(), method="export", sentence=vector.metadata.sentence))
    return Adapter(model.info.architecture, len(next(iter(factors.values()))[0]), matrices, origin)


def _texts(model: Backend, vector: Vector) -> list[Tokens]:
    return [*conversations(model, vector, material()["questions"][:_QUESTIONS]), *_written_texts(model)]


def _written_texts(model: Backend) -> Iterator[Tokens]:
    """Other languages, styles, code and system prompts, which cost no time to write."""
    turns = [(f"{request} {style}", reply) for style, request, reply in material()["demonstrations"]]
    turns += [(question, f"{lead} {answer}.") for question, lead, answer in material()["facts"][:16]]
    turns += [*material()["turns"], *material()["suited_requests"]]
    for some, system in zip(batched(turns, 8, strict=False), cycle(material()["systems"]), strict=False):
        yield as_tokens(model, some, system)


@contextmanager
def _adapted(model: Backend, adapter: Adapter) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        adapter.save(file := Path(folder, "adapter.gguf"))
        model.adapt(file)
        try:
            yield
        finally:
            model.adapt(())


def _carried(
    forward: Differentiable, writers: Sequence[Writer], directions: Mapping[int, Tensor]
) -> dict[Writer, Tensor]:
    """What each writer has to add: the directions that belong nearest to it, or of two equally near to the later."""
    carried: dict[Writer, Tensor] = {}
    for layer, direction in directions.items():
        writer = min(reversed(writers), key=lambda each: abs(each.depth - (layer + 1)))
        is_own = writer.depth == layer + 1 and writer.is_shown
        carried[writer] = carried.get(writer, 0) + direction / (
            _scale_after(forward, writer, direction) if is_own else 1
        )
    return carried


def _scale_after(forward: Differentiable, writer: Writer, direction: Tensor) -> float:
    """Some blocks scale their whole output last."""
    output, site = Site("residual", writer.site.layer), writer.site
    known: dict[Site, Tensor] = {}
    if output.layer - 1 in forward.layers:  # or all earlier blocks would run, each time
        noise = torch.randn(1, forward.info.width, generator=torch.Generator().manual_seed(0))
        known[replace(output, layer=output.layer - 1)] = noise
    with torch.no_grad():
        (plain,) = forward.read([0], [output], edit=known)
        (moved,) = forward.read([0], [output], edit={**known, site: direction.add})
    scale = float((moved - plain)[0] @ direction / direction.square().sum())
    return scale if abs(scale) > 1e-3 else 1.0


@dataclass
class _Observed:
    """A writer's inputs, and what lies between its product and the residual stream: a gain for each channel, and a
    divisor for each token."""

    inputs: list[Tensor]  # each divided by its token's divisor
    gains: Tensor

    def add(self, inputs: Tensor, *ends: Tensor) -> None:
        gains = torch.ones((), device=inputs.device)
        for start, end in batched(ends, 2, strict=True):
            factors = torch.ones_like(start[:, :1])
            for _ in range(8):
                own = _ratio(end, start * factors, 0)[0]
                own = own / own.square().mean().sqrt()
                factors = _ratio(end, start * own, 1)
            inputs, gains = inputs * factors, gains * own
        self.inputs.append(inputs.to("cpu", torch.bfloat16))
        self.gains = self.gains + (gains - self.gains) / len(self.inputs)

    def closed_form(self, direction: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.cat(self.inputs).double()
        sizes = rows.abs().mean(0)
        sizes += sizes.median() + 1e-12
        rows /= sizes
        # Medians, since a chat's first token has a few enormous inputs.
        ridge = Ridge(_RIDGE * float(rows.square().sum(1).median()), fit_intercept=False, copy_X=False)
        down = (torch.from_numpy(ridge.fit(rows.numpy(), np.ones(len(rows))).coef_) / sizes).to(direction)
        up = direction * self.gains * (1 + _SMALL_GAIN) / (self.gains.square() + _SMALL_GAIN)
        return down[None], up[:, None]


def _ratio(wanted: Tensor, given: Tensor, axis: int) -> Tensor:
    return (wanted * given).sum(axis, keepdim=True) / given.square().sum(axis, keepdim=True).clamp(min=1e-30)


@explaining_memory()
def _closed_form(
    forward: Differentiable, writers: Sequence[Writer], vector: Vector, texts: Sequence[Tokens]
) -> _Factors:
    forward.settle()
    add = {layer: torch.tensor(values, device=forward.device) for layer, values in vector.directions.items()}
    carried = _carried(forward, writers, add)
    # A matrix that reads the stream after a writer sees its direction too early, and so takes that away again.
    early = {
        replace(writer, matrix=name, is_shown=False): direction
        for writer, direction in carried.items()
        for name in writer.readers
    }
    wanted = {**carried, **{reader: -forward.times(reader.matrix, each) for reader, each in early.items()}}
    seen = {writer: _Observed([], torch.zeros((), device=forward.device)) for writer in wanted}
    with torch.no_grad(), progress.stage("Reading", len(texts)) as advance:
        for text, scale in zip(texts, cycle(_SCALES), strict=False):
            scaled = {layer: scale * direction for layer, direction in add.items()}
            for writer, (inputs, *results) in zip(wanted, forward.around(text, list(wanted), scaled), strict=True):
                seen[writer].add(inputs + scale * early.get(writer, 0), *results)
            advance(1)
    return {writer.matrix: seen[writer].closed_form(direction) for writer, direction in wanted.items()}


def _refined(
    model: Backend,
    forward: Differentiable,
    vector: Vector,
    texts: Sequence[Tokens],
    start: _Factors,
) -> Iterator[_Factors]:
    """Yields after each round."""
    forward.attach({name: (len(up), down.shape[1]) for name, (down, up) in start.items()}, _RANK, _RANK)
    factors = {name: (forward.parameters[f"{name}.lora_a"], forward.parameters[f"{name}.lora_b"]) for name in start}
    random, groups = torch.Generator().manual_seed(0), []
    for name, (down, up) in factors.items():
        first_down, first_up = start[name]
        size = float(first_down.square().mean().sqrt())
        with torch.no_grad():  # the other ranks begin with no effect
            down.copy_(size * torch.randn(down.shape, generator=random))
            down[:1], up[:, :1] = first_down, first_up
        groups += [{"params": [down], "lr": _RATE * size}, {"params": [up], "lr": _RATE * float(first_up.std())}]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99), eps=1e-20)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, _MOST_ROUNDS * len(texts))
    with progress.stage("Fitting", _MOST_ROUNDS * len(texts)) as advance:
        for _ in range(_MOST_ROUNDS):
            for place in np.random.default_rng(schedule.last_epoch).permutation(len(texts)).tolist():
                goal = torch.from_numpy(each_token(model, texts[place], vector)).to(forward.device).softmax(-1)
                logits = forward(texts[place][:-1])
                optimizer.zero_grad()
                logits.backward(logits.detach().softmax(-1).sub_(goal))  # the divergence's gradient
                if not all(each.grad is None or each.grad.isfinite().all() for each in forward.parameters.values()):
                    return
                optimizer.step()
                schedule.step()
                advance(1)
            yield {name: (down.clone(), up.clone()) for name, (down, up) in factors.items()}
