"""GGUF files, through gguf-py."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from . import Array, FileError
from .files import check_gguf_magic, replacing

FORMAT = 1
OWN = "ggsteer."


@dataclass(frozen=True)
class Document:
    """A GGUF that is not a model: a vector, a probe or a lens."""

    architecture: str
    fields: dict[str, Any]
    tensors: dict[str, Array]

    @property
    def own_fields(self) -> dict[str, Any]:
        return {key.removeprefix(OWN): value for key, value in self.fields.items() if key.startswith(OWN)}


class _BoundedReader(gguf.GGUFReader):
    """gguf-py reads past the end in silence, so a count that lies would keep it looping for hours."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        values = super()._get(offset, dtype, count, override_order)
        if len(values) != count:
            raise ValueError("it ends early")
        return values

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY and self._get(orig_offs + 4, np.uint64)[0] > len(self.data):
            raise ValueError("it ends early")
        return super()._get_field_parts(orig_offs, raw_type)


class _WrittenWhole(np.ndarray[Any, Any]):
    """gguf-py writes with `tofile`, and NumPy's loses the error when the disk fills in the last few kilobytes."""

    def tofile(self, file: Any) -> None:  # type: ignore[override]
        file.write(self.reshape(-1).view(np.uint8).data)


@contextmanager
def reading(path: Path, kind: str, limit: int | None = None) -> Iterator[gguf.GGUFReader]:
    check_gguf_magic(path, kind, limit)
    try:
        yield _BoundedReader(path)
    except FileError:
        raise
    except (ValueError, KeyError, IndexError, TypeError, OverflowError, RecursionError, struct.error) as fault:
        raise FileError(f"{path} is cut short or damaged ({fault}). Download or make it again.") from fault


def read_document(path: Path, kind: str, limit: int) -> Document:
    with reading(path, kind, limit) as reader:
        if "tokenizer.ggml.model" in reader.fields:
            raise FileError(f"{path} is a model, not {kind}.")
        fields = {key: field.contents() for key, field in reader.fields.items()}
        tensors = {
            tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
            for tensor in reader.tensors
        }
        if fields.get(f"{OWN}format", FORMAT) > FORMAT:
            raise FileError(
                f"{path} was written by a newer ggsteer (format {fields[f'{OWN}format']}). Upgrade to read it."
            )
    return Document(str(fields.get("general.architecture", "")), fields, tensors)


def write_document(
    path: Path,
    architecture: str,
    own_fields: Mapping[str, Any],
    tensors: Mapping[str, Array],
    fields: Mapping[str, Any] | None = None,
) -> None:
    writer = gguf.GGUFWriter(None, architecture)
    own = {OWN + key: value for key, value in {"format": FORMAT, **own_fields}.items()}
    for key, value in {**(fields or {}), **own}.items():
        if value is None or value == "":
            continue
        if key == f"{architecture}.layer_count" or key == f"{OWN}format":
            writer.add_uint32(key, value)
        elif type(value) is int:
            writer.add_int64(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    arrays = [np.ascontiguousarray(values, np.float32) for values in tensors.values()]
    for name, values in zip(tensors, arrays, strict=True):
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    write_streaming(path, writer, arrays)


def write_streaming(
    path: Path, writer: gguf.GGUFWriter, tensors: Iterable[Array], check: Callable[[Path], None] | None = None
) -> None:
    """Writes the tensors that `writer` has declared, one at a time. The file appears once `check` accepts it."""
    with replacing(path) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            assert writer.fout is not None
            writer.write_padding(writer.fout[0], writer.fout[0].tell())
            for values in tensors:
                writer.write_tensor_data(np.ascontiguousarray(values).view(_WrittenWhole))
        finally:
            writer.close()
        if check:
            check(partial)
