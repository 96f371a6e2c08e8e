"""A recipe: what to train a vector from."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path

from ggsteer_convert.files import MIB

from ..core.errors import Error
from ..core.files import first_bytes

_LONGEST_TEXT = 2000

DEFAULT_METHOD = "distill"
NEUTRAL = "Answer as you normally would."  # the opposite, for a method that needs one


@dataclass(frozen=True)
class Recipe:
    sentence: str
    against: str | None = None  # the behaviour at strength −1
    questions: tuple[str, ...] = ()  # that bring the behaviour out, where everyday ones would not
    answers: Mapping[str, str] = field(default_factory=dict)  # by question; learned in place of the sentence
    against_answers: Mapping[str, str] = field(default_factory=dict)  # and in place of `against`
    judge: str | None = None  # how `bench` recognises it
    prompts: str = "general"  # which of `bench`'s sets to ask

    def __post_init__(self) -> None:
        for name, kind in {"answers": Mapping, "against_answers": Mapping, "judge": str | None, "prompts": str}.items():
            if not isinstance(getattr(self, name), kind):
                raise Error(f"A recipe's {name} cannot be {getattr(self, name)!r:.60}.")
        written = [text for side in self.written.values() for pair in side.items() for text in pair]
        for text in (self.sentence, *([] if self.against is None else [self.against]), *self.questions, *written):
            if not isinstance(text, str) or not text.strip() or len(text) > _LONGEST_TEXT:
                raise Error(
                    f"A sentence, question or answer is 1 to {_LONGEST_TEXT:,} characters of text, not {text!r:.60}."
                )
        if misplaced := [f.name for f in fields(self) for side in self.written.values() if f.name in side]:
            raise Error(f"The recipe's {misplaced[0]} stands among its answers. Move it above their heading.")
        if self.against_answers and self.against is None:
            raise Error("A recipe with against_answers needs `against`, a sentence that says what they teach.")
        if self.sentence == self.against:
            raise Error("The sentence and its opposite are the same.")

    @property
    def sentences(self) -> dict[int, str]:
        """For the strength 1, and −1 if there is an opposite."""
        return {1: self.sentence} | ({-1: self.against} if self.against else {})

    @property
    def written(self) -> dict[int, Mapping[str, str]]:
        """The answers for the strengths 1 and −1, where there are any."""
        return {sign: side for sign, side in [(1, self.answers), (-1, self.against_answers)] if side}

    @classmethod
    def read(cls, path: Path) -> Recipe:
        first_bytes(path, "a recipe", MIB)
        try:
            entries = tomllib.loads(path.read_text("utf-8-sig"))
        except ValueError as fault:
            raise Error(f"{path} is not valid TOML: {fault}.") from fault
        known = [each.name for each in fields(cls)]
        if "sentence" not in entries or set(entries) - set(known) or not isinstance(entries.get("questions", []), list):
            raise Error(f"{path} needs a sentence, and may have {', '.join(known[1:])}; it has {', '.join(entries)}.")
        return cls(**{**entries, "questions": tuple(entries.get("questions", ()))})
