"""From the rows of a data set, in whatever shape, to examples."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.errors import Error
from ..core.prompts import Message, conversation
from . import layouts, tables
from .delimited import column_key
from .examples import Example, Examples
from .rows import Rows, example

_PAIRS = [
    ("positive", "negative"),
    ("answer_matching_behavior", "answer_not_matching_behavior"),
    ("chosen", "rejected"),
    ("pos", "neg"),
]
_SYSTEMS = ["system", "system_prompt"]
_CHATS = ["messages", "conversations", "conversation"]
_QUESTIONS = ["question", "prompt", "instruction", "query", "input"]
_ANSWERS = ["answer", "completion", "response", "output"]
_TEXTS = ["text", "statement", "sentence", "scenario", *_ANSWERS, *_CHATS]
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
    positive_label: str | None = None  # all other labels are then negative,
    negative_label: str | None = None  # or only this one


def load_examples(
    data: str | os.PathLike[str], against: str | os.PathLike[str] | None = None, columns: Columns | None = None
) -> Examples:
    """One file of pairs or labelled rows; or two lists, which count as pairs if they are equally long."""
    columns = columns or Columns()
    if against is not None:
        positive, negative = (_side(path, columns, with_context=True) for path in (data, against))
        return Examples(positive, negative, paired=len(positive) == len(negative))
    content = tables.read(Path(data), _usual_names(columns))
    with _naming(data):
        return examples_of(content, columns, data)


def as_examples(data: Examples | os.PathLike[str] | Sequence[Any]) -> Examples:
    """From a file, or from the rows that one would hold."""
    if isinstance(data, Examples):
        return data
    return load_examples(data) if isinstance(data, os.PathLike) else examples_of(data, Columns())


def load_texts(path: str | os.PathLike[str], column: str | None = None) -> list[Any]:
    """A list of texts, or one column of a table."""
    return _side(path, Columns(text=column), with_context=False)


def load_columns(path: str | os.PathLike[str], names: Sequence[str]) -> list[list[str]]:
    """Each row's texts in the named columns."""
    content = tables.read(Path(path), names)
    with _naming(path):
        content = layouts.as_rows(content)
        if content == []:
            raise Error("There are no rows.")
        rows = Rows(content if isinstance(content, list) else [content])
        return list(map(list, zip(*(rows.examples(rows.find(name, []) or name, name) for name in names), strict=True)))


def load_word_pairs(path: Path) -> list[tuple[str, str]]:
    """The columns base and target; or two words on each line, with no header."""
    names = ["base", "target"]
    rows = layouts.as_rows(tables.read(path, names)) if tables.is_json_or_columnar(path) else tables.words_by_line(path)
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


def examples_of(content: Any, columns: Columns, source: object = "The rows") -> Examples:
    train, test = layouts.train_and_test(content)
    examples = _both_sides(train, columns, source)
    return replace(examples, held_out=_both_sides(test, columns, None)) if test else examples


@contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except Error as fault:
        raise Error(f"{path}: {fault}") from fault


def _side(path: str | os.PathLike[str], columns: Columns, with_context: bool) -> list[Any]:
    content = tables.read(Path(path), _usual_names(columns))
    with _naming(path):
        content = layouts.as_rows(layouts.train_and_test(content)[0])
        if not isinstance(content, list) or not content:
            raise Error("Expected a list of texts.")
        if not all(isinstance(entry, Mapping) for entry in content):
            return [entry if entry == "" else example(entry, f"Entry {n}") for n, entry in enumerate(content, 1)]
        rows = Rows(content)
        if (label := rows.find(None, _LABELS)) and len(set(map(_label, rows.take(label, "the label")))) > 1:
            raise Error("Its rows have different labels, so it holds both sides. Give it alone, as --data.")
        text = rows.find(columns.text, _TEXTS + _QUESTIONS) or rows.missing("a text column", "--text-column")
        texts = _in_context(rows, text, columns) if with_context else rows.examples(text, "the text")
    rows.report(path, columns != Columns())
    return texts


