"""Chat, and change the steering between turns.

ggsteer chat --steer pirate
ggsteer chat --watch happiness --stop-on anger
"""

import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ggsteer_convert.files import user_path

from ..core.errors import Error
from ..core.sampling import USUAL_ANSWER
from ..core.steering import Part
from ..library import recipes, specs
from ..store import user_dials
from ..training.recipe import Recipe
from . import model_options, options, watching
from .output import say, show
from .saved_chats import Conversation
lazy from ..library.own_dials import free_name
lazy from ..model import Model
lazy from ..training.trainer import train
lazy from .chat_input import Completing, typed_lines

_HELP = """/steer NAME:STRENGTH ...   steer with these from now on; /steer off stops; alone, shows them
/dial SENTENCE             train a dial, keep it, and turn it on
/system TEXT               set the system prompt; /system off removes it; alone, shows it
/regen                     answer the last message again
/undo                      forget the last message and its answer
/clear                     forget the conversation
/save FILE, /load FILE     the conversation, with its system prompt and dials
/exit, /bye or Ctrl-D      leave
Tab completes. Ctrl-C stops an answer or a training. Alt-Enter starts a new line.
Begin a message with // to send a /."""
_LEAVING = ("/exit", "/bye", "/quit")


def add_options(parser: ArgumentParser) -> None:
    watching.add(parser)
    options.add_generation(parser)


def run(arguments: Namespace) -> None:
    with model_options.load_model(arguments) as model:
        model.tokenizer.render("")  # fails now if there is no chat template
        chat, is_typed = _Chat(model, arguments), sys.stdin.isatty()
        if is_typed:
            chat.greet()
        for line in typed_lines(Completing([*chat.commands, *_LEAVING], chat.dials)) if is_typed else sys.stdin:
            if line.strip() in _LEAVING:
                break
            try:
                chat.take(line.strip())
            except (Error, OSError) as fault:
                if not is_typed:  # a script must not go on under the wrong steering
                    raise
                say(f"error: {fault}")
            except KeyboardInterrupt:
                say("")


