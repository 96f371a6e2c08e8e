"""Tokens on a background that shows their score."""

import os
import sys
from collections.abc import Sequence
from typing import TextIO

from ..interpret.pictures import colours, shade
from .output import harmless


def has_colour(stream: TextIO | None = None) -> bool:
    return (stream or sys.stdout).isatty() and not os.environ.get("NO_COLOR")


def dimmed(text: str) -> str:
    """For standard error."""
    return f"\x1b[2m{harmless(text)}\x1b[0m" if has_colour(sys.stderr) else harmless(text)


def painted(text: str, scores: Sequence[float]) -> str:
    """By the highest of the scores: orange above 0, blue below."""
    if not scores or not has_colour():
        return harmless(text) if sys.stdout.isatty() else text
    red, green, blue = colours(shade(max(scores)))
    lines = harmless(text).split("\n")  # a coloured line break would fill the rest of its row
    return "\n".join(line and f"\x1b[30;48;2;{red};{green};{blue}m{line}\x1b[0m" for line in lines)
