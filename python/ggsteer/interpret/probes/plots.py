"""What probes and activations look like."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...backends.interface import Backend
from ...contrast.examples import Example
from ...core.steering import Steer, unit
from ..pictures import Grid, save_grids, save_projection, shade
from .probe import Framing, Probe
from .scanning import Framed, scan_many, summaries


def heat_map(path: Path, model: Backend, probe: Probe, text: Example, steer: Steer = None) -> None:
    """Each token's score at each of the probe's layers."""
    layers = sorted(probe.by_layer, reverse=True)
    scans = scan_many(model, list(map(probe.at, layers)), text, steer)
    scores = np.array([scan.scores for scan in scans])
    rows = [f"{'▸ ' * (layer == probe.layer)}{layer}" for layer in layers]
    hints = [[f"{score:+.2f}" for score in row] for row in scores]
    title = "Probe score by layer and token: orange is present, blue absent"
    save_grids(path, Grid(title, rows, scans[0].tokens, shade(scores), hints=hints))


def trajectories(path: Path, model: Backend, texts: Sequence[str], layer: int, framing: Framing) -> None:
    """The path that each text's tokens take through one layer."""
    points, steps = {}, []
    for text in dict.fromkeys(texts):
        framed = Framed.of(model, framing, text)
        own = slice(max(framed.own.start, 1), framed.own.stop)  # the very first token dwarfs all others
        points[text] = unit(model.trace(framed.tokens, [layer])[own, 0])
        steps.append(model.tokenizer.texts(framed.tokens[own]))
    save_projection(path, f"Tokens at layer {layer}", points, steps)


def clusters(
    path: Path, model: Backend, concepts: Mapping[str, Sequence[Example]], layer: int, framing: Framing
) -> None:
    """A point for each text, in its concept's colour."""
    points = {name: unit(summaries(model, texts, layer, framing, "reply")) for name, texts in concepts.items()}
    save_projection(path, f"Texts at layer {layer}", points)
