"""Print the script that completes commands, options and dials' names in a shell.

eval "$(ggsteer completion bash)"
ggsteer completion fish | source
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import Any

lazy import argcomplete

from ..library import recipes
lazy from ..library import probes as probe_library
lazy from ..store import user_dials

_TAKE_DIALS = ("steer", "vector", "input")
_TAKE_PROBES = ("watch", "monitor", "stop_on", "probe", "probes")


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish", "powershell"], help="the shell to print a script for")


def run(arguments: Namespace) -> None:
    print(argcomplete.shellcode(["ggsteer"], shell=arguments.shell))


def complete(parser: ArgumentParser) -> None:
    """Answers the shell that asked, and exits."""
    completer: Any = _candidates  # any callable will do, though its annotations ask for a class
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=completer)


def _candidates(action: Any, **context: Any) -> Iterable[str]:
    files = argcomplete.FilesCompleter()(**context)
    if action.dest in _TAKE_DIALS:
        return [*recipes.files(), *(file.stem for file in user_dials.all_files()), *files]
    return [*probe_library.names(), *files] if action.dest in _TAKE_PROBES else files
