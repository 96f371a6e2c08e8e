"""The activations of every token of many texts, written to a file as they are computed."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
lazy import torch

from ggsteer_convert import Array
from ggsteer_convert.files import user_path
from ggsteer_convert.tensor_rows import RowWriter

from ..backends.capture import Capture, Reads
from ..backends.interface import Backend
from ..core import progress
from ..core.errors import Error
from ..core.files import check_spares_models, replacing
from ..core.prompts import Prompt, Tokens, are_tokens
from ..core.sites import Site
from ..core.steering import Steer

_TOKENS_AT_ONCE = 2048

type _Write = Callable[[str, int, Array], None]  # a tensor's name, its first row, and the rows


def save_activations(
    model: Backend,
    texts: Iterable[Prompt | Tokens],
    path: str | os.PathLike[str],
    layers: Iterable[int] | None = None,
    *,
    kind: str = "residual",
    steer: Steer = None,
) -> None:
    """Writes a .safetensors file with the activations of each token of each text, conversation or list of token ids.

    It has a tensor "KIND.N" for each of `layers`, with a row for each token, and "tokens" with their ids. The rows of
    text `i` go from `offsets[i]` to `offsets[i + 1]`. A `kind` other than "residual" is a `Site`'s.
    """
    if isinstance(texts, str):
        raise Error("`save_activations` takes a list of texts, not one text.")
    if (file := user_path(path)).suffix.lower() != ".safetensors":
        raise Error(f"Activations are written as .safetensors, and {file} is not that.")
    check_spares_models(file)
    sites = [Site(kind, layer) for layer in sorted(set(model.info.layers(layers)))]  # type: ignore[arg-type]
    encoded = [_encoded(model, text, number) for number, text in enumerate(texts, 1)]
    if not encoded:
        raise Error("There are no texts to read.")
    offsets = np.array([0, *accumulate(map(len, encoded))])
    rows = _Residuals(model, sites, steer) if kind == "residual" else _Inner(model, sites, steer)
    shapes = {_name(site): (int(offsets[-1]), *shape) for site, shape in zip(sites, rows.shapes, strict=True)}
    index = {"offsets": offsets, "tokens": np.concatenate(encoded)}
    metadata = {"model": model.info.name, "quantization": model.weights.quantization}
    with (
        replacing(file) as partial,
        RowWriter(partial, index, shapes, metadata) as writer,
        progress.stage("Reading", int(offsets[-1])) as advance,
    ):
        for start, stop in _chunks(offsets):
            rows.read([each.tolist() for each in encoded[start:stop]], int(offsets[start]), writer.write)
            advance(int(offsets[stop] - offsets[start]))


def _name(site: Site) -> str:
    return f"{site.kind}.{site.layer}"


def _encoded(model: Backend, text: Prompt | Tokens, number: int) -> Array:
    tokenizer = model.tokenizer
    tokens = tokenizer.encode(text if are_tokens(text) else tokenizer.as_prompt(text))
    if not 0 < len(tokens) <= model.context_length:
        raise Error(
            f"The model reads 1 to {model.context_length:,} tokens (see -c), and text {number} has {len(tokens):,}."
        )
    return np.array(tokens, np.int32)


def _chunks(offsets: Array) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(offsets) - 1:
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + _TOKENS_AT_ONCE, "right")) - 1)
        yield start, stop
        start = stop


class _Residuals:
    """From llama.cpp itself."""

    def __init__(self, model: Backend, sites: list[Site], steer: Steer) -> None:
        self._model, self._sites, self._steer = model, sites, steer
        self.shapes: list[tuple[int, ...]] = [(model.info.width,)] * len(sites)

    def read(self, texts: Sequence[Tokens], first_row: int, write: _Write) -> None:
        def receive(rows: Array, hidden: Array) -> None:
            starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
            for start, run in zip(starts, np.split(hidden, starts[1:]), strict=True):
                for site, values in zip(self._sites, run.swapaxes(0, 1), strict=True):
                    write(_name(site), first_row + int(rows[start]), values)

        reads = Reads.spans(0, list(map(len, texts)), 0).apart()
        self._model.run_capture(Capture(texts, reads, [site.layer for site in self._sites], self._steer), receive)


class _Inner:
    """From its graph, replayed in PyTorch."""

    def __init__(self, model: Backend, sites: list[Site], steer: Steer) -> None:
        if steer:
            raise Error("Only the residual stream is saved under steering. `forward.read` takes `add` for the others.")
        self._forward, self._sites = model.differentiable(), sites
        self.shapes: list[tuple[int, ...]] = [tuple(each.shape[1:]) for each in self._forward.read([0], sites)]

    def read(self, texts: Sequence[Tokens], first_row: int, write: _Write) -> None:
        for text in texts:
            with torch.no_grad():
                for site, values in zip(self._sites, self._forward.read(text, self._sites), strict=True):
                    write(_name(site), first_row, values.cpu().numpy())
            first_row += len(text)
