"""Adding a command to a parser. Its docstring is its summary, then a blank line, then examples."""

import inspect
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Mapping
from typing import Any

Run = Callable[[Namespace], None]


def add_command(commands: Any, name: str, described: object) -> ArgumentParser:
    summary, _, examples = (inspect.getdoc(described) or "").partition("\n\n")
    command = commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=examples and f"examples:\n{examples}",
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    command.set_defaults(run=getattr(described, "run", described if callable(described) else None))
    return command


def add_actions(parser: ArgumentParser, actions: Mapping[str, Run]) -> list[ArgumentParser]:
    """For a command that has commands of its own."""
    commands = parser.add_subparsers(metavar="ACTION")
    parser.set_defaults(run=lambda arguments: parser.print_help())
    return [add_command(commands, name, run) for name, run in actions.items()]
