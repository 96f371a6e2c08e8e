"""Describe a vector.

ggsteer info pirate.gguf
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ..vector import Vector, spell_layers
from . import options
from .output import show, show_json


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    options.add_json(parser)


def run(arguments: Namespace) -> None:
    vector = Vector.load(arguments.file)
    facts = asdict(vector.facts)
    norms = [float(np.linalg.norm(values.astype(float))) for values in vector.directions.values()]
    if arguments.json:
        show_json({"width": vector.width, "layers": vector.layers, "norms": norms, **facts})
        return
    usable = vector.facts.usable_range
    lines = {
        "layers": spell_layers(vector.layers),
        "width": vector.width,
        "norms": f"{min(norms):.3g} to {max(norms):.3g}",
        "usable range": f"{usable[0]:.2g} to {usable[1]:.2g}" if usable else "not calibrated",
        **{name.replace("_", " "): value for name, value in facts.items() if name not in ("lowest", "highest")},
    }
    for name, value in lines.items():
        if value is not None:
            show(f"{name:14}{value}")
