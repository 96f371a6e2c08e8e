"""Tables of comma- or tab-separated text, with a title above the header, empty rows and the like."""

import csv
import io
import re
from collections import Counter
from collections.abc import Set
from typing import Any

lazy import pandas as pd

from ..core.errors import Error

SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # rows
_MOST_COLUMNS = 1024
_SPARE_COLUMNS = 16  # past the header's, where spreadsheets leave empty cells


def column_key(name: object) -> str:
    return "_".join(str(name).casefold().replace("-", " ").replace("_", " ").split())


def records(text: str, expected: Set[str]) -> list[dict[str, str]]:
    """The header is the row with the most `expected` names. Cells keep their spaces, which are tokens too."""
    separator, start, header = find_header(text, expected)
    repeated = [name for name, count in Counter(map(column_key, header)).items() if name and count > 1]
    if repeated:
        raise Error(f"It has two columns named {repeated[0]!r}.")
    is_spaced = any(name.startswith(" ") for name in header[1:])  # as in "text, label"
    names = [name.strip() for name in header]
    options = {"quoting": _quoting(text, separator, is_spaced), "skipinitialspace": is_spaced}
    too_wide = f"more cells than columns. Quote any {separator!r} in a text."
    try:
        rows = _cells(text, separator, len(header) + _SPARE_COLUMNS, skiprows=start + 1, **options)
    except pd.errors.ParserError as fault:
        line = re.search(r"line (\d+)", str(fault))
        raise Error(f"On line {line[1]}: {too_wide}" if line else f"It is not a table: {fault}") from fault
    found = []
    for line_number, cells in enumerate(rows, start + 2):
        if "".join(cells[len(header) :]).strip():
            raise Error(f"On line {line_number}: {too_wide}")
        if "".join(cells).strip() and [cell.strip() for cell in cells[: len(names)]] != names:
            found.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
    return found


def find_header(text: str, expected: Set[str]) -> tuple[str, int, list[str]]:
    """The separator, the row and its cells: those with the most expected names or else the most cells; the earliest."""
    lines = text[: 2**20].split("\n")[:_HEADER_WITHIN]
    candidates = []
    for separator in SEPARATORS:
        for index, line in enumerate(lines):
            cells = [re.sub(r'^( ?) *"(.*)"\s*$', r"\1\2", cell) for cell in _split(line, separator)]
            names = set(map(column_key, cells)) - {""}
            candidates.append(
                ((len(names & expected), min(len(names), 2), bool(names), -index), separator, index, cells)
            )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _split(line: str, separator: str) -> list[str]:
    """At separators outside quotation marks. pandas would take milliseconds for each of the lines to be tried."""
    edge = re.escape(separator)
    return re.findall(rf'{edge}( *"(?:[^"]|"")*+" *(?={edge}|$)|[^{edge}]*)', separator + line)[:_MOST_COLUMNS]


def _cells(text: str, separator: str, width: int, **options: Any) -> list[list[str]]:
    table = pd.read_csv(
        io.StringIO(text),
        sep=separator,
        names=range(width),
        index_col=False,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        **options,
    )
    return table.to_numpy().tolist()


def _quoting(text: str, separator: str, is_spaced: bool) -> int:
    """Many programs write tab-separated text with no quoting at all, so that a cell may just begin with a quote."""
    edge = re.escape(separator)
    quoted = re.compile(rf'(?:^|(?<={edge})){" *" * is_spaced}"((?:[^"]++|"")*+)("(?= *(?:{edge}|$)))?', re.MULTILINE)
    for cell in quoted.finditer(text):
        swallows_rows = separator == "\t" and "\t" in cell[1] and "\n" in cell[1]
        if cell[2] and not swallows_rows:
            continue
        if separator == "\t" and not cell[2]:
            return csv.QUOTE_NONE
        line = text.count("\n", 0, cell.start()) + 1
        fault = "runs over several rows" if cell[2] else "is not closed at the end of its cell"
        raise Error(f"On line {line}: a quotation mark {fault}. Quote the whole cell, and double those inside it.")
    return csv.QUOTE_MINIMAL
