"""The options that name a data set, for the commands that train from one."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..contrast.datasets import Columns

_MEANINGS = {
    "positive": "the column of texts that show the behaviour",
    "negative": "the column of texts that do not",
    "question": "the column of questions that the texts answer",
    "text": "the column of texts, in labelled rows",
    "label": "the column of labels",
    "positive_label": "the label of the positive side; all others are negative",
    "negative_label": "the one label of the negative side",
}


def add(parser: ArgumentParser) -> Any:
    group = parser.add_argument_group("data sets (.json, .jsonl, .csv, .tsv, .parquet, .arrow, .txt)")
    group.add_argument("--data", type=Path, metavar="FILE", help="pairs, labelled rows, or the positive side")
    group.add_argument("--against-data", type=Path, metavar="FILE", help="the negative side")
    for column in fields(Columns):
        flag = f"--{column.name.replace('_', '-')}" if column.name.endswith("_label") else f"--{column.name}-column"
        group.add_argument(flag, dest=f"column_{column.name}", metavar="NAME", help=_MEANINGS[column.name])
    return group


def columns(arguments: Namespace) -> Columns:
    return Columns(**{column.name: getattr(arguments, f"column_{column.name}") for column in fields(Columns)})
