"""Folding a control vector into a copy of a model, as the bias of each block's last linear layer."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np

from . import Array, FileError
from .files import BAKED, check_spares_models
from .gguf_file import reading, write_streaming

# llama.cpp reads ffn_down.bias in these, and only the residual addition (in Granite, a scale first) comes after it.
_FOLDABLE = ("llama", "mistral3", "granite", "gpt2", "gptneox", "phi2", "starcoder2")


def check_foldable(architecture: str, has_experts: bool) -> None:
    if architecture not in _FOLDABLE:
        raise FileError(
            f"A vector cannot be baked into the {architecture!r} architecture: it has no bias known to sit where the "
            f"vector is added. It works for {', '.join(_FOLDABLE)}. Use llama.cpp's --control-vector instead."
        )
    if has_experts:
        raise FileError("A vector cannot be baked into a mixture of experts, whose blocks do not read the bias.")


def bake(shards: Sequence[Path], output: Path, directions: Mapping[int, Array]) -> None:
    """Every other tensor is copied byte for byte, one at a time. A split model becomes one file."""
    if output.exists() and any(output.samefile(shard) for shard in shards):
        raise FileError(f"{output} is the original model. Bake into another file.")
    check_spares_models(output, baking=True)
    readers = []
    for shard in shards:
        with reading(shard, "a model") as reader:
            readers.append(reader)
    fields = readers[0].fields
    architecture = fields["general.architecture"].contents()
    tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    check_foldable(architecture, any("ffn_gate_inp" in name for name in tensors))

    scale_field = fields.get("granite.residual_scale")
    scale = (scale_field.contents() if scale_field else 0) or 1
    biases = {}
    for block, direction in directions.items():
        name = f"blk.{block}.ffn_down.bias"
        old = tensors.pop(name, None)
        biases[name] = (direction / scale + (gguf.dequantize(old.data, old.tensor_type) if old else 0)).astype(
            np.float32
        )

    writer = gguf.GGUFWriter(None, architecture)
    writer.add_bool(BAKED, True)
    writer.data_alignment = int(readers[0].alignment)
    for key, field in fields.items():
        if not key.startswith(("GGUF.", "split.")) and key not in ("general.architecture", BAKED):
            # Bytes, because a vocabulary's tokens need not be valid UTF-8.
            is_texts = field.types == [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING]
            value = [field.parts[index].tobytes() for index in field.data] if is_texts else field.contents()
            if value != []:
                writer.add_key_value(key, value, *field.types[:2])
    for tensor in tensors.values():
        writer.add_tensor_info(tensor.name, tensor.data.shape, tensor.data.dtype, tensor.n_bytes, tensor.tensor_type)
    for name, bias in biases.items():
        writer.add_tensor_info(name, bias.shape, bias.dtype, bias.nbytes)

    def contents() -> Iterator[Array]:
        for reader, shard in zip(readers, shards, strict=True):
            for tensor in reader.tensors:
                if tensor.name in tensors:  # read, not mapped, so that memory holds one tensor
                    yield np.fromfile(shard, np.uint8, tensor.n_bytes, offset=tensor.data_offset)
        yield from biases.values()

    write_streaming(output, writer, contents())
