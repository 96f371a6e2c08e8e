"""Notes go to the "ggsteer" logger, and one progress bar for each job to stderr when it is a terminal."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from threading import Event, Thread

lazy from tqdm import tqdm

type Plan = Sequence[tuple[str, float]]  # a job's stages in order, each with the seconds that it should take
type _Report = Callable[[str, float], None]

note = logging.getLogger("ggsteer").info
# Is told the current stage's name and the share of the whole job that is done, in place of a bar.
listener: ContextVar[_Report | None] = ContextVar("listener", default=None)


class _Job:
    def __init__(self, plan: Plan, report: _Report) -> None:
        whole = sum(seconds for _, seconds in plan)
        self._ahead = [(name, seconds / whole) for name, seconds in plan]
        self._report = report
        self._state = plan[0][0], 0.0

    def begin(self, name: str, total: int) -> Callable[[int], None]:
        """A stage that is not planned is a moment's work inside another, and moves nothing."""
        names = [planned for planned, _ in self._ahead]
        if name not in names:
            return lambda more: self._report(*self._state)
        del self._ahead[: names.index(name)]
        start = round(1 - sum(share for _, share in self._ahead), 9)  # or a bar would reckon from 1e-16 done
        share, done = self._ahead.pop(0)[1], 0

        def advance(more: int) -> None:
            nonlocal done
            done += more
            self._state = name, min(1.0, max(self._state[1], start + share * min(1.0, done / max(total, 1))))
            self._report(*self._state)

        return advance


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


@contextmanager
def job(plan: Plan) -> Iterator[None]:
    """The stages inside share one bar."""
    listen = listener.get()
    with nullcontext(listen) if listen else _bar() as report, _job.set(_Job(plan, report)):
        yield


@contextmanager
def stage(name: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields the function that reports more work done. Outside a job, it is one by itself."""
    with nullcontext() if _job.get() else job([(name, 1)]):
        current = _job.get()
        assert current
        advance = current.begin(name, total)
        advance(0)
        yield advance
        advance(total)


def bar_cleared() -> AbstractContextManager[object]:
    """Around a write to the terminal."""
    return tqdm.external_write_mode(sys.stderr) if _job.get() else nullcontext()


@contextmanager
def _bar() -> Iterator[_Report]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda name, done: None
        return
    layout = "{desc}: {percentage:3.0f}% {bar} {elapsed}, {remaining} left"
    with tqdm(total=1.0, leave=False, delay=0.3, miniters=0, smoothing=0, bar_format=layout) as bar:

        def report(name: str, done: float) -> None:
            bar.desc, bar.n = name, done
            bar.update(0)

        with repeating(lambda: bar.update(0), 0.5):  # tqdm draws only when it is told of work, and a step can be long
            yield report


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `action` in another thread at this interval, while the block runs."""
    ended = Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            action()

    thread = Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
