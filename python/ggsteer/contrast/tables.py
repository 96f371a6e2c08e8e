"""Reading the files that people keep examples in, as a list of rows."""

import json
import re
from collections.abc import Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy import pyarrow as pa
lazy from pyarrow import ipc, parquet

from ggsteer_convert.files import MIB

from ..core.errors import Error
from ..core.files import first_bytes
from . import delimited
from .delimited import SEPARATORS, column_key

SIZE_LIMIT = 512 * MIB
_MOST_ROWS = 2_000_000
_ESCAPE = re.compile(r"""\\([nrt'"\\])""")  # as llama-cvector-generator reads them
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}
_JSON = (".json", ".jsonl", ".ndjson")
_COLUMNAR = (".parquet", ".arrow", ".feather")


def read(path: Path, expected: Sequence[str]) -> Any:
    """What a JSON file holds, or a list with an entry for each row. `expected` column names mark a table's header."""
    suffix, names = path.suffix.lower(), set(map(column_key, expected))
    if suffix in _COLUMNAR:
        return _columnar(path)
    if suffix in (".xlsx", ".xls", ".ods", ".pkl", ".gz", ".zip"):
        raise Error(f"A data set is JSON, CSV, TSV, Parquet, Arrow or lines of text, and {path} is none of them.")
    text = read_text(path)
    if suffix not in (*_JSON, ".csv", ".tsv", ".txt"):
        suffix = _suffix_for(text, names)
    try:
        if suffix in (".csv", ".tsv"):
            return delimited.records(text, names)
        if suffix in _JSON:
            return _json(text, by_line=suffix != ".json" and not re.match(r"\s*\[ *\n", text))
    except Error as fault:
        raise Error(f"{path}: {fault}") from fault
    lines = filter(str.strip, text.split("\n"))
    return [_ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), line) for line in lines]


def is_json_or_columnar(path: Path) -> bool:
    return path.suffix.lower() in (*_JSON, *_COLUMNAR)


def words_by_line(path: Path) -> list[list[str]]:
    """Of the lines that have any. Spaces separate them only if most lines have no other separator."""
    text = re.sub(r"\Asep=.\n", "", read_text(path).replace('"', ""))  # Excel's hint
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    is_table = 2 * sum(not set(line).isdisjoint(SEPARATORS) for line in lines) > len(lines)
    rows = (re.split(f"[{SEPARATORS}{'' if is_table else ' '}]", line) for line in lines)
    return [words for row in rows if (words := list(filter(None, map(str.strip, row))))]


def read_text(path: Path, kind: str = "a data set") -> str:
    if not (path.is_fifo() or path.is_char_device()):  # which can be read only once
        first_bytes(path, kind, SIZE_LIMIT)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(SIZE_LIMIT + 1)
    except UnicodeDecodeError as fault:
        raise Error(f"{path} is not UTF-8 text ({fault.reason}). Save it as UTF-8.") from fault
    if "\0" in text:
        raise Error(f"{path} holds NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    if len(text) > SIZE_LIMIT:
        raise Error(f"{path} is too long: {kind} may be {SIZE_LIMIT // MIB} MiB at most.")
    return text


def _suffix_for(text: str, expected: Set[str]) -> str:
    """For a pipe, or a file whose name does not tell."""
    if re.match(r'\s*(\[\s*["\[{]|\{\s*")', text):
        return ".json"
    header = delimited.find_header(text, expected)[2]
    return ".csv" if len(expected & set(map(column_key, header))) > 1 else ".txt"


def _json(text: str, by_line: bool) -> Any:
    """`datasets` writes a record on each line into files named .json too."""
    lines = [(number, line) for number, line in enumerate(text.split("\n")) if line.strip()]
    if not by_line:
        with suppress(IndexError, ValueError, RecursionError):
            first = json.loads(lines[0][1])
            is_record = isinstance(first, dict) and any(isinstance(cell, str) for cell in first.values())
            by_line = len(lines) > 1 or (
                is_record and not any(isinstance(cell, list | dict) for cell in first.values())
            )
    return [_value(line, number) for number, line in lines] if by_line else _value(text, 0)


def _value(text: str, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as fault:
        raise Error(f"On line {lines_before + fault.lineno}: not valid JSON ({fault.msg}).") from fault
    except (RecursionError, ValueError) as fault:
        raise Error(f"It is not usable JSON: {fault}.") from fault


def _columnar(path: Path) -> list[dict[str, Any]]:
    start = first_bytes(path, "a data set", SIZE_LIMIT)
    rows: list[dict[str, Any]] = []
    size = 0
    try:
        with pa.memory_map(str(path)) as file:
            if path.suffix.lower() == ".parquet":
                batches = parquet.ParquetFile(file).iter_batches(256)
            elif start.startswith(b"ARROW1"):
                reader = ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:  # as `datasets` saves to disk
                batches = ipc.open_stream(file)
            for batch in batches:
                size += batch.nbytes
                if size > SIZE_LIMIT or len(rows) + len(batch) > _MOST_ROWS:
                    raise Error(f"{path} unpacks to over {SIZE_LIMIT // MIB} MiB or {_MOST_ROWS:,} rows. Take a part.")
                rows += batch.to_pylist()
    except (pa.ArrowException, OSError) as fault:
        raise Error(f"{path} is not a readable {path.suffix} file: {fault}") from fault
    return rows
