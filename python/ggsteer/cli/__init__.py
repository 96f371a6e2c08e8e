"""The command line. Each command's module adds its options, then calls the library and prints.

They import the library inside `run`, so that --help waits for nothing.
"""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from ..errors import Error, SteeringWarning
from . import (
    bake,
    bench,
    calibrate,
    chat,
    convert,
    info,
    lens,
    library,
    lorra,
    probe,
    run,
    sae,
    serve,
    sweep,
    train,
    words,
    worker,
)
from .commands import add_command
from .output import say

_COMMANDS = {
    "train": train,
    "run": run,
    "chat": chat,
    "sweep": sweep,
    "serve": serve,
    "calibrate": calibrate,
    "convert": convert,
    "bake": bake,
    "bench": bench,
    "probe": probe,
    "lorra": lorra,
    "lens": lens,
    "sae": sae,
    "words": words,
    "list": library,
    "info": info,
    "worker": worker,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message} (see `{self.prog} --help`)")
        sys.exit(2)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="ggsteer", description="Steer and read quantized language models.")
    commands = top.add_subparsers(metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_options(add_command(commands, name, module))
    top.set_defaults(run=lambda arguments: top.print_help())
    return top


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    for stream, errors in [(sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")]:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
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
