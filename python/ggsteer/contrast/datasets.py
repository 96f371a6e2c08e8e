"""From the rows of a data set, in whatever shape, to examples."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ..errors import Error
from ..tokenizer import conversation
from . import tables
from .examples import Example, Examples, exchange
from .tables import column_key

_PAIRS = [
    ("positive", "negative"),
    ("answer_matching_behavior", "answer_not_matching_behavior"),
    ("chosen", "rejected"),
    ("pos", "neg"),
]
_QUESTIONS = ["question", "prompt", "instruction", "input"]
_TEXTS = ["text", "statement", "sentence", "messages", "scenario", "answer", "completion", "response", *_QUESTIONS]
_LABELS = ["label"]
_YES = {"1", "true", "yes", "y", "positive", "pos"}
_NO = {"0", "-1", "false", "no", "n", "negative", "neg"}
_LETTER = re.compile(r"(.*?)\s*(\([A-Z])\)\.?\s*", re.DOTALL)


@dataclass(frozen=True)
class Columns:
    """Names for columns that are not called what `load_examples` expects. Letter case does not matter."""

    positive: str | None = None
    negative: str | None = None
    question: str | None = None  # the pair's texts are then answers to it
    text: str | None = None
    label: str | None = None
    positive_label: str | None = None  # all other labels are then negative


def load_examples(
    data: str | os.PathLike[str], against: str | os.PathLike[str] | None = None, columns: Columns | None = None
) -> Examples:
    """One file of pairs or labelled rows; or two lists, which count as pairs if they are equally long."""
    columns = columns or Columns()
    if against is not None:
        positive, negative = load_texts(data, columns.text), load_texts(against, columns.text)
        return Examples(positive, negative, paired=len(positive) == len(negative))
    content = tables.read(Path(data), _usual_names(columns))
    try:
        return examples_of(content, columns)
    except Error as fault:
        raise Error(f"{data}: {fault}") from fault


def as_examples(data: Examples | os.PathLike[str] | Sequence[Any]) -> Examples:
    """From a file, or from the rows that one would hold."""
    if isinstance(data, Examples):
        return data
    return load_examples(data) if isinstance(data, os.PathLike) else examples_of(data, Columns())


def load_texts(path: str | os.PathLike[str], column: str | None = None) -> list[Any]:
    content = _unwrapped(tables.read(Path(path), [column] if column else _TEXTS))
    try:
        if not isinstance(content, list) or not content:
            raise Error("Expected a list of texts.")
        if all(isinstance(entry, Mapping) for entry in content):
            rows = _Rows(content)
            if (label := rows.find(None, _LABELS)) and len(set(map(_label, rows.column(label)))) > 1:
                raise Error("Its rows have different labels, so it holds both sides. Give it alone, as --data.")
            return rows.examples(rows.find(column, _TEXTS) or rows.missing("a text column", "--text-column"))
        return [entry if entry == "" else _example(entry, f"Entry {number}") for number, entry in enumerate(content, 1)]
    except Error as fault:
        raise Error(f"{path}: {fault}") from fault


def load_columns(path: str | os.PathLike[str], names: Sequence[str]) -> list[list[str]]:
    """Each row's texts in the named columns."""
    content = _unwrapped(tables.read(Path(path), names))
    try:
        rows = _Rows(content if isinstance(content, list) and content else [content])
        return [list(row) for row in zip(*(rows.examples(rows.find(name, []) or name) for name in names), strict=True)]
    except Error as fault:
        raise Error(f"{path}: {fault}") from fault


def load_word_pairs(path: Path) -> list[tuple[str, str]]:
    """The columns base and target; or two words on each line, with no header."""
    names = ["base", "target"]
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    rows = _unwrapped(tables.read(path, names)) if is_json else tables.words_by_line(path)
    if not isinstance(rows, list) or any(isinstance(row, Mapping) for row in rows):
        return [(base.strip(), target.strip()) for base, target in load_columns(path, names)]
    if any(isinstance(row, list) and set(names) <= set(map(column_key, row)) for row in rows):
        header = next(index for index, row in enumerate(rows) if set(names) <= set(map(column_key, row)))
        columns = [list(map(column_key, rows[header])).index(name) for name in names]
        fits = len(rows[header])
        rows = [
            [row[n] for n in columns] if len(row) == fits else [" ".join(row)]
            for row in rows[header + 1 :]
            if row != rows[header]
        ]
    for row in rows:
        if not isinstance(row, list) or len(row) != 2 or not all(isinstance(word, str) for word in row):
            raise Error(
                f"{path}: {row!r:.60} is not a base and a target. Give two words a line, under an optional header."
            )
    return [(base, target) for base, target in rows]


def examples_of(content: Any, columns: Columns) -> Examples:
    content = _unwrapped(content)
    if isinstance(content, Mapping):  # a list for each column
        table = _Rows([content])
        sides = table.pair(columns)
        if columns.question:
            raise Error("A column of questions needs a record for each row, not a list for each column.")
        if not sides or not all(isinstance(table.column(name)[0], list) for name in sides):
            table.missing("lists named positive and negative", "--positive-column and --negative-column")
        positive, negative = (
            [_example(entry, f"Entry {n} of {name!r}") for n, entry in enumerate(table.column(name)[0], 1)]
            for name in sides
        )
        return Examples(positive, negative, paired=len(positive) == len(negative))
    if not isinstance(content, Sequence) or isinstance(content, str) or not content:
        raise Error("There are no rows.")
    if all(isinstance(entry, str) for entry in content):
        raise Error("This is a list of texts, so it is only one side. Give the other with --against-data.")
    if all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in content):
        has_header = all(isinstance(cell, str) and column_key(cell) in _usual_names(columns) for cell in content[0])
        if not has_header and any(
            all(_label(cell) in _YES | _NO for cell in side) for side in zip(*content, strict=True)
        ):
            raise Error('One side holds only labels. Put ["text", "label"] first, in the order of the cells.')
        content = [
            dict(zip(content[0] if has_header else _PAIRS[0], entry, strict=True)) for entry in content[has_header:]
        ]
    rows = _Rows(content)
    if not (columns.text or columns.label) and (sides := rows.pair(columns)):
        return _pairs(rows, sides, columns)
    text, label = rows.find(columns.text, _TEXTS), rows.find(columns.label, _LABELS)
    if not text or not label:
        options = "--positive-column and --negative-column, or --text-column and --label-column"
        rows.missing("the columns positive and negative, or text and label", options)
    return _labelled(rows, text, label, columns)


