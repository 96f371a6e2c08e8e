"""llama.cpp's control-vector GGUF. docs/formats.md describes the keys."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from . import Array, FileError
from .files import MIB
from .gguf_file import Document, read_document, write_document

SIZE_LIMIT = 64 * MIB
_BLOCK_ZERO = "direction.0"  # as a tensor, it would make stock llama.cpp reject the whole file


@dataclass
class VectorFile:
    directions: dict[int, Array]
    metadata: dict[str, Any] = field(default_factory=dict)


def read(path: Path) -> VectorFile:
    return from_document(read_document(path, "a control vector", SIZE_LIMIT), path)


def from_document(document: Document, path: Path) -> VectorFile:
    if document.architecture in ("probe", "lens"):
        raise FileError(f"{path} is a {document.architecture}, not a control vector.")
    metadata = document.own_fields
    directions = {}
    for name, values in document.tensors.items():
        match = re.fullmatch(r"direction\.(\d{1,9})", name, re.ASCII)
        if not match:
            raise FileError(f"{path} is not a control vector: it holds {name!r}, in a {document.architecture!r} file.")
        directions[int(match[1])] = values
    if _BLOCK_ZERO in metadata:
        directions[0] = np.asarray(metadata.pop(_BLOCK_ZERO))
    metadata.setdefault("architecture", document.fields.get(f"{document.architecture}.model_hint"))
    if document.fields.get("glp.mode") == "project":
        metadata["operator"] = "remove"
    return VectorFile(directions, metadata)


def write(path: Path, vector: VectorFile) -> None:
    tensors = {f"direction.{block}": values for block, values in sorted(vector.directions.items()) if block > 0}
    own = dict(vector.metadata)
    if 0 in vector.directions:
        own[_BLOCK_ZERO] = vector.directions[0].tolist()
    fields = {
        "controlvector.model_hint": own.pop("architecture", None),
        "controlvector.layer_count": len(tensors),
        "glp.mode": "project" if own.get("operator") == "remove" else None,
    }
    write_document(path, "controlvector", own, tensors, fields)
