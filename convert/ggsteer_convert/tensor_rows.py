"""Rows of the tensors in a .safetensors or .npz file, without holding the rest in memory."""

import json
import math
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from . import Array, FileError
from .files import first_bytes

_BLOCK_VALUES = 2**24


class TensorRows:
    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self._is_archive = first_bytes(path, kind).startswith(b"PK")
        self.shapes: dict[str, tuple[int, ...]]
        with self._opened() as file:
            if self._is_archive:
                self.shapes = {name.removesuffix(".npy"): _header(file.open(name))[0] for name in file.namelist()}
            else:
                self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
                if any(file.get_slice(name).get_dtype() == "BF16" for name in self.shapes):
                    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which can take a second)

    def whole(self, name: str) -> Array:
        return np.concatenate([rows for _, rows in self.blocks(name)])

    def blocks(self, name: str) -> Iterator[tuple[slice, Array]]:
        """All rows in float32, some at a time."""
        count, *rest = self.shapes[name]
        step = max(1, _BLOCK_VALUES // math.prod(rest))
        spans = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        return zip(spans, self._read(name, spans), strict=True)

    def rows(self, name: str, wanted: list[int]) -> Array:
        distinct, places = np.unique(wanted, return_inverse=True)
        return np.concatenate(list(self._read(name, [slice(row, row + 1) for row in distinct.tolist()])))[places]

    def _read(self, name: str, spans: list[slice]) -> Iterator[Array]:
        if not self._is_archive:
            for span in spans:
                with self._opened() as file:  # for each span, so that mapped pages do not pile up
                    rows = file.get_slice(name)[span]
                yield rows.astype(np.float32, copy=False)
            return
        with self._opened() as file, file.open(f"{name}.npy") as member:
            shape, in_columns, dtype = _header(member)
            start, row_bytes = member.tell(), math.prod(shape[1:]) * dtype.itemsize
            whole = np.frombuffer(member.read(), dtype).reshape(shape, order="F") if in_columns else None
            for span in spans:
                if whole is not None:
                    yield whole[span].astype(np.float32)
                    continue
                member.seek(start + span.start * row_bytes)
                rows = np.frombuffer(member.read((span.stop - span.start) * row_bytes), dtype)
                yield rows.reshape(span.stop - span.start, *shape[1:]).astype(np.float32, copy=False)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with zipfile.ZipFile(self.path) if self._is_archive else safe_open(self.path, "np") as file:
                yield file
        except (SafetensorError, zipfile.BadZipFile, ValueError, EOFError, KeyError) as fault:
            raise FileError(f"{self.path} is cut short or damaged ({fault}). Download it again.") from fault


class RowWriter(AbstractContextManager["RowWriter"]):
    """A .safetensors file whose float32 tensors are filled in any order. The library can only write them whole."""

    def __init__(
        self,
        path: Path,
        integers: Mapping[str, Array],
        shapes: Mapping[str, tuple[int, ...]],
        metadata: Mapping[str, str],
    ) -> None:
        header: dict[str, Any] = {"__metadata__": dict(metadata)}
        size = 0
        for name, shape in {**{name: values.shape for name, values in integers.items()}, **shapes}.items():
            kind, end = (
                ("I64", size + 8 * math.prod(shape)) if name in integers else ("F32", size + 4 * math.prod(shape))
            )
            header[name], size = {"dtype": kind, "shape": shape, "data_offsets": [size, end]}, end
        if size > (free := shutil.disk_usage(path).free):
            raise FileError(f"The file would take {size / 2**30:,.1f} GiB, and its disk has {free / 2**30:,.1f} free.")
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._header, self._start = header, 8 + len(text)
        self._file = path.open("wb")
        self._file.write(len(text).to_bytes(8, "little") + text)
        for values in integers.values():
            self._file.write(values.astype("<i8").tobytes())

    def write(self, name: str, first_row: int, rows: Array) -> None:
        self._file.seek(self._start + self._header[name]["data_offsets"][0] + first_row * 4 * rows[0].size)
        self._file.write(np.ascontiguousarray(rows, "<f4").data)

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_old = np.lib.format.read_magic(member) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0)(member)