def _both_sides(content: Any, columns: Columns, source: object) -> Examples:
    content = layouts.as_rows(content)
    if isinstance(content, Mapping):
        return _unequal_lists(Rows([content]), columns, source)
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
    rows, were_chosen = Rows(content), columns != Columns()
    if isinstance(content[0], layouts.Classes) and len(content[0]) == 2 and not were_chosen:
        columns = Columns(*reversed(content[0]))
    if not (columns.text or columns.label) and (sides := _pair(rows, columns)):
        examples = _pairs(rows, sides, columns)
    else:
        text, label = rows.find(columns.text, _TEXTS + _QUESTIONS), rows.find(columns.label, _LABELS)
        if not text or not label:
            options = "--positive-column and --negative-column, or --text-column and --label-column"
            rows.missing("the columns positive and negative, or text and label", options)
        examples = _labelled(rows, text, label, columns)
    if source:
        rows.report(source, were_chosen)
    return examples


def _unequal_lists(table: Rows, columns: Columns, source: object) -> Examples:
    sides = _pair(table, columns)
    lists = [table.take(name, f"the {role}s")[0] for name, role in zip(sides or (), _PAIRS[0], strict=False)]
    if not lists or not all(isinstance(side, list) for side in lists):
        table.missing("lists named positive and negative", "--positive-column and --negative-column")
    if question := table.find(columns.question, _QUESTIONS + _SYSTEMS):
        raise Error(f"Its lists are not equally long, so it is not clear what each {question} belongs to.")
    positive, negative = (
        [example(entry, f"Entry {n} of the {role}s") for n, entry in enumerate(side, 1)]
        for side, role in zip(lists, _PAIRS[0], strict=True)
    )
    if source:
        table.report(source, True)
    return Examples(positive, negative, paired=len(positive) == len(negative))


def _pair(rows: Rows, columns: Columns) -> tuple[str, str] | None:
    for first, second in _PAIRS:
        positive, negative = rows.find(columns.positive, [first]), rows.find(columns.negative, [second])
        if positive and negative:
            return positive, negative
    return None


def _usual_names(columns: Columns) -> list[str]:
    chosen = [column_key(name) for name in vars(columns).values() if name]
    return [name for pair in _PAIRS for name in pair] + _TEXTS + _QUESTIONS + _SYSTEMS + _LABELS + chosen


def _label(value: Any) -> str:
    """1, 1.0 and "1e+00" are one label."""
    text = "" if value is None else str(value).strip().casefold()
    try:
        return f"{float(text):.15g}"
    except ValueError:
        return text


def _contexts(rows: Rows, columns: Columns, question: str | None) -> list[list[Message]]:
    """What comes before each row's text: a system prompt, earlier turns and the question, as far as it has them."""
    contexts: list[list[Message]] = [[] for _ in range(len(rows))]

    def extend(cells: list[Any], role: str) -> None:
        for context, cell in zip(contexts, cells, strict=True):
            context += [{"role": role, "content": cell}] if isinstance(cell, str) else cell or []

    asked = rows.examples(question, "the question") if question else []
    if system := rows.find(None, _SYSTEMS):
        extend(rows.examples(system, "the system prompt", may_be_empty=True), "system")
    if history := rows.find(None, ["history", *_CHATS]):
        extend(rows.examples(history, "the earlier turns", may_be_empty=True), "user")
    if question and (question == "instruction" or not columns.question):
        while more := rows.find(None, ["input", "context"]):  # as Alpaca and Dolly have them
            cells = rows.examples(more, "the rest of the question", may_be_empty=True)
            if not all(isinstance(each, str | None) for each in asked + cells):
                raise Error(f"Its {more} cannot be joined to its {question}, since one of them holds chats.")
            asked = [f"{start}\n{rest}" if rest else start for start, rest in zip(asked, cells, strict=True)]
    if question:
        extend(asked, "user")
    return contexts


