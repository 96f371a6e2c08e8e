"""Sharing one model among threads, a pass at a time."""

import threading

from .context import PASS_ROWS

_TILE = 64  # rows; on a CPU, ggml's attention takes as long for half as many
_FEWEST_ROWS = 8


class Turns:
    """A re-entrant lock that its holder cannot take straight back while another thread waits, as it can an RLock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._next = threading.RLock()
        self._seconds: float | None = None
        self.slice_rows = PASS_ROWS
        """How much of a long text to read in one turn."""
        self.wanted = threading.Event()
        """Breaks off a pass that is longer than a slice."""

    @property
    def is_mine(self) -> bool:
        return self._lock._is_owned()  # type: ignore[attr-defined]

    def limit(self, seconds: float) -> None:
        """From now on, slices are cut to take about this long. Their size then varies, and with it the rounding."""
        self._seconds, self.slice_rows = seconds, _TILE

    def took(self, rows: int, seconds: float) -> None:
        # A short pass that was quick says nothing of a slice deep in a long text.
        if self._seconds and (rows >= self.slice_rows or seconds > self._seconds):
            fitting = rows * self._seconds / seconds
            self.slice_rows = min(PASS_ROWS, _TILE * round(fitting / _TILE) or max(_FEWEST_ROWS, int(fitting)))

    def __enter__(self) -> None:
        if self.is_mine:
            self._lock.acquire()
            return
        with self._next:
            if not self._lock.acquire(blocking=False):
                self.wanted.set()
                self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
