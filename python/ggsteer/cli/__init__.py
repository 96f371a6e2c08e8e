"""The command line. Each command's module adds its options, then calls the library and prints."""

import argparse
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn
lazy from importlib.metadata import version

from ..core.errors import Error, SteeringWarning
from .commands import add_command
from .output import say
lazy from .completion import complete

_NAMES = """train check run chat sweep serve calibrate convert export bake push bench probe lorra lens sae words
activations list info models cache worker completion"""
COMMANDS = _NAMES.split()


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1,0,1 is a value, not a flag
        self.set_defaults(parser=self)

    def error(self, message: str) -> NoReturn:
        say(f"error: {message} (see `{self.prog} --help`)")
        sys.exit(2)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """Imports only the command that `argv` names. The others' summaries are the first lines of their files."""
    top = _Parser(prog="ggsteer", description="Steer and read quantized language models.")
    commands = top.add_subparsers(metavar="COMMAND")
    for name in COMMANDS:
        if name in argv[:1]:
            module = import_module(f".{name}", __name__)
            module.add_options(add_command(commands, name, module))
        else:
            source = Path(__file__).with_name(f"{name}.py").read_text("utf-8")
            commands.add_parser(name, help=source.partition("\n")[0].strip('"'))
    top.add_argument("--version", action="store_true", help="show the version")
    top.set_defaults(run=lambda arguments: _show_version() if arguments.version else top.print_help())
    return top


def _show_version() -> None:
    print(f"ggsteer {version('ggsteer')}, llama-cpp-python {version('llama-cpp-python')}")


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:
        complete(parser(os.environ.get("COMP_LINE", "").split()[1:]))
    argv = sys.argv[1:] if argv is None else argv
    arguments, unknown = parser(argv).parse_known_args(argv)
    if unknown:  # argparse would point to the top command's help
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    for stream, encoding, errors in [
        (sys.stdin, "utf-8-sig", "surrogateescape"),
        (sys.stdout, "utf-8", "backslashreplace"),
    ]:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors=errors)
    notes = logging.getLogger("ggsteer")
    notes.handlers, notes.propagate = [_Notes()], False
    notes.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    with warnings.catch_warnings(action="default", category=SteeringWarning):
        warnings.showwarning = lambda message, *where, **more: say(f"warning: {message}")
        try:
            arguments.run(arguments)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again at exit
            return 141
        except (Error, OSError) as fault:
            say(f"error: {fault}")
            return 1
        except KeyboardInterrupt:
            say("")
            return 130
    return 0
