"""Sharing one model among threads, a pass at a time."""

import threading

from .context import PASS_ROWS

_FEWEST_ROWS = 32  # in a slice; fewer would waste most of a pass on fetching the weights


class Turns:
    """A re-entrant lock that its holder cannot take straight back while another thread waits, as it can an RLock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._next = threading.RLock()
        self._seconds: float | None = None
        self.slice_rows = PASS_ROWS
        """How much of a long text to read in one turn."""

    @property
    def is_mine(self) -> bool:
        return self._lock._is_owned()  # type: ignore[attr-defined]

    def limit(self, seconds: float) -> None:
        """From now on, slices are cut to take about this long. Their size then varies, and with it the rounding."""
        self._seconds, self.slice_rows = seconds, _FEWEST_ROWS

    def took(self, rows: int, seconds: float) -> None:
        if self._seconds and rows >= _FEWEST_ROWS:
            self.slice_rows = max(_FEWEST_ROWS, min(PASS_ROWS, int(rows * self._seconds / seconds)))

    def __enter__(self) -> None:
        if self.is_mine:
            self._lock.acquire()
            return
        with self._next:
            self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
