"""Grids and scatter plots, as files and in notebooks. Tokens and names stay text in them."""

import io
import os
import textwrap
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import jinja2
lazy from matplotlib.figure import Figure
lazy from sklearn.decomposition import PCA

from ggsteer_convert import Array
from ggsteer_convert.files import user_path

from ..core.errors import Error
from ..core.extras import require_extra
from ..core.files import check_writable, replacing

IMAGES = (".png", ".svg", ".pdf")
_MOST_DRAWN_COLUMNS = 256
_PROSE_LINES = 4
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
    across: str = ""  # what the columns are
    down: str = ""
    is_prose: bool = False  # its cells are long, and wrap


class Drawn(ABC):
    """A result that plots itself, and that a notebook shows as a table of colours."""

    @abstractmethod
    def as_grid(self) -> Grid: ...

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure | None:
        """Gives a matplotlib figure; or with a `path`, writes that .png, .svg, .pdf or .html file."""
        if path is None:
            return grids_figure(self.as_grid())
        save_grids(user_path(path), self.as_grid())
        return None

    def _repr_html_(self) -> str:
        return _html(self.as_grid(), is_page=False)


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
        with replacing(path) as partial:
            partial.write_text(_html(*grids, is_page=True), "utf-8")
    else:
        _save(grids_figure(*grids), path)


def _html(*grids: Grid, is_page: bool) -> str:
    page = jinja2.Environment(autoescape=True).from_string(Path(__file__).with_name("grid.html").read_text("utf-8"))
    return page.render(grids=grids, colours=colours, visible=visible, is_page=is_page)


def grids_figure(*grids: Grid) -> Figure:
    columns, rows = sum(len(grid.columns) for grid in grids), max(len(grid.rows) for grid in grids)
    if columns > _MOST_DRAWN_COLUMNS:
        raise Error(f"An image holds {_MOST_DRAWN_COLUMNS} columns, not {columns:,}. Write .html instead.")
    if grids[0].is_prose:
        figure = new_figure(9, 1 + 0.16 * (_PROSE_LINES + 1) * rows)
    else:
        figure = new_figure(max(6, 2 * len(grids) + columns * (0.8 if grids[0].cells else 0.22)), 2 + 0.22 * rows)
    for grid, axes in zip(grids, figure.subplots(1, len(grids), squeeze=False)[0], strict=True):
        axes.imshow(colours(grid.values), aspect="auto", interpolation="nearest")
        axes.set_title(visible(grid.title), fontsize=10, parse_math=False)
        turned = 0 if grid.cells else 90
        axes.set_xticks(range(len(grid.columns)), map(visible, grid.columns), rotation=turned, parse_math=False)
        axes.set_yticks(range(len(grid.rows)), map(visible, grid.rows), parse_math=False)
        axes.tick_params(labelsize=8, length=0)
        axes.set(xlabel=grid.across, ylabel=grid.down)
        for row, texts in enumerate(grid.cells or ()):
            for column, text in enumerate(texts):
                shown = _wrapped(text) if grid.is_prose else visible(text)[:11]
                axes.text(column, row, shown, ha="center", va="center", fontsize=7, parse_math=False)
    return figure


def _wrapped(text: str) -> str:
    return textwrap.fill(visible(" ".join(text.split())), 140, max_lines=_PROSE_LINES, placeholder=" …")


def save_projection(path: Path, title: str, groups: Mapping[str, Array], steps: Sequence[Sequence[str]] = ()) -> None:
    """Each group's [points, width] on the first two principal components of all. With `steps`, as labelled paths."""
    check_picture(path)
    everything = np.concatenate(list(groups.values()))
    if len(everything) < 3:
        raise Error(f"Two principal components need at least three points, not {len(everything)}.")
    plane = PCA(2, random_state=0).fit(everything)
    axes = new_figure(8, 6).subplots()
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
    figure = new_figure(max(6, 2.6 * across), max(3.5, 1.9 * down))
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


def new_figure(width: float, height: float) -> Any:
    """Made without pyplot, which would keep it for good, and so it has to tell a notebook how to show it."""
    require_extra("plot", "A picture")
    figure: Any = Figure(figsize=(width, height), layout="constrained")
    figure._repr_png_ = lambda: _image(figure, "png")
    return figure


def _image(figure: Any, kind: str) -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a token is drawn as a box
        figure.savefig(image := io.BytesIO(), format=kind, dpi=110)
    return image.getvalue()


def _save(figure: Any, path: Path) -> None:
    with replacing(path) as partial:
        partial.write_bytes(_image(figure, path.suffix[1:].lower()))
