"""A data set's records: finding their columns, reading cells as texts or chats, and saying what was read as what."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from ..core.errors import Error, warn
from ..core.progress import note
from ..core.prompts import conversation
from .delimited import column_key
from .examples import Example

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "user": "user", "assistant": "assistant", "system": "system"}
_SPELLED_CHAT = re.compile(r"""\s*\[?\s*\{\s*['"](role|content|from|value)['"]\s*:.*\}\s*\]?\s*""", re.DOTALL)
_PROSE_WORDS = 3  # on average; a column with fewer holds names or categories


class Rows:
    def __init__(self, rows: Sequence[Any]) -> None:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise Error(f"Row {number} is not a record with named fields: {row!r:.60}.")
        keys = {name: column_key(name) for name in dict.fromkeys(name for row in rows for name in row)}
        self._names = {key: name for name, key in keys.items()}
        self._rows = [{keys[name]: value for name, value in row.items()} for row in rows]
        self._roles: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def find(self, chosen: str | None, usual: Sequence[str]) -> str | None:
        """The chosen column, or else the first of the usual ones that has not been taken."""
        if chosen and column_key(chosen) not in self._names:
            self.missing(f"a column {chosen!r}")
        free = (name for name in usual if name in self._names and name not in self._roles)
        return column_key(chosen) if chosen else next(free, None)

    def missing(self, expected: str, options: str = "") -> NoReturn:
        found = ", ".join(repr(name)[:40] for name in list(self._names.values())[:30])
        is_data = any(
            len(str(name).split()) > _PROSE_WORDS or str(name).endswith((".", "?", "!"))
            for name in self._names.values()
        )
        header = " If that is the first row of data, the file needs a header above it." * is_data
        raise Error(f"Expected {expected}, and found {found}.{header}" + (options and f" Choose with {options}."))

    def take(self, name: str, role: str) -> list[Any]:
        self._roles[name] = role
        return [row.get(name) for row in self._rows]

    def examples(self, name: str, role: str, may_be_empty: bool = False) -> list[Any]:
        """Texts or chats; None for an empty cell, if it `may_be_empty`."""
        return [
            None if may_be_empty and _is_empty(value) else example(value, f"{self._names[name]!r} of row {number}")
            for number, value in enumerate(self.take(name, role), 1)
        ]

    def report(self, source: object, were_chosen: bool) -> None:
        """Unless the user chose the columns, leaving out one that holds prose is worth a warning."""
        left = [name for name in self._names if name not in self._roles]
        read = ", ".join(f"{self._names[name]!r} as {role}" for name, role in self._roles.items())
        line = f"{source}: read {read}" + (f"; left out {self._spelled(left)}." if left else ".")
        if not were_chosen and (prose := list(filter(self._holds_prose, left))):
            warn(f"{line} If {self._spelled(prose)} belongs in the text, name it with --question-column or the like.")
        else:
            note(line)

    def _spelled(self, names: Sequence[str]) -> str:
        return ", ".join(repr(self._names[name])[:40] for name in names[:30])

    def _holds_prose(self, name: str) -> bool:
        cells = [cell for row in self._rows[:1000] if isinstance(cell := row.get(name), str) and cell.strip()]
        return sum(len(cell.split()) for cell in cells) >= _PROSE_WORDS * len(cells) > 0


def example(value: Any, place: str) -> Example:
    if isinstance(value, str) and _SPELLED_CHAT.fullmatch(value):
        value = _unspelled(value)
    if isinstance(value, list | Mapping):
        try:
            return conversation(
                [message for entry in (value if isinstance(value, list) else [value]) for message in _messages(entry)]
            )
        except Error as fault:
            raise Error(f"{place}: {fault}") from fault
    if _is_empty(value):
        raise Error(f"{place} is empty or missing.")
    if not isinstance(value, str):
        raise Error(f"{place} is not text: {value!r:.60}.")
    return value


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and value.strip() in ("", "[]"))


def _unspelled(cell: str) -> Any:
    """A chat as a table's cell holds it: in JSON, or as Python or NumPy print it."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(re.sub(r"\}\n +\{", "}, {", cell.strip()))
    return cell


def _messages(entry: Any) -> list[Any]:
    """ShareGPT's turn, or a question with its answer as in Alpaca's history, in the usual form."""
    if isinstance(entry, Mapping) and str(entry.get("from")) in _SHAREGPT_ROLES:
        return [{"role": _SHAREGPT_ROLES[entry["from"]], "content": entry.get("value")}]
    if isinstance(entry, list) and len(entry) == 2:
        return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), entry, strict=True)]
    return [entry]
