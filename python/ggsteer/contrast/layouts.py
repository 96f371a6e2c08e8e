"""The ways in which programs lay a data set out in JSON, brought to one: a list with an entry for each row."""

from collections.abc import Mapping
from typing import Any

from ..core.errors import Error
from ..core.progress import note
from .delimited import column_key

_FOR_EVERY_ROW = ("system", "system_prompt", "question", "prompt", "instruction")
_HELD_OUT = ("test", "validation", "valid", "dev", "eval")


def train_and_test(content: Any) -> tuple[Any, Any]:
    """The second is None unless the file has splits."""
    parts = _by_key(content)
    if not isinstance(parts.get("train"), list | Mapping):
        return content, None
    held = next((name for name in _HELD_OUT if parts.get(name)), "")
    unused = "".join(f" {name!r} is not used." for name in parts if name not in ("train", held))
    note("Training on the split 'train'" + (f", with {held!r} held out." if held else ".") + unused)
    return parts["train"], parts.get(held)


def as_rows(content: Any) -> Any:
    """What it cannot bring to a list, such as lists of unequal lengths, comes back as it is."""
    parts = _by_key(content)
    if not parts:
        return content
    lists = {name: value for name, value in content.items() if isinstance(value, list)}
    for names in ("columns", "classes"):  # pandas' orient="split", and jukofyork's control-vectors
        if isinstance(parts.get(names), list) and isinstance(parts.get("data"), list):
            return _named(parts[names], parts["data"], are_sides=names == "classes")
    if isinstance(parts.get("instruction"), list) and isinstance(parts.get("questions"), list):
        return _over_questions(parts["instruction"], parts["questions"])
    if all(isinstance(value, Mapping) for value in parts.values()):
        return _indexed(content)
    shared = {
        name: value for name, value in content.items() if column_key(name) in _FOR_EVERY_ROW and isinstance(value, str)
    }
    if len(lists) == 1:  # {"data": [...]} and the like
        return [shared | row if isinstance(row, dict) else row for row in next(iter(lists.values()))]
    if len({len(column) for column in lists.values()}) == 1:
        return [shared | dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    return content


def _by_key(content: Any) -> dict[str, Any]:
    return {column_key(name): value for name, value in content.items()} if isinstance(content, Mapping) else {}


def _named(names: list[Any], rows: list[Any], are_sides: bool) -> list[dict[str, Any]]:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise Error(f"Row {number} is not a list of {len(names)}, one for each of {names!r:.80}.")
    return [(Classes if are_sides else dict)(zip(map(str, names), row, strict=True)) for row in rows]


class Classes(dict[str, Any]):
    """A row whose columns are named after what they show. Of two, the second is the positive."""


def _over_questions(instructions: list[Any], questions: list[Any]) -> list[dict[str, Any]]:
    """A trait of persona_vectors."""
    if not all(isinstance(pair, Mapping) for pair in instructions):
        raise Error("Beside `questions`, each `instruction` is a record with a `pos` and a `neg` system prompt.")
    if len(instructions) * len(questions) > 10**6:
        raise Error(f"{len(instructions):,} instructions over {len(questions):,} questions make too many pairs.")
    note("Each pair of instructions is a pair of system prompts, over each of the questions.")
    return [
        {
            side: [{"role": "system", "content": text}, {"role": "user", "content": question}]
            for side, text in pair.items()
        }
        for pair in instructions
        for question in questions
    ]


def _indexed(content: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """pandas' default, {column: {row: cell}}, or its orient="index"."""
    if all(str(name).isdigit() for name in content):
        return list(content.values())
    rows: dict[str, dict[str, Any]] = {}
    for name, column in content.items():
        for row, cell in column.items():
            rows.setdefault(row, {})[name] = cell
    return list(rows.values())
