"""Names for dials and their files, from any text."""

from collections.abc import Iterator
from itertools import count


def slug(text: str) -> str:
    """Free of the characters that separate names, strengths and options."""
    return "-".join("".join(each if each.isalnum() or each in "_." else " " for each in text.casefold()).split())


def candidates(text: str) -> Iterator[str]:
    """A short name from the text's first words, and then the same with -2, -3 and so on."""
    stem = slug(" ".join(text.split()[:5]))[:40].strip("-.") or "dial"
    return (f"{stem}-{number}" if number > 1 else stem for number in count(1))
