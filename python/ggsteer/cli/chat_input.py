"""The lines that are typed into the chat, with history and completion."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History
from prompt_toolkit.key_binding import KeyBindings

from ..store import user_dials
from .output import say


class Completing(Completer):
    def __init__(self, commands: Sequence[str], dials: Callable[[], Iterable[str]]) -> None:
        self._commands = commands
        self._dials = dials

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        command, has_more, rest = document.text_before_cursor.partition(" ")
        word = rest.rpartition(" ")[2] if has_more else command
        names = self._commands if not has_more else [*self._dials(), "off"] if command == "/steer" else []
        if command.startswith("/"):
            yield from (Completion(name, -len(word)) for name in names if name.startswith(word.casefold()))
        if has_more and command in ("/save", "/load", "/steer") and (word or command != "/steer"):
            path = word if command == "/steer" else rest
            yield from PathCompleter(expanduser=True).get_completions(Document(path), complete_event)


def typed_lines(completer: Completer) -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: Any = PromptSession(
        "> ", key_bindings=keys, completer=completer, complete_while_typing=False, history=_history()
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        if not string.startswith(" "):  # as in a shell
            super().store_string(string)


def _history() -> History | None:
    file = user_dials.root().with_name("chat-history")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)
    except OSError as fault:
        say(f"(What you type will not be kept for the next chat: {file}: {fault.strerror}.)")
        return None
    return _History(file)
