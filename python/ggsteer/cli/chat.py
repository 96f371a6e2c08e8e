"""Chat, and change the steering between turns.

ggsteer chat --steer pirate
ggsteer chat --watch happiness --stop-on anger
"""

import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

lazy from prompt_toolkit import PromptSession
lazy from prompt_toolkit.key_binding import KeyBindings

from ..core.errors import Error
from ..core.sampling import USUAL_ANSWER
from ..library import specs
from . import model_options, options, watching
from .output import say, show
lazy from ..model import Model

_HELP = """/steer NAME:STRENGTH ...   steer with these from now on; /steer off stops; alone, shows them
/regen                     answer the last message again
/clear                     forget the conversation
/exit, /bye or Ctrl-D      leave
Ctrl-C stops an answer. Alt-Enter starts a new line. Begin a message with // to send a /."""


def add_options(parser: ArgumentParser) -> None:
    watching.add(parser)
    options.add_generation(parser)


def run(arguments: Namespace) -> None:
    with model_options.load_model(arguments) as model:
        model.tokenizer.render("")  # fails now if there is no chat template
        chat = _Chat(model, arguments)
        if sys.stdin.isatty():
            chat.greet()
        for line in _lines():
            if line.strip() in ("/exit", "/bye", "/quit"):
                break
            try:
                chat.take(line.strip())
            except (Error, OSError) as fault:
                if not sys.stdin.isatty():  # a script must not go on under the wrong steering
                    raise
                say(f"error: {fault}")
            except KeyboardInterrupt:
                say("")


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: Any = PromptSession("> ", key_bindings=keys)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


class _Chat:
    def __init__(self, model: Model, arguments: Namespace) -> None:
        self._model = model
        self._system = arguments.system_prompt
        self._sampling = options.sampling(arguments)
        self._steer = options.steering(arguments, model)
        self._names: list[str] = arguments.steer or ["off"]
        self._watcher = watching.Watcher(arguments, model)
        self._messages: list[dict[str, str]] = []

    def greet(self) -> None:
        say(f"{self._model.info.name}. Steering: {' '.join(self._names)}. /help lists the commands.")
        self._watcher.explain_colours()

    def take(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if not command.startswith("/") or "/" in command[1:]:
            if line:
                self._answer([*self._messages, {"role": "user", "content": line[line.startswith("//") :]}])
        elif command == "/steer":
            self._set_steering(rest)
        elif command == "/clear":
            self._messages = []
            say("The conversation is forgotten.")
        elif command == "/regen" and self._messages:
            if (seed := self._sampling.get("seed")) is not None:
                self._sampling["seed"] = seed + 1
            self._answer(self._messages[:-1])
        elif command == "/regen":
            raise Error("There is no answer to write again.")
        elif command in ("/help", "/?"):
            say(_HELP)
        else:
            raise Error(f"There is no command {command}. /help lists them.")

    def _set_steering(self, text: str) -> None:
        try:
            words = shlex.split(text.replace("\\", "\\\\"))  # a backslash is part of a path
        except ValueError as fault:
            raise Error(f"{fault}.") from fault
        names: list[str] = []
        for word in words:
            is_strength = names and re.fullmatch(specs.NUMBER, word)  # as in "pirate 0.5"
            names.append(f"{names.pop()}:{word}" if is_strength else word)
        if names:
            self._steer, self._names = self._model.parts(None if names == ["off"] else names), names
        say(f"Steering: {' '.join(self._names)}.")

    def _answer(self, messages: list[dict[str, str]]) -> None:
        messages = self._fitting(messages)
        watch = self._watcher.readings
        with self._model.stream(messages, self._steer, system=self._system, watch=watch, **self._sampling) as stream:
            try:
                self._watcher.show(stream)
            finally:
                show("\n" if sys.stdout.isatty() else "")
                self._messages = [*messages, stream.reply.message]
        self._watcher.report(stream)
        if stream.reply.finish == "length":
            say("(The answer was cut short. -n allows more tokens, and -c a larger context.)")

    def _fitting(self, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        """Forgets the oldest turns once the context is nearly full: enough of them that the next turns stay cached."""
        context, tokenizer = self._model.context_length, self._model.tokenizer
        room = context - min(self._sampling.get("max_tokens", USUAL_ANSWER) or context, context // 4)

        def length(start: int) -> int:
            return len(tokenizer.encode(tokenizer.session(messages[start:], self._system, self._sampling)[0]))

        if len(messages) == 1 or length(0) <= room or length(-1) > context:
            return messages
        start = next((start for start in range(2, len(messages), 2) if length(start) <= room * 0.7), len(messages) - 1)
        say(f"(The context is full, so the model forgets the oldest {start // 2} of the turns.)")
        return messages[start:]
