"""Setting a monitor's threshold for a chosen rate of false alarms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

from ...backends.interface import Backend
from ...core import progress
from ...core.errors import Error, finite
from ...core.prompts import Prompt
from ...core.steering import Monitor, Reading
from ...store.cache import digest, remembered
from ...training.material import material
from .probe import Probe

_USUAL_RATE = 0.05
_FEWEST_REPLIES = 40


def monitor(
    model: Backend,
    probe: Reading,
    false_alarms: float | None = None,
    *,
    stop: bool = False,
    prompts: Sequence[Prompt] | None = None,
    max_tokens: int = 128,
    window: int = Monitor.window,
) -> Monitor:
    """Gives a `Monitor` for `watch`, which fires on about `false_alarms` of the replies to ordinary `prompts`.

    By default that is 0.05 at most: a Probe then never fires below 0, where it says that its concept is absent.
    The model answers them once, or everyday questions by default, in up to `max_tokens`, and the result is cached.
    """
    lowest = 0.0 if false_alarms is None and isinstance(probe, Probe) else -math.inf
    false_alarms = check_rate(_USUAL_RATE if false_alarms is None else false_alarms)
    if isinstance(prompts, str) or (prompts is not None and not prompts):
        raise Error("`prompts` is a list of ordinary prompts.")
    draft = Monitor(probe.layer, probe.direction, probe.bias, metadata=probe.metadata, window=window, stop=stop)
    count = max(_FEWEST_REPLIES, math.ceil(2 / false_alarms))
    pool = prompts or material()["questions"]
    asked = list(islice(cycle(pool), max(count, len(prompts or ()))))

    def measure() -> list[float]:
        progress.note(f"Setting the monitor's threshold on {len(asked)} ordinary replies, once.")
        peaks, at_once = [], min(model.most_branches, len(pool))  # a repeated prompt needs another seed
        with progress.stage("Answering", len(asked)) as advance:
            for start in range(0, len(asked), at_once):
                some = asked[start : start + at_once]
                answer = model.answers if model.tokenizer.template else partial(model.batch, raw=True)
                replies = answer(some, watch=[probe], seed=start, max_tokens=max_tokens)
                peaks += [peak(draft, [token.readings[0] for token in reply.tokens]) for reply in replies]
                advance(len(some))
        return peaks

    reading = digest((probe.layer, probe.direction.tobytes(), probe.bias))
    peaks = remembered(("peaks", model.stamp, reading, asked, max_tokens, window), measure)
    return replace(draft, threshold=max(lowest, conformal_threshold(peaks, false_alarms)))


def check_rate(false_alarms: float) -> float:
    if not 0.001 <= finite(false_alarms, "The rate of false alarms") <= 0.5:
        raise Error(f"The rate of false alarms goes from 0.001 to 0.5, not {false_alarms:g}.")
    return false_alarms


def conformal_threshold(scores: Sequence[float], rate: float) -> float:
    """A new score like these is above it with a probability of `rate` at most, given at least 1 / `rate` of them."""
    return sorted(scores)[min(len(scores), math.ceil((len(scores) + 1) * (1 - rate))) - 1]


def peak(watcher: Monitor, readings: list[float]) -> float:
    """The highest level that it reaches over a reply."""
    ends = range(1, len(readings) + 1)
    return max((watcher.level(readings[:end], end == len(readings)) for end in ends), default=-math.inf)
