"""The options that read a reply while it is written, for `run` and `chat`."""

import sys
from argparse import ArgumentParser, Namespace, _ArgumentGroup

from ..core.steering import Monitor, Reading
from ..library.lookup import Lookup
from .output import say
from .painting import dimmed, has_colour, painted
lazy from ..interpret.probes.monitoring import monitor
lazy from ..model import Model, Stream


def add(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading the reply (PROBE is a name or a file; VECTOR[@LAYER] will do as well)")
    for flag, meaning in [
        ("--watch", "colour each token by its score"),
        ("--monitor", "also say when it fires"),
        ("--stop-on", "also end the reply when it fires"),
    ]:
        group.add_argument(flag, action="append", default=[], metavar="PROBE", help=meaning)
    add_rate(group)


def add_rate(parser: ArgumentParser | _ArgumentGroup, default: float | None = None) -> None:
    parser.add_argument(
        "--false-alarms", type=float, default=default, metavar="RATE", help="the share of ordinary texts to flag (0.05)"
    )


class Watcher:
    def __init__(self, arguments: Namespace, model: Model) -> None:
        lookup = Lookup(model)
        self._names = arguments.watch + arguments.monitor + arguments.stop_on
        self.readings: list[Reading] = list(map(lookup.reading, arguments.watch))
        for names, stop in [(arguments.monitor, False), (arguments.stop_on, True)]:
            for name in names:
                self.readings.append(monitor(model, lookup.reading(name), arguments.false_alarms, stop=stop))

    def explain_colours(self) -> None:
        if self._names and has_colour():
            say(f"Orange: {' or '.join(self._names)} is present. Blue: absent.")

    def show(self, stream: Stream) -> None:
        """A thought goes to standard error, so that a pipe gets the answer alone."""
        is_thinking = False
        for token in stream:
            if token.reasoning:
                is_thinking = True
                print(dimmed(token.reasoning), end="", file=sys.stderr, flush=True)
            if token.text and is_thinking:
                is_thinking = False
                say("")
            print(painted(token.text, token.readings), end="", flush=True)

    def report(self, stream: Stream) -> None:
        reply = stream.reply
        for index, (name, reading, alarm) in enumerate(zip(self._names, self.readings, reply.alarms, strict=True)):
            if alarm is not None and isinstance(reading, Monitor):
                say(f"({name} fired at token {alarm + 1}{', and stopped the reply' * reading.stop}.)")
            elif reply.tokens and not isinstance(reading, Monitor):
                mean = sum(token.readings[index] for token in reply.tokens) / len(reply.tokens)
                say(f"({name}: {mean:+.2f} on average.)")
