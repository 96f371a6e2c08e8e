"""A copy of a model in which a few tensors are new, such as biases that hold a control vector."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from . import Array, FileError
from .files import BAKED, check_spares_models, check_writable
from .gguf_file import reading, write_streaming

# llama.cpp reads ffn_down.bias in these, and only the residual addition (in Granite, a scale first) comes after it.
_WITH_BIASES = ("llama", "mistral3", "granite", "gpt2", "gptneox", "phi2", "starcoder2")


def has_biases(architecture: str, has_experts: bool) -> bool:
    return architecture in _WITH_BIASES and not has_experts


@dataclass(frozen=True)
class NewTensor:
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    content: Callable[[], Array]  # called as it is written, so that memory holds one tensor


class Source:
    def __init__(self, shards: Sequence[Path]) -> None:
        self._shards = shards
        self._shard_of: dict[str, Path] = {}
        self.tensors: dict[str, gguf.ReaderTensor] = {}
        self.size = sum(shard.stat().st_size for shard in shards)
        for shard in reversed(shards):  # the first has the metadata
            with reading(shard, "a model") as self._reader:
                self.tensors = {tensor.name: tensor for tensor in self._reader.tensors} | self.tensors
                self._shard_of |= {tensor.name: shard for tensor in self._reader.tensors}
        self._architecture = self._reader.fields["general.architecture"].contents()
        self.has_biases = has_biases(self._architecture, any("ffn_gate_inp" in name for name in self.tensors))

    def read(self, name: str) -> Array:
        """Its bytes. They are read, not mapped, so that memory holds one tensor."""
        tensor = self.tensors[name]
        return np.fromfile(self._shard_of[name], np.uint8, tensor.n_bytes, offset=tensor.data_offset)

    def biases(self, directions: Mapping[int, Array]) -> dict[str, NewTensor]:
        """Of each block's last linear layer."""
        scale_field = self._reader.fields.get("granite.residual_scale")
        scale = (scale_field.contents() if scale_field else 0) or 1
        biases = {}
        for block, direction in directions.items():
            old = self.tensors.get(name := f"blk.{block}.ffn_down.bias")
            bias = direction / scale + (gguf.dequantize(old.data, old.tensor_type) if old else 0)
            biases[name] = NewTensor(gguf.GGMLQuantizationType.F32, bias.shape, bias.astype(np.float32).copy)
        return biases

    def check_output(self, output: Path) -> None:
        if output.exists() and any(output.samefile(shard) for shard in self._shards):
            raise FileError(f"{output} is the original model. Bake into another file.")
        check_spares_models(output, baking=True)
        check_writable(output)

    def write(self, output: Path, new: Mapping[str, NewTensor], check: Callable[[Path], None]) -> None:
        """Every other tensor is copied byte for byte. A split model becomes one file."""
        self.check_output(output)
        writer = gguf.GGUFWriter(None, self._architecture)
        writer.add_bool(BAKED, True)
        writer.data_alignment = int(self._reader.alignment)
        for key, field in self._reader.fields.items():
            if not key.startswith(("GGUF.", "split.")) and key not in ("general.architecture", BAKED):
                # Bytes, because a vocabulary's tokens need not be valid UTF-8.
                is_texts = field.types == [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING]
                value = [field.parts[index].tobytes() for index in field.data] if is_texts else field.contents()
                if value != []:
                    writer.add_key_value(key, value, *field.types[:2])
        names = list({**self.tensors, **new})
        for name in names:
            if made := new.get(name):
                shape = gguf.quant_shape_to_byte_shape(made.shape, made.kind)
                writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), made.kind)
            else:
                old = self.tensors[name]
                writer.add_tensor_info(name, old.data.shape, old.data.dtype, old.n_bytes, old.tensor_type)
        contents: Iterator[Array] = (new[name].content() if name in new else self.read(name) for name in names)
        write_streaming(output, writer, contents, check)
