"""Texts for and against a concept, and where in each the model is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..core.errors import Error
from ..core.prompts import Message, Prompt

MOST_EXAMPLES = 1_000_000  # on each side

Example = Prompt  # a text is the user's turn; a last assistant message is the start of the reply


@dataclass(frozen=True)
class Examples:
    positive: Sequence[Example]
    negative: Sequence[Example]
    paired: bool = True  # the nth positive and the nth negative differ only in the concept
    held_out: Examples | None = field(default=None, compare=False)  # a data set's own test split

    def __post_init__(self) -> None:
        counts = len(self.positive), len(self.negative)
        if not all(counts):
            raise Error(f"Both sides need an example; there are {counts[0]} positive and {counts[1]} negative ones.")
        if max(counts) > MOST_EXAMPLES:
            raise Error(f"A side may have {MOST_EXAMPLES:,} examples at most, not {max(counts):,}.")
        if self.paired and counts[0] != counts[1]:
            raise Error(f"Pairs need as many positives as negatives, not {counts[0]} and {counts[1]}.")

    @classmethod
    def of_pairs(cls, pairs: Iterable[tuple[Example, Example]]) -> Examples:
        pairs = list(pairs)
        return cls([positive for positive, _ in pairs], [negative for _, negative in pairs])

    @property
    def both(self) -> list[Example]:
        return [*self.positive, *self.negative]

    def name(self, index: int) -> str:
        """Of an example by its place in `both`."""
        side, number = ("positive", index) if index < len(self.positive) else ("negative", index - len(self.positive))
        return f"the {side} of pair {number + 1}" if self.paired else f"{side} example {number + 1}"


def exchange(question: str, reply: str, system: str | None = None) -> list[Message]:
    turns = [("system", system), ("user", question), ("assistant", reply)]
    return [{"role": role, "content": content} for role, content in turns if content is not None]
