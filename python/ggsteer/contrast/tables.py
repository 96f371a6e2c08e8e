"""Reading the files that people keep examples in, as a list of rows."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ggsteer_convert.files import MIB, first_bytes

from ..errors import Error

SIZE_LIMIT = 512 * MIB
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20
_ESCAPE = re.compile(r"""\\([nrt'"\\])""")  # as llama-cvector-generator reads them
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}


def column_key(name: object) -> str:
    return "_".join(str(name).casefold().replace("-", " ").replace("_", " ").split())


def read(path: Path, expected: Sequence[str]) -> Any:
    """What a JSON file holds, or a list with an entry for each line. `expected` column names mark a table's header."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _table(path, text, set(map(column_key, expected)))
    if suffix == ".json":
        return _json(path, text, 0)
    lines = [(number, line) for number, line in enumerate(text.split("\n")) if line.strip()]
    if suffix in (".jsonl", ".ndjson"):
        return [_json(path, line, number) for number, line in lines]
    if suffix == ".txt":
        return [_ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), line) for _, line in lines]
    raise Error(f"A data set is a .json, .jsonl, .csv, .tsv or .txt file, and {path} is none of them.")


def words_by_line(path: Path) -> list[list[str]]:
    """Of the lines that have any. Spaces separate them only if most lines have no other separator."""
    lines = [line.strip() for line in read_text(path).replace('"', "").split("\n") if line.strip()]
    is_table = 2 * sum(not set(line).isdisjoint(_SEPARATORS) for line in lines) > len(lines)
    rows = (re.split(f"[{_SEPARATORS}{'' if is_table else ' '}]", line) for line in lines)
    return [words for row in rows if (words := list(filter(None, map(str.strip, row))))]


def read_text(path: Path, kind: str = "a data set") -> str:
    first_bytes(path, kind, SIZE_LIMIT)
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as fault:
        raise Error(f"{path} is not UTF-8 text (byte {fault.start}). Save it as UTF-8.") from fault
    if "\0" in text:
        raise Error(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    return text


def _json(path: Path, text: str, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as fault:
        hint = " If it has a record on each line, name it .jsonl." if fault.msg == "Extra data" else ""
        raise Error(f"{path}, line {lines_before + fault.lineno}: not valid JSON ({fault.msg}).{hint}") from fault
    except (RecursionError, ValueError) as fault:
        raise Error(f"{path} is not usable JSON: {fault}.") from fault


def _table(path: Path, text: str, expected: set[str]) -> list[dict[str, str]]:
    separator, start = _find_header(text, expected)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    header: list[str] = []
    rows = []
    try:
        for index, cells in enumerate(reader):
            if index == start:
                header = [cell.strip() for cell in cells]
                repeated = [name for name, count in Counter(map(column_key, header)).items() if name and count > 1]
                if repeated:
                    raise Error(f"{path} has two columns named {repeated[0]!r}.")
            elif index > start and any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                if any(map(str.strip, cells[len(header) :])):
                    raise Error(
                        f"{path}, line {reader.line_num}: more cells than columns. Quote any {separator!r} in a text."
                    )
                if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise Error(f"{path}, line {reader.line_num}: a quotation mark runs over several rows. Double it.")
                rows.append({name: cell.strip() for name, cell in zip(header, cells, strict=False) if name})
    except csv.Error as fault:
        raise Error(f"{path}, line {reader.line_num}: {fault}.") from fault
    return rows


def _find_header(text: str, expected: set[str]) -> tuple[str, int]:
    """The separator and the row that give the most expected names or, failing that, the most cells; the earliest."""
    candidates = []
    for separator in _SEPARATORS:
        rows = csv.reader(io.StringIO(text[: 2**16]), delimiter=separator, skipinitialspace=True)
        for index, cells in zip(range(_HEADER_WITHIN), rows, strict=False):
            names = set(map(column_key, cells)) - {""}
            candidates.append(((len(names & expected), min(len(names), 2), bool(names), -index), separator, index))
    _, separator, index = max(candidates, key=lambda candidate: candidate[0], default=(0, ",", 0))
    return separator, index