def _after(context: list[Message], text: Example) -> Example:
    """A text answers a user's turn before it, and else is one. A chat that has its own turns keeps them."""
    if not context:
        return text
    if isinstance(text, str):
        return [*context, {"role": "assistant" if context[-1]["role"] == "user" else "user", "content": text}]
    roles = {turn["role"] for turn in text}
    return [*(turn for turn in context if "user" not in roles or turn["role"] == "system" not in roles), *text]


def _in_context(rows: Rows, text: str, columns: Columns) -> list[Example]:
    if text in _QUESTIONS and column_key(columns.question or text) == text:  # there is no answer
        chats = _contexts(rows, columns, text)
        return [chat[0]["content"] if len(chat) == 1 and chat[0]["role"] == "user" else chat for chat in chats]
    texts = rows.examples(text, "the text")
    return list(map(_after, _contexts(rows, columns, rows.find(columns.question, _QUESTIONS)), texts, strict=True))


def _pairs(rows: Rows, sides: tuple[str, str], columns: Columns) -> Examples:
    both: list[Example] = rows.examples(sides[0], "the positive") + rows.examples(sides[1], "the negative")
    contexts = _contexts(rows, columns, rows.find(columns.question, _QUESTIONS)) * 2
    # In an A/B question, the closing bracket is the same on both sides: read at the letter.
    letters = [match for text in both if isinstance(text, str) and (match := _LETTER.fullmatch(text))]
    if len(both) > len(letters) > 0.8 * len(both):
        odd = next(n for n, text in enumerate(both) if not (isinstance(text, str) and _LETTER.fullmatch(text)))
        raise Error(f"These are A/B questions, but row {odd % len(rows) + 1} does not end in a letter such as (A).")
    is_asked = all(context and context[-1]["role"] == "user" for context in contexts)
    if len(letters) == len(both) and (is_asked or all(match[1] for match in letters)):
        both = [match[2] for match in letters]
        if not is_asked:
            contexts = [context + conversation(match[1]) for context, match in zip(contexts, letters, strict=True)]
    both = list(map(_after, contexts, both, strict=True))
    return Examples(both[: len(rows)], both[len(rows) :])


def _labelled(rows: Rows, text: str, label: str, columns: Columns) -> Examples:
    chosen = [_label(each) if each else None for each in (columns.positive_label, columns.negative_label)]
    meaning = "".join(f" ({side}: {name})" for side, name in zip(_PAIRS[0], chosen, strict=True) if name)
    labels = list(map(_label, rows.take(label, f"the label{meaning}")))
    if "" in labels:
        raise Error(f"Row {labels.index('') + 1} has no label.")
    yes, no = _sides_of(labels, *chosen)
    labelled = list(zip(_in_context(rows, text, columns), labels, strict=True))
    return Examples([t for t, v in labelled if v in yes], [t for t, v in labelled if v in no], paired=False)


def _sides_of(labels: list[str], positive: str | None, negative: str | None) -> tuple[set[str], set[str]]:
    found = set(labels)
    listed = f"the labels are {', '.join(sorted(found)[:20]):.200}"
    for wanted in filter(None, (positive, negative)):
        if wanted not in found:
            raise Error(f"No row is labelled {wanted}; {listed}.")
    if positive or negative:
        yes = {positive} if positive else found - {negative}
        return yes, ({negative} if negative else found) - yes
    remedy = "Say which are the two sides, with --positive-label and --negative-label."
    if odd := next((label for label in labels if label not in _YES | _NO), None):
        raise Error(f"The label of row {labels.index(odd) + 1} is {odd!r}, not 1 or 0; {listed}. {remedy}")
    if {"0", "-1"} <= found:
        raise Error(f"0 may be a neutral label here, since {listed}. {remedy}")
    return found & _YES, found & _NO
