"""Finding out what works on a model, by trying each thing briefly."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ggsteer_convert.bake import has_biases

from ..backends.capture import Reads
from ..backends.interface import Backend
from ..core.errors import Error
from ..core.vector import spell_layers
from ..training.distill import Distill
from ..training.lorra import adapted_matrices
from ..training.recipe import Recipe
from ..training.teacher import check_can_teach
from ..training.trainer import check_can_steer, estimate_for, new_task

_TYPICAL = Recipe("Talk like a pirate.")

type _Result = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Finding:
    feature: str
    works: bool
    detail: str  # or the cause, where it does not
    figures: dict[str, Any] = field(default_factory=dict)


def check(model: Backend, device: str | None = None) -> Iterator[Finding]:
    """`device` is PyTorch's."""

    def chat() -> _Result:
        model.batch(["Hello."], max_tokens=1)
        return "with the model's own template", {}

    def steer() -> _Result:
        layers = model.steerable_layers()
        check_can_steer(model, layers)
        return f"at layers {spell_layers(layers)}", {"layers": layers}

    def stock() -> _Result:
        if not model.native_layers():
            raise Error(f"llama.cpp itself adds no vector to a {model.info.architecture!r} model.")
        return "llama.cpp's --control-vector takes the same files", {}

    def read() -> _Result:
        model.capture([[0, 0]], Reads.of([0], 1, 0))
        return "probes, lenses and training from a data set", {}

    def bake() -> _Result:
        if has_biases(model.info.architecture, int(model.weights.field("{}.expert_count") or 0) > 0):
            return "into a copy of the model", {}
        if not model.differentiable(device).writers():
            raise Error("llama.cpp applies no adapter to the last matrices of its blocks.")
        return "into a copy of the model, by merging an adapter", {}

    def train() -> _Result:
        estimate = estimate_for(model, "distill", Distill(new_task(model, device=device), _TYPICAL))
        figures = {"seconds": estimate.seconds, "memory": estimate.memory, "gpu_memory": estimate.gpu_memory}
        return f"a sentence takes {estimate}", figures

    def lorra() -> _Result:
        check_can_teach(model)
        adapted_matrices(model.differentiable(device), model.info.blocks - 1)
        return "an adapter from two sentences", {}

    trials: dict[str, Callable[[], _Result]] = {
        "chat": chat,
        "steer": steer,
        "steer in stock llama.cpp": stock,
        "read": read,
        "bake": bake,
        "train": train,
        "lorra": lorra,
    }
    for feature, trial in trials.items():
        try:
            yield Finding(feature, True, *trial())
        except Error as fault:
            yield Finding(feature, False, str(fault))
