"""Names for dials and their files, from any text."""

from collections.abc import Iterator
from itertools import count


def slug(text: str) -> str:
    """Free of the characters that separate names, strengths and options."""
    return "-".join("".join(each if each.isalnum() or each in "_." else " " for each in text.casefold()).split())


def short_name(text: str) -> str:
    return slug(" ".join(text.split()[:5]))[:40].strip("-.") or "dial"


def numbered(name: str) -> Iterator[str]:
    """The name, and then the same with -2, -3 and so on."""
    return (f"{name}-{number}" if number > 1 else name for number in count(1))
