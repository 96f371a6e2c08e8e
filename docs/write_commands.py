"""Writes commands.md from the commands themselves: `make docs`."""

import re
from argparse import Action, ArgumentParser, _HelpAction, _SubParsersAction
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from ggsteer.cli import COMMANDS, parser

PAGE = Path(__file__).with_name("commands.md")
_HEAD = """# Commands

This page is generated from the commands' own help, which `ggsteer COMMAND --help` prints. A value in brackets is the
default. Options that several commands share are listed once, [at the end](#shared-options), and again
under a command that has another default.
"""


def page() -> str:
    commands = [leaf for name in COMMANDS for leaf in _leaves(_children(parser([name]))[name])]
    groups = {
        command: {group.title: _rows(command, group._group_actions) for group in command._action_groups}
        for command in commands
    }
    uses = defaultdict(list)
    for own in groups.values():
        for title, rows in list(own.items())[2:]:  # the first two are argparse's, for arguments that have no group
            uses[title].append(rows)
    shared = {
        title: [row for row, count in Counter(chain(*tables)).items() if 2 * count > len(tables)]
        for title, tables in uses.items()
        if len(tables) > 1
    }
    parts = [_HEAD]
    for command, own in groups.items():
        parts += [f"## {command.prog}\n", f"{_plain(command.description or '')}\n"]
        if command.epilog:
            parts.append(f"```sh\n{command.epilog.partition('\n')[2]}\n```\n")
        parts.append(_table(row for title, rows in own.items() for row in rows if row not in shared.get(title, ())))
        if links := [f"[{_name(title)}](#{_name(title).replace(' ', '-')})" for title in own if title in shared]:
            parts.append(f"It also takes the shared options for: {', '.join(links)}.\n")
    parts.append("## Shared options\n")
    for title, rows in shared.items():
        remark = [f"{_plain(found[1])}.\n"] if (found := re.search(r"\((.*)\)", title)) else []
        parts += [f"### {_name(title).capitalize()}\n", *remark, _table(rows)]
    return "\n".join(filter(None, parts))


def _children(command: ArgumentParser) -> dict[str, ArgumentParser]:
    return next((action.choices for action in command._actions if isinstance(action, _SubParsersAction)), {})


def _leaves(command: ArgumentParser) -> Iterator[ArgumentParser]:
    for child in (children := _children(command).values()):
        yield from _leaves(child)
    if not children:
        yield command


def _rows(command: ArgumentParser, actions: Iterable[Action]) -> list[str]:
    formatter = command.formatter_class(command.prog)
    formatter._set_color(False)
    shown = [action for action in actions if not isinstance(action, _HelpAction)]
    cells = ((formatter._format_action_invocation(each), formatter._expand_help(each)) for each in shown)
    return [f"| `{flags}` | {_plain(meaning)} |" for flags, meaning in cells]


def _table(rows: Iterable[str]) -> str:
    body = "".join(f"{row}\n" for row in rows)
    return body and f"| option | meaning |\n| --- | --- |\n{body}"


def _name(title: str) -> str:
    return title.partition(" (")[0]


def _plain(text: str) -> str:
    return re.sub(r"([|<*])", r"\\\1", text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
