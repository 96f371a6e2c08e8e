"""Finding out what works on a model, by trying each thing briefly."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.metadata import version
from itertools import starmap
from typing import Any

import llama_cpp

from ggsteer_convert.bake import has_biases

from ..backends.capture import Reads
from ..backends.interface import Backend
from ..core.errors import Error
from ..core.extras import has_extra
from ..core.vector import spell_layers
from ..training.distill import Distill
from ..training.lorra import adapted_matrices
from ..training.recipe import Recipe
from ..training.teacher import check_can_teach
from ..training.trainer import check_can_steer, estimate_for, new_task
from .agreement import Agreement
lazy from ..backends.torch_devices import choose_device
lazy from ..exporting.adapter import mergeable_writers

_TYPICAL = Recipe("Talk like a pirate.")

type _Result = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Finding:
    feature: str
    works: bool
    detail: str  # or the cause, where it does not
    figures: dict[str, Any] = field(default_factory=dict)


def check(model: Backend, on_cpu: Callable[[], Backend], device: str | None = None) -> Iterator[Finding]:
    """`on_cpu` loads the model again, to compare its devices with. `device` is PyTorch's."""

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
        mergeable_writers(model.differentiable(device))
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
    yield from starmap(_finding, trials.items())
    if model.weights.on_device or (has_extra("train") and choose_device(device).type != "cpu"):
        with on_cpu() as reference:
            yield from _compared(model, reference, device)


def _compared(model: Backend, on_cpu: Backend, device: str | None) -> Iterator[Finding]:
    agreement = cache(lambda: Agreement(model, on_cpu))

    def within(compare: Callable[[Agreement], float]) -> _Result:
        error = compare(agreement())
        return f"within {error:.1%}", {"error": error}

    comparisons: dict[str, Callable[[Agreement], float]] = {
        "steer": Agreement.steering,
        "read": Agreement.reading,
        "train": partial(Agreement.gradient, device=device),
    }
    for feature, compare in comparisons.items():
        yield _finding(f"{feature} as on the CPU", partial(within, compare))


def _finding(feature: str, trial: Callable[[], _Result]) -> Finding:
    try:
        return Finding(feature, True, *trial())
    except Error as fault:
        return Finding(feature, False, str(fault))


def system(model: Backend, device: str | None = None) -> dict[str, str]:
    """What a bug report needs, with no path or user name."""
    kernels = " ".join(llama_cpp.llama_print_system_info().decode().replace(" = 1", "").replace("|", "").split())
    found = {
        "ggsteer": f"{version('ggsteer')} under Python {platform.python_version()} on {platform.platform()}",
        "llama-cpp-python": f"{version('llama-cpp-python')} with {kernels}",
        "devices": ", ".join(model.weights.devices) or "the CPU alone",
    }
    if has_extra("train"):
        found["PyTorch"] = f"{version('torch')} on {choose_device(device)}"
    return found