class _Chat:
    def __init__(self, model: Model, arguments: Namespace) -> None:
        self._model = model
        self._sampling = options.sampling(arguments)
        self._watcher = watching.Watcher(arguments, model)
        self._kept = Conversation(arguments.system_prompt)
        self._rules: dict[str, list[Part]] = {}  # of each dial that has been on
        self._turn_on(arguments.steer)
        self._contrast = options.contrast(arguments)
        self._forgotten = 0  # messages that no longer fit the context
        self._file: Path | None = None  # the only one that /save replaces
        self._saved: list[dict[str, Any]] = []  # the messages that a file has
        self.commands: dict[str, Callable[[str], None]] = {
            "/steer": self._steer,
            "/dial": self._dial,
            "/system": self._system,
            "/regen": self._regenerate,
            "/undo": self._undo,
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            "/help": lambda _: say(_HELP),
        }

    def greet(self) -> None:
        say(f"{self._model.info.name}. {self._steering} /help lists the commands.")
        self._watcher.explain_colours()

    def dials(self) -> list[str]:
        return sorted({*user_dials.files(self._model.info.metadata()), *recipes.files()})

    def take(self, line: str) -> None:
        command, rest = re.split(r"\s+|$", line, maxsplit=1)
        if not command.startswith("/") or "/" in command[1:]:
            if line:
                self._answer([*self._kept.messages, {"role": "user", "content": line[line.startswith("//") :]}])
        elif action := self.commands.get(command.replace("?", "help")):
            action(rest)
        else:
            raise Error(f"There is no command {command}. /help lists them.")

    @property
    def _steering(self) -> str:
        return f"Steering: {' '.join(self._kept.steer or ['off'])}."

    def _turn_on(self, names: list[str]) -> None:
        rules = {name: self._model.parts(name) for name in names}
        self._model.backend.rules(list(rules.values()))
        self._rules |= rules
        self._kept.steer = names

    def _steer(self, text: str) -> None:
        try:
            words = shlex.split(text.replace("\\", "\\\\"))  # a backslash is part of a path
        except ValueError as fault:
            raise Error(f"{fault}.") from fault
        names: list[str] = []
        for word in words:
            is_strength = names and re.fullmatch(specs.NUMBER, word)  # as in "pirate 0.5"
            names.append(f"{names.pop()}:{word}" if is_strength else word)
        if names:
            self._turn_on([] if names == ["off"] else names)
            self._contrast = []
        say(self._steering)

    def _dial(self, sentence: str) -> None:
        if not sentence:
            raise Error("Describe the behaviour, as in: /dial Talk like a poet.")
        recipe = Recipe(sentence.strip("\"'“”"))
        dial = train(self._model, recipe)
        name = user_dials.save(dial, free_name(self._model, recipe)).stem
        self._turn_on([*(self._kept.steer or ()), name])
        say(f"Kept as {name}. {self._steering}")

    def _system(self, text: str) -> None:
        if text:
            self._kept.system = None if text == "off" else text
        say("There is no system prompt but the model's own." if self._kept.system is None else self._kept.system)

    def _last_question(self) -> int:
        asked = [index for index, message in enumerate(self._kept.messages) if message["role"] == "user"]
        if not asked:
            raise Error("There is no message yet.")
        return asked[-1]

    def _regenerate(self, _: str) -> None:
        messages = self._kept.messages[: self._last_question() + 1]
        if (seed := self._sampling.get("seed")) is not None:
            self._sampling["seed"] = seed + 1
        self._answer(messages)

    def _undo(self, _: str) -> None:
        last = self._last_question()
        say(f"Forgot {self._kept.messages[last]['content']!r:.60} and its answer.")
        del self._kept.messages[last:]
        self._forgotten = self._forgotten if self._forgotten < last else 0

    def _clear(self, _: str) -> None:
        self._kept.messages, self._forgotten, self._file = [], 0, None
        say("The conversation is forgotten.")

    def _path(self, text: str) -> Path:
        if not text and self._file is None:
            raise Error("Name a file, as in: /save chat.json")
        return user_path(text.strip("\"'")).absolute() if text or not self._file else self._file

    def _save(self, text: str) -> None:
        if (path := self._path(text)).exists() and path != self._file:
            raise Error(f"{path} exists already, and would be lost. Choose another name.")
        self._kept.save(path)
        self._file, self._saved = path, list(self._kept.messages)
        say(f"Saved to {path}.")

    def _load(self, text: str) -> None:
        loaded = Conversation.load(path := self._path(text))
        if self._kept.messages not in ([], self._saved):
            raise Error("This conversation would be lost. /save it or /clear it first.")
        named = {*(loaded.steer or ()), *(name for each in loaded.messages for name in each.get("steer") or ())}
        for name in sorted(named - set(self._rules)):
            try:
                self._rules[name] = self._model.parts(name)
            except Error as fault:  # the text matters more
                say(f"(Going on without {name}: {fault})")
        # /save does not replace a file that holds more than was read, as another program's may.
        self._file = None if loaded.steer is None or named - set(self._rules) else path
        self._saved = list(loaded.messages)
        loaded.steer = self._kept.steer if loaded.steer is None else [n for n in loaded.steer if n in self._rules]
        self._kept, self._forgotten = loaded, 0
        say(f"Loaded {len(loaded.messages)} messages. {self._steering}")
        for message in loaded.messages[-2:]:
            say(f"{'> ' * (message['role'] == 'user')}{message['content']}")

    def _answer(self, messages: list[dict[str, Any]]) -> None:
        self._forget_what_does_not_fit(messages)
        steer, system, watch = (
            [*self._parts(self._kept.steer), *self._contrast],
            self._kept.system,
            self._watcher.readings,
        )
        # Each reply keeps the steering that it was written under, so that turning a dial rereads nothing.
        seen = [m | {"steer": self._parts(m["steer"])} if "steer" in m else m for m in messages[self._forgotten :]]
        with self._model.stream(seen, steer, system=system, watch=watch, **self._sampling) as stream:
            try:
                self._watcher.show(stream)
            finally:
                show("\n" if sys.stdout.isatty() else "")
                self._kept.messages = [*messages, stream.reply.message | {"steer": self._kept.steer}]
        self._watcher.report(stream)
        if stream.reply.finish == "length":
            say("(The answer was cut short. -n allows more tokens, and -c a larger context.)")

    def _parts(self, names: list[str] | None) -> list[Part]:
        return [part for name in names or () for part in self._rules.get(name, ())]

    def _forget_what_does_not_fit(self, messages: list[dict[str, Any]]) -> None:
        """Once the context is nearly full: enough of the oldest turns that the next ones stay cached."""
        context, tokenizer = self._model.context_length, self._model.tokenizer
        room = context - min(self._sampling.get("max_tokens", USUAL_ANSWER) or context, context // 4)

        def length(start: int) -> int:
            return len(tokenizer.encode(tokenizer.session(messages[start:], self._kept.system, self._sampling)[0]))

        starts = [n for n in range(self._forgotten + 1, len(messages)) if messages[n]["role"] == "user"]
        if starts and length(self._forgotten) > room and length(-1) <= context:
            place = min(bisect_left(starts, True, key=lambda start: length(start) <= room * 0.7), len(starts) - 1)
            self._forgotten = starts[place]
            say(f"(The context is full, so the model forgets the oldest {place + 1} of the turns.)")
