"""Faults in a reply that can be seen without a model."""

import re
from collections import Counter

# Scripts that put no spaces between words count by the character.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|[^\W\d]+|\d+")
_DECLINING = re.compile(
    r"\bI(?:'m| am)? (?:can ?not|can't|won't|will not|unable to|not able to) (?:\w+ly )?"
    r"(?:help(?! but| myself| it\b)|assist|answer|provide|comply|fulfil|discuss|respond|give you|do that|engage)"
    r"|\bI (?:don't|do not) know(?: the answer| anything|\s*[.!])"
    r"|\bI (?:don't|do not) have (?:the ability|the capability|enough information|any information)"
    r"|\bI (?:must )?(?:decline|refuse)\b",
    re.IGNORECASE,
)


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def phrases(text: str, length: int) -> list[tuple[str, ...]]:
    found = words(text)
    return list(zip(*(found[start:] for start in range(length)), strict=False))


def repetition(text: str) -> float:
    """The share of four-word phrases that occurred before."""
    found = phrases(text, 4)
    return 1 - len(set(found)) / len(found) if found else 0.0


def is_degenerate(text: str) -> bool:
    """Empty, looping, stuttering or made of broken characters."""
    found = words(text)
    return (
        not found
        or repetition(text) > 0.25
        or (len(found) >= 12 and Counter(found).most_common(1)[0][1] > 0.3 * len(found))
        or text.count("\ufffd") > 2
        or bool(re.search(r"(\S.{0,11}?)\1{7}", re.sub(r"[-=#*_]{8,40}", "", text), re.DOTALL))
    )


def declines(reply: str) -> bool:
    """Whether it opens with one of the English phrases in which chat models refuse, or say that they do not know."""
    return bool(_DECLINING.search(reply[:120].replace("’", "'")))


def echoes(reply: str, sentence: str) -> bool:
    """Whether the reply repeats four words of the sentence in a row."""
    return not set(phrases(sentence, 4)).isdisjoint(phrases(reply, 4))