class _Rows:
    def __init__(self, rows: Sequence[Any]) -> None:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise Error(f"Row {number} is not a record with named fields: {row!r:.60}.")
        self._names = {column_key(name): name for name in dict.fromkeys(name for row in rows for name in row)}
        self._spellings = {name: column_key(name) for row in rows for name in row}
        self._rows = [{self._spellings[name]: value for name, value in row.items()} for row in rows]

    def find(self, chosen: str | None, usual: Sequence[str]) -> str | None:
        if chosen and column_key(chosen) not in self._names:
            self.missing(f"a column {chosen!r}")
        return column_key(chosen) if chosen else next((name for name in usual if name in self._names), None)

    def pair(self, columns: Columns) -> tuple[str, str] | None:
        for first, second in _PAIRS:
            positive, negative = self.find(columns.positive, [first]), self.find(columns.negative, [second])
            if positive and negative:
                return positive, negative
        return None

    def missing(self, expected: str, options: str = "") -> NoReturn:
        found = ", ".join(repr(name)[:40] for name in list(self._names.values())[:30])
        raise Error(f"Expected {expected}, and found {found}." + (options and f" Choose with {options}."))

    def column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self._rows]

    def examples(self, name: str) -> list[Any]:
        return [_example(value, f"{self._names[name]!r} of row {n}") for n, value in enumerate(self.column(name), 1)]


def _usual_names(columns: Columns) -> list[str]:
    chosen = [column_key(name) for name in vars(columns).values() if name]
    return [name for pair in _PAIRS for name in pair] + _TEXTS + _LABELS + chosen


def _label(value: Any) -> str:
    """1, 1.0 and "1e+00" are one label."""
    text = "" if value is None else str(value).strip().casefold()
    try:
        return f"{float(text):.15g}"
    except ValueError:
        return text


def _unwrapped(content: Any) -> Any:
    """The list inside {"data": [...]} and the like."""
    lists = [value for value in content.values() if isinstance(value, list)] if isinstance(content, Mapping) else []
    return lists[0] if len(lists) == 1 else content


def _example(value: Any, place: str) -> Example:
    if isinstance(value, list):
        try:
            return conversation(value)
        except Error as fault:
            raise Error(f"{place}: {fault}") from fault
    if not isinstance(value, str) or not value.strip():
        is_empty = value is None or isinstance(value, str)
        raise Error(f"{place} is empty or missing." if is_empty else f"{place} is not text: {value!r:.60}.")
    return value


def _pairs(rows: _Rows, sides: tuple[str, str], columns: Columns) -> Examples:
    positive, negative = map(rows.examples, sides)
    # In an A/B question, the closing bracket is the same on both sides: read at the letter.
    letters = [isinstance(text, str) and _LETTER.fullmatch(text) for text in positive + negative]
    question = rows.find(columns.question, _QUESTIONS)
    questions = rows.examples(question) * 2 if question else []
    both: list[Example] = positive + negative
    if len(letters) > sum(map(bool, letters)) > 0.8 * len(letters):
        odd = next(index for index, match in enumerate(letters) if not match) % len(positive) + 1
        raise Error(f"These are A/B questions, but row {odd} does not end in a letter such as (A).")
    if all(letters) and (question or all(match[1] for match in letters if match)):
        both = [_answered(questions[i] if question else m[1], m[2]) for i, m in enumerate(letters) if m]
    elif question:
        both = [_answered(asked, answer) for asked, answer in zip(questions, both, strict=True)]
    return Examples(both[: len(positive)], both[len(positive) :])


def _answered(question: Any, answer: Any) -> Example:
    if isinstance(question, str) and isinstance(answer, str):
        return exchange(question, answer)
    turns = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
    return turns if any(turn["role"] == "user" for turn in turns) else [*conversation(question), *turns]


def _labelled(rows: _Rows, text: str, label: str, columns: Columns) -> Examples:
    labels = list(map(_label, rows.column(label)))
    for number, value in enumerate(labels, 1):
        if not value:
            raise Error(f"Row {number} has no label.")
        if columns.positive_label is None and value not in _YES | _NO:
            raise Error(f"The label of row {number} is {value!r}, not 1 or 0. Choose one with --positive-label.")
    yes = _YES if columns.positive_label is None else {_label(columns.positive_label)}
    if yes.isdisjoint(labels):
        wanted = columns.positive_label or "positive"
        raise Error(f"No row is labelled {wanted}; the labels are {sorted(set(labels))[:20]}.")
    texts = rows.examples(text)
    question = rows.find(columns.question, _QUESTIONS)
    if question not in (None, text):
        texts = list(map(_answered, rows.examples(str(question)), texts, strict=True))
    labelled = list(zip(texts, labels, strict=True))
    return Examples([t for t, v in labelled if v in yes], [t for t, v in labelled if v not in yes], paired=False)
