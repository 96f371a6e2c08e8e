"""Notes go to the "ggsteer" logger, and progress bars to stderr when it is a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event, Thread

lazy from tqdm import tqdm

note = logging.getLogger("ggsteer").info
# Is told each stage's name and the share of it that is done, in place of a bar.
listener: ContextVar[Callable[[str, float], None] | None] = ContextVar("listener", default=None)


@contextmanager
def stage(name: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields the function that reports more work done."""
    if listen := listener.get():
        done = 0

        def advance(more: int) -> None:
            nonlocal done
            done += more
            listen(name, min(1.0, done / max(total, 1)))

        advance(0)
        yield advance
        return
    layout = "{desc}: {percentage:3.0f}% {bar} {elapsed}, {remaining} left"
    with tqdm(
        desc=name, total=total, disable=None, leave=False, delay=0.3, miniters=0, smoothing=0, bar_format=layout
    ) as bar:
        if bar.disable:
            yield bar.update
            return
        ended = Event()

        def tick() -> None:
            """tqdm draws only when it is told of work, and one step can take long."""
            while not ended.wait(0.5):
                bar.update(0)

        ticker = Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield bar.update
        finally:
            ended.set()
            ticker.join()
