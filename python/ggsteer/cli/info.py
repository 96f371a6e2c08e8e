"""Describe a vector, a probe, a lens or an adapter.

ggsteer info pirate.gguf
ggsteer info anger
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ggsteer_convert.files import BAKED, MIB, gguf_kind
lazy from ggsteer_convert.gguf_file import reading

from ..core.errors import Error
from ..core.files import file_errors
from ..core.vector import Vector, spell_layers
from ..library import recipes
from ..library.lookup import dials_named
from ..store.hub import DEFAULT_MODEL
from .output import add_json, show, show_json
lazy from ..interpret.probes.probe import Probe
lazy from .probe import describe


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a file, or the name of your own dial or of one from the library")
    add_json(parser)


@file_errors()
def run(arguments: Namespace) -> None:
    if not arguments.file.exists():
        name = str(arguments.file).casefold()
        if len(dials := dials_named(name)) > 1:
            raise Error(f"Several models have a dial {name!r}. Give one of {', '.join(map(str, dials))}.")
        arguments.file = dials[0] if dials else _bundled(name) or arguments.file
    kind = gguf_kind(arguments.file)
    if kind in ("model", BAKED) and arguments.file.stat().st_size > 64 * MIB:  # a smaller one is told by its contents
        raise Error(f"{arguments.file} is a {'baked ' * (kind == BAKED)}model, not a vector, probe, lens or adapter.")
    if kind == "probe":
        describe(Probe.load(arguments.file), arguments.json)
    elif kind in ("lens", "adapter"):
        with reading(arguments.file, f"a {kind}") as file:
            own = {key[8:]: field.contents() for key, field in file.fields.items() if key.startswith("ggsteer.")}
            metadata = {"kind": kind, "tensors": len(file.tensors), **own}
        (show_json if arguments.json else _show_lines)(metadata)
    else:
        _describe_vector(Vector.load(arguments.file), arguments)


def _bundled(name: str) -> Path | None:
    files = recipes.folder().glob(f"**/{DEFAULT_MODEL.partition('/')[2]}/*.gguf")
    return min((file for file in files if file.stem == name), default=None)  # a vector comes before a probe


def _describe_vector(vector: Vector, arguments: Namespace) -> None:
    metadata = asdict(vector.metadata)
    norms = [float(np.linalg.norm(values.astype(float))) for values in vector.directions.values()]
    if arguments.json:
        show_json({"width": vector.width, "layers": vector.layers, "norms": norms, **metadata})
        return
    usable = vector.metadata.usable_range
    lines = {
        "layers": spell_layers(vector.layers),
        "width": vector.width,
        "norms": f"{min(norms):.3g} to {max(norms):.3g}",
        "usable range": f"{usable[0]:.2g} to {usable[1]:.2g}"
        if usable
        else "none: not calibrated, or no strength was usable",
        **{name.replace("_", " "): value for name, value in metadata.items() if name not in ("lowest", "highest")},
    }
    _show_lines(lines)


def _show_lines(lines: dict[str, Any]) -> None:
    for name, value in lines.items():
        if value is not None:
            show(f"{name:14}{value}")
