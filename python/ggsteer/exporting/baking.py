"""A copy of a model with a vector built in."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import gguf

from ggsteer_convert import Array, bake
from ggsteer_convert.lora import Adapter

from ..backends.interface import Backend
from ..backends.llama.tensors import as_bytes, as_numbers
from ..core import progress
from ..core.errors import Error
from ..core.extras import require_extra
from ..core.vector import Vector
from .fidelity import Fidelity, Reference
lazy from .adapter import fit_update

_MOST_GROWTH = 0.15
_TYPES = [gguf.GGMLQuantizationType[name] for name in ("Q8_0", "F16", "Q6_K", "Q5_K", "Q5_0", "Q4_K", "Q4_0", "Q3_K")]


def write_baked(
    model: Backend, vector: Vector, output: Path, load: Callable[[Path], Backend], device: str | None
) -> Fidelity:
    """The file appears only once `load` has opened it, and it has been seen to steer."""
    source = bake.Source(model.weights.files.paths())
    source.check_output(output)
    if not source.has_biases:
        require_extra("train", f"Baking a {model.info.architecture!r} model")
    reference, results = Reference(model, vector), []

    def check(baked: Path) -> None:
        with load(baked) as copy:
            results.append(reference.fidelity(copy))
        if not results[0].is_usable:
            raise Error(f"The baked model would leave {results[0]}, so it was not written. Try a lower strength.")

    if source.has_biases:
        source.write(output, source.biases(vector.directions), check)
    else:
        adapter = fit_update(model, vector, reference, device)
        with progress.stage("Merging", len(adapter.matrices)) as advance:
            source.write(output, _merged(source, adapter, advance), check)
    return results[0]


def _merged(source: bake.Source, adapter: Adapter, advance: Callable[[int], object]) -> Mapping[str, bake.NewTensor]:
    originals = [source.tensors[name] for name in adapter.matrices]

    def values(original: gguf.ReaderTensor, kind: gguf.GGMLQuantizationType) -> Array:
        down, up = adapter.matrices[original.name]
        weights = as_numbers(source.read(original.name), original.tensor_type).reshape(len(up), -1)
        scale = source.tensors.get(original.name.removesuffix("weight") + "scale")  # as NVFP4 has
        weights += adapter.alpha / len(down) * up / (1 if scale is None else scale.data.reshape(-1, 1)) @ down
        advance(1)
        return as_bytes(weights, kind)

    return {
        each.name: bake.NewTensor(kind, tuple(each.shape[::-1].tolist()), partial(values, each, kind))
        for each, kind in zip(originals, _finer_types(originals, _MOST_GROWTH * source.size), strict=True)
    }


def _finer_types(tensors: list[gguf.ReaderTensor], room: float) -> list[gguf.GGMLQuantizationType]:
    """In its own type, a matrix would round most of the update away, since its values lie on that type's steps."""

    def size(tensor: gguf.ReaderTensor, kind: gguf.GGMLQuantizationType) -> int:
        values, in_bytes = gguf.GGML_QUANT_SIZES[kind]
        return 0 if tensor.shape[0] % values else tensor.n_elements // values * in_bytes

    def finer(tensor: gguf.ReaderTensor) -> list[gguf.GGMLQuantizationType]:
        """From the best to the smallest. Q8_0 is enough for all that are coarser."""
        kinds = [kind for kind in _TYPES if size(tensor, kind) > tensor.n_bytes]
        return [*(kind for kind in kinds if size(tensor, kind) <= size(tensor, kinds[0])), tensor.tensor_type]

    choices = list(map(finer, tensors))
    while sum(size(each, kinds[0]) - each.n_bytes for each, kinds in zip(tensors, choices, strict=True)) > room:
        shrinkable = (pair for pair in zip(tensors, choices, strict=True) if len(pair[1]) > 1)
        _, kinds = max(shrinkable, key=lambda pair: size(pair[0], pair[1][0]) / pair[0].n_elements)
        del kinds[0]
    return [kinds[0] for kinds in choices]
