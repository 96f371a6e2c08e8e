"""Grids and scatter plots, as files. Tokens and names stay text in them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import jinja2
lazy from matplotlib.figure import Figure
lazy from sklearn.decomposition import PCA

from ggsteer_convert import Array

from ..core.errors import Error
from ..core.extras import require_extra
from ..core.files import check_writable, replacing

IMAGES = (".png", ".svg", ".pdf")
_MOST_DRAWN_COLUMNS = 256
_FULL_SCORE = 2.0
_BLUE, _PAPER, _ORANGE = (74, 144, 217), (250, 250, 250), (240, 130, 40)


@dataclass(frozen=True)
class Grid:
    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: Array  # [rows, columns], from −1 (blue) through 0 to 1 (orange)
    cells: Sequence[Sequence[str]] | None = None  # a text in each
    hints: Sequence[Sequence[str]] | None = None  # in a page, under the pointer


def colours(values: Any) -> Array:
    """[..., 3], from 0 to 255."""
    channels = [np.interp(values, [-1, 0, 1], stops) for stops in zip(_BLUE, _PAPER, _ORANGE, strict=True)]
    return np.stack(channels, -1).astype(np.uint8)


def shade(scores: Any) -> Any:
    """A probe's scores as values for `colours`."""
    return scores / _FULL_SCORE


def visible(token: str) -> str:
    """With line breaks and other unprintable characters spelled out, and spaces too if that is all it holds."""
    token = token if token.strip(" ") else "␣" * len(token)
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in token)


def check_picture(path: Path, page: bool = False) -> None:
    """Before the work starts. With `page`, HTML will do as well."""
    kinds = [*IMAGES, *[".html"] * page]
    if path.suffix.lower() not in kinds:
        raise Error(f"This picture is written as {', '.join(kinds)}, and {path} is none of them.")
    if path.suffix.lower() in IMAGES:
        require_extra("plot", "A picture")
    check_writable(path)


def save_grids(path: Path, *grids: Grid) -> None:
    check_picture(path, page=True)
    if path.suffix.lower() == ".html":
        page = jinja2.Environment(autoescape=True).from_string(Path(__file__).with_name("grid.html").read_text("utf-8"))
        with replacing(path) as partial:
            partial.write_text(page.render(grids=grids, colours=colours, visible=visible), "utf-8")
        return
    columns, rows = sum(len(grid.columns) for grid in grids), max(len(grid.rows) for grid in grids)
    if columns > _MOST_DRAWN_COLUMNS:
        raise Error(f"An image holds {_MOST_DRAWN_COLUMNS} columns, not {columns:,}. Write .html instead.")
    figure = _figure(max(6, 2 * len(grids) + columns * (0.8 if grids[0].cells else 0.22)), 2 + 0.22 * rows)
    for grid, axes in zip(grids, figure.subplots(1, len(grids), squeeze=False)[0], strict=True):
        axes.imshow(colours(grid.values), aspect="auto", interpolation="nearest")
        axes.set_title(visible(grid.title), fontsize=10, parse_math=False)
        turned = 0 if grid.cells else 90
        axes.set_xticks(range(len(grid.columns)), map(visible, grid.columns), rotation=turned, parse_math=False)
        axes.set_yticks(range(len(grid.rows)), map(visible, grid.rows), parse_math=False)
        axes.tick_params(labelsize=8, length=0)
        for row, texts in enumerate(grid.cells or ()):
            for column, text in enumerate(texts):
                axes.text(column, row, visible(text)[:11], ha="center", va="center", fontsize=7, parse_math=False)
    _save(figure, path)


def save_projection(path: Path, title: str, groups: Mapping[str, Array], steps: Sequence[Sequence[str]] = ()) -> None:
    """Each group's [points, width] on the first two principal components of all. With `steps`, as labelled paths."""
    check_picture(path)
    everything = np.concatenate(list(groups.values()))
    if len(everything) < 3:
        raise Error(f"Two principal components need at least three points, not {len(everything)}.")
    plane = PCA(2, random_state=0).fit(everything)
    axes = _figure(8, 6).subplots()
    lines = []
    for index, points in enumerate(map(plane.transform, groups.values())):
        lines += axes.plot(*points.T, marker="o", markersize=4, linewidth=0.8 if steps else 0)
        for point, text in zip(points, steps[index] if steps else (), strict=False):
            axes.annotate(visible(text), point, (3, 3), textcoords="offset points", fontsize=8, parse_math=False)
    _legend(axes, lines, groups)
    first, second = (
        f"component {n}, {share:.0%} of the variance" for n, share in enumerate(plane.explained_variance_ratio_, 1)
    )
    axes.set(title=title, xlabel=first, ylabel=second)
    axes.spines[["top", "right"]].set_visible(False)
    _save(axes.figure, path)


def save_histograms(path: Path, panels: Mapping[str, Mapping[str, Array]]) -> None:
    """A panel for each title, with a histogram of each of its samples."""
    check_picture(path)
    across = min(len(panels), 5)
    down = -(-len(panels) // across)
    figure = _figure(max(6, 2.6 * across), max(3.5, 1.9 * down))
    for place, (title, samples) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place, yticks=[])
        edges = np.histogram_bin_edges(np.concatenate(list(samples.values())), 30)
        bars = [axes.hist(values, edges, density=True, alpha=0.7)[2] for values in samples.values()]
        axes.set_title(visible(title), fontsize=10, parse_math=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
        if place == 1:
            _legend(axes, bars, samples)
    _save(figure, path)


def _legend(axes: Any, marks: list[Any], names: Iterable[str]) -> None:
    for text in axes.legend(marks, [visible(name)[:60] for name in names], frameon=False, fontsize=8).get_texts():
        text.set_parse_math(False)


def _figure(width: float, height: float) -> Any:
    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, path: Path) -> None:
    with replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a token is drawn as a box
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)
