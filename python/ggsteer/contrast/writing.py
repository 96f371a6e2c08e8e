"""One author's writing, from files and folders of prose, Markdown and chat exports."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import cast

lazy from markdown_it import MarkdownIt

from ggsteer_convert.files import MIB, user_path

from ..core.errors import Error
from . import chat_exports, tables
from .chat_exports import USER, Said

_MARKDOWN = (".md", ".markdown")
_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (".txt", ".text", *_MARKDOWN, *_JSON)
_MOST_FILES = 100_000
_MOST_MARKDOWN = 8 * MIB  # of one file; its parser is slow
_FRONT_MATTER = re.compile(r"\A\s*(---|\+\+\+)\n.*?\n\1[ \t]*\n", re.DOTALL)
_WRAPPED = 120  # characters; no editor breaks lines later than this

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Passage:
    text: str
    answers: str | None = None  # in a chat, what someone else had just said


def as_writing(source: Paths | Sequence[Passage], speaker: str | None) -> list[Passage]:
    if isinstance(source, Sequence) and source and all(isinstance(each, Passage) for each in source):
        return cast("list[Passage]", list(source))
    paths = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(paths, Sequence) or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise Error(f"`like` takes the paths of files and folders, not {source!r:.60}.")
    return load_writing(cast("Sequence[Path]", paths), speaker)


def load_writing(paths: Sequence[str | os.PathLike[str]], speaker: str | None = None) -> list[Passage]:
    """The distinct paragraphs in these files and folders, and in chat exports the messages of one `speaker`."""
    passages: list[Passage] = []
    chats: list[list[Said]] = []
    files = _files(paths)
    for file, was_named in files.items():
        if file.suffix.lower() in _JSON:
            chats.append(list(chat_exports.from_json(tables.read(file, []))))
            if was_named and not chats[-1]:
                raise Error(f"{file} is no chat export that ggsteer knows: it has no record with a speaker and a text.")
            continue
        text = tables.read_text(file, "a text")
        if messages := chat_exports.from_whatsapp(text):
            chats.append(messages)
        else:
            passages += map(Passage, _markdown(text, file) if file.suffix.lower() in _MARKDOWN else _prose(text))
    if speaker or any(chats):
        passages += _said_by(_author([said for chat in chats for said in chat], speaker), chats)
    passages = list({passage.text: passage for passage in passages}.values())
    return passages


def _files(paths: Sequence[str | os.PathLike[str]]) -> dict[Path, bool]:
    """Each with whether it was named, rather than found in a folder."""
    files: dict[Path, bool] = {}
    size = 0
    for path in (user_path(os.fspath(each)) for each in paths):
        if not os.path.isdir(path):  # noqa: PTH112  (pathlib raises on a name too long for a file)
            if path.suffix.lower() in (".pdf", ".docx", ".doc", ".odt", ".rtf", ".html", ".htm", ".csv", ".zip"):
                raise Error(f"Writing is read from plain text, Markdown or a JSON chat export, and {path} is none.")
            files[path] = True
            continue
        found = False
        for file in _texts_under(path):
            found, size = True, size + file.stat().st_size
            files.setdefault(file, False)
            if len(files) > _MOST_FILES or size > tables.SIZE_LIMIT:
                raise Error(f"{path} holds over {_MOST_FILES:,} texts or {tables.SIZE_LIMIT // MIB} MiB. Take a part.")
        if not found:
            raise Error(f"{path} holds no file that ends in {', '.join(_SUFFIXES)}.")
    return files


def _texts_under(top: Path) -> Iterator[Path]:
    for folder, folders, names in top.walk():
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (folder / name for name in sorted(names) if not name.startswith(".")):
            if file.suffix.lower() in _SUFFIXES and file.is_file() and file.stat().st_size:
                yield file


def _prose(text: str) -> Iterator[str]:
    """A paragraph ends at an empty line, or with each line if those were not wrapped."""
    for block in re.split(r"\n[^\S\n]*\n", text):
        lines = [" ".join(line.split()) for line in block.split("\n") if line.strip()]
        if lines:
            yield from lines if max(map(len, lines)) > _WRAPPED else [" ".join(lines)]


def _markdown(text: str, file: Path) -> Iterator[str]:
    """The words of its paragraphs and list items. Headings, code blocks, tables and images are not prose."""
    if len(text) > _MOST_MARKDOWN:
        raise Error(f"{file} is too long: a Markdown file may be {_MOST_MARKDOWN // MIB} MiB at most.")
    for opening, inline in pairwise(MarkdownIt().enable("table").parse(_FRONT_MATTER.sub("", text))):
        if opening.type == "paragraph_open":
            parts = (
                part.content if part.type in ("text", "code_inline") else " " * part.type.endswith("break")
                for part in inline.children or ()
            )
            if words := "".join(parts).split():
                yield " ".join(words)


def _author(messages: Sequence[Said], wanted: str | None) -> str:
    counts = Counter(said.speaker for said in messages)
    if wanted:
        fitting = [name for name in counts if name.casefold() == wanted.strip().casefold()]
    else:
        fitting = list({said.speaker for said in messages if not said.is_by_a_model})
    if len(fitting) == 1 or wanted in fitting:
        return wanted if wanted in fitting else fitting[0]
    if not counts:
        raise Error("A speaker is chosen only in a chat export, and these files hold none.")
    listed = ", ".join(f"{name[:40]!r} ({count:,})" for name, count in counts.most_common(12))
    problem = f"Nobody in the chat is called {wanted!r}" if wanted else "It is not clear whose messages to learn from"
    hint = f" {USER!r} is the one who talked to a model." * (USER in counts)
    raise Error(f"{problem}. Choose with --speaker among {listed}.{hint}")


def _said_by(author: str, chats: Sequence[Sequence[Said]]) -> Iterator[Passage]:
    for chat in chats:
        for before, said in pairwise([Said(author, ""), *chat]):
            if said.speaker == author:
                yield Passage(said.text, None if before.speaker == author else before.text)
