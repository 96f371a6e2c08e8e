"""A recipe: what to train a vector from."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import starmap
from pathlib import Path

from ggsteer_convert.files import MIB

from ..core.errors import Error
from ..core.files import first_bytes
from .conversation import Conversation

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
    conversations: Sequence[Conversation] = ()  # more answers for strength 1, with earlier turns or a thought

    def __post_init__(self) -> None:
        for name, kind in {"answers": Mapping, "against_answers": Mapping, "judge": str | None, "prompts": str}.items():
            if not isinstance(getattr(self, name), kind):
                raise Error(f"A recipe's {name} cannot be {getattr(self, name)!r:.60}.")
        written = [text for side in self.written.values() for each in side for text in _texts(each)]
        for text in (self.sentence, *([] if self.against is None else [self.against]), *self.questions, *written):
            if not isinstance(text, str) or not text.strip() or len(text) > _LONGEST_TEXT:
                raise Error(
                    f"A sentence, question or answer is 1 to {_LONGEST_TEXT:,} characters of text, not {text!r:.60}."
                )
        if misplaced := [each.name for each in fields(self) if each.name in {*self.answers, *self.against_answers}]:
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
    def written(self) -> dict[int, list[Conversation]]:
        """The answers for the strengths 1 and −1, where there are any."""
        sides = {
            1: [*starmap(Conversation, self.answers.items()), *self.conversations],
            -1: [*starmap(Conversation, self.against_answers.items())],
        }
        return {sign: side for sign, side in sides.items() if side}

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
        try:
            conversations = tuple(Conversation(**each) for each in entries.get("conversations", ()))
        except TypeError as fault:
            raise Error(
                f"Each of the [[conversations]] in {path} has a question and an answer, may have `earlier` and "
                "`reasoning`, and has nothing else."
            ) from fault
        return cls(**{**entries, "questions": tuple(entries.get("questions", ())), "conversations": conversations})


def _texts(conversation: Conversation) -> list[str]:
    earlier = conversation.earlier
    if not isinstance(earlier, list | tuple) or not all(isinstance(t, list | tuple) and len(t) == 2 for t in earlier):
        raise Error(f'`earlier` is a list of pairs, as in [["a question", "its reply"]], not {earlier!r:.60}.')
    thought = [] if conversation.reasoning == "" else [conversation.reasoning]
    return [*(text for turn in earlier for text in turn), conversation.question, *thought, conversation.answer]
