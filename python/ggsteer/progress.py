"""Notes go to the "ggsteer" logger, and progress bars to stderr when it is a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

note = logging.getLogger("ggsteer").info


@contextmanager
def stage(name: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields the function that reports more work done."""
    from tqdm import tqdm

    layout = "{desc}: {percentage:3.0f}% {bar} {elapsed}, {remaining} left"
    with tqdm(desc=name, total=total, disable=None, leave=False, delay=0.3, bar_format=layout) as bar:
        yield bar.update
