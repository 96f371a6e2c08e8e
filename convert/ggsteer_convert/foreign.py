"""Other tools' vectors, with their layer numbers translated; and ours as plain arrays."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from . import Array, FileError, control_vector, pickles
from .control_vector import SIZE_LIMIT, VectorFile
from .files import first_bytes, replacing

EXPORTS = (".safetensors", ".npz")
_MOST_VALUES = SIZE_LIMIT // 4
_METADATA = "ggsteer"
_PERSONA = re.compile(r"_(response_avg|prompt_avg|prompt_last)_diff$")
_LAYER_KEY = re.compile(
    r"(?:(?:model\.)?(?:direction|layer|block|h)s?(?:[._ ]|(?!-)))?(-?\d{1,9})", re.ASCII | re.IGNORECASE
)
_HOOK_KEY = re.compile(r"blocks\.(\d{1,9})\.hook_resid_(pre|post)", re.ASCII)


def read(path: Path, layer: int | None = None, blocks: int | None = None) -> VectorFile:
    """`layer` places a bare direction, or the first row of a stack. `blocks`, the model's count, resolves the rest."""
    start = first_bytes(path, "a vector", SIZE_LIMIT)
    if start.startswith(b"GGUF") or path.suffix.lower() == ".gguf":
        vector = control_vector.read(path)
    else:
        try:
            content, metadata = _load(path, start)
            vector = _interpret(content, path, layer, blocks)
        except FileError as fault:
            raise FileError(f"Cannot use {path}. {fault}") from fault
        except Exception as fault:  # zip, NumPy and safetensors each have many ways to refuse damaged bytes
            raise FileError(f"{path} is damaged, or is not a vector: {fault}.") from fault
        vector.metadata.update(metadata)
    if layer is not None and min(vector.directions, default=layer) != max(layer, 0):
        raise FileError(f"{path} already says which layers it steers, so --layer does not apply.")
    return vector


def export(path: Path, vector: VectorFile) -> None:
    arrays = {f"direction.{block}": values for block, values in vector.directions.items()}
    metadata = json.dumps(vector.metadata)
    with replacing(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, allow_pickle=False, **arrays, **{_METADATA: np.array(metadata)})
        else:
            file.write(save(arrays, {_METADATA: metadata}))


def _load(path: Path, start: bytes) -> tuple[Any, dict[str, Any]]:
    suffix, metadata = path.suffix.lower(), "{}"
    content: Any
    if start.startswith(b"\x93NUMPY"):
        content = np.load(path, mmap_mode="r", allow_pickle=False)  # mapping checks the header against the size
    elif suffix == ".npz":
        pickles.check_archive(path, SIZE_LIMIT)
        with np.load(path, allow_pickle=False) as archive:
            content = dict(archive)
        metadata = str(content.pop(_METADATA, metadata))
    elif suffix == ".safetensors":
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

        with safe_open(path, "np") as file:
            content = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  (not a dict)
            metadata = (file.metadata() or {}).get(_METADATA, metadata)
    elif suffix in (".svec", ".json"):
        content = json.loads(path.read_bytes())
    elif start.startswith((b"PK", b"\x80")) or suffix in (".pkl", ".pickle"):
        content = pickles.load(path, start, SIZE_LIMIT)
    else:
        raise FileError("It is none of .gguf, .pt, .pkl, .npy, .npz, .safetensors and .svec.")
    saved = json.loads(metadata)
    if not isinstance(saved, dict):
        raise FileError("Its description is damaged.")
    return content, saved


def _interpret(content: Any, path: Path, layer: int | None, blocks: int | None) -> VectorFile:
    if isinstance(content, pickles.Record):
        content = vars(content)
    if not isinstance(content, Mapping):
        return VectorFile(_place(_numbers(content), path, layer, blocks))
    if content.get("layer_type", "decoder_block") != "decoder_block":
        raise FileError(f"It steers the {content['layer_type']!r} inside each block, and GGUF only a block's output.")
    metadata = {"architecture": content["model_type"]} if isinstance(content.get("model_type"), str) else {}
    by_layer = content.get("directions", content.get("layer_activations", content))
    if not isinstance(by_layer, Mapping) or not by_layer:
        raise FileError("It holds no directions.")
    found = {key: _block(key, blocks) for key in by_layer}
    if None in found.values():
        if len(by_layer) > 1:
            raise FileError(f"Its entries are not numbered by layer: {', '.join(map(str, list(by_layer)[:8]))}.")
        return _interpret(next(iter(by_layer.values())), path, layer, blocks)
    if len(set(found.values())) < len(found):
        raise FileError("It has two directions for one layer.")
    shift = -1 if "explained_variances" in content else 0  # CAST adds to a block's input
    directions = {block + shift: _numbers(by_layer[key]) for key, block in found.items() if block is not None}
    return VectorFile(_without_embeddings(directions), metadata)


def _block(key: Any, blocks: int | None) -> int | None:
    if hook := _HOOK_KEY.fullmatch(str(key)):
        return int(hook[1]) - (hook[2] == "pre")
    match = _LAYER_KEY.fullmatch(str(key))
    if not match:
        return None
    number = int(match[1])
    if number >= 0:
        return number
    if blocks is None or -number > blocks:
        raise FileError(f"Its layer {number} counts from the end. Give the model that it was made for with -m or -hf.")
    return blocks + number


def _place(values: Array, path: Path, layer: int | None, blocks: int | None) -> dict[int, Array]:
    if values.ndim == 1:
        if layer is None or layer < 0:
            raise FileError(
                "It is one direction and does not say its layer. Give --layer N, the block that it follows, from 0."
            )
        return {layer: values}
    if values.ndim != 2:
        raise FileError(f"Its shape is {list(values.shape)}, neither a direction nor a stack of them.")
    if layer is None and (_PERSONA.search(path.stem) or len(values) - 1 == blocks):
        layer = -1
    elif layer is None:
        raise FileError(
            f"It is a stack of {len(values)} directions and does not say their layers. "
            "Give --layer N, the block that the first follows: 0, or -1 if it is the embeddings'."
        )
    return _without_embeddings(dict(enumerate(values[:1025], layer)))


def _without_embeddings(directions: dict[int, Array]) -> dict[int, Array]:
    """Nothing comes before block 0 that could be steered."""
    return {block: values for block, values in directions.items() if block != -1}


def _numbers(values: Any) -> Array:
    if math.prod(getattr(values, "shape", ())) > _MOST_VALUES:  # a view or a header can claim any size
        raise FileError(f"Its shape is {list(values.shape)}, far beyond a vector's.")
    if hasattr(values, "detach"):
        values = values.detach().float().numpy()
    if isinstance(values, list | tuple) and values and hasattr(values[0], "shape"):
        values = [_numbers(row) for row in values[:1025]]
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
        raise FileError(f"It holds {type(values).__name__} data, not numbers.")
    with np.errstate(over="ignore"):
        return array.astype(np.float32).squeeze()
