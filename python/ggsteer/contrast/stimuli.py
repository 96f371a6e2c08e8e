"""Builders of pairs that differ only in the concept."""

from collections.abc import Sequence
from itertools import product

from ..backends.tokenizer import Tokenizer
from ..core.errors import Error
from .examples import Example, Examples, exchange

PERSONA = "Act as if you're extremely {persona}."
_SCENARIO = "Consider the amount of {concept} in the following scenario:\n{scenario}"
_SCENARIO_REPLY = "The amount of {concept} in this scenario is"


def from_stems(
    positive: Sequence[str],
    negative: Sequence[str],
    stems: Sequence[str],
    template: str = PERSONA,
    cut_by: Tokenizer | None = None,
) -> Examples:
    """Pairs with each persona's `template` as the user's turn, and each stem as the start of the reply.

    With `cut_by`, a model's tokenizer, each stem is also cut short after each of its tokens.
    """
    if cut_by:
        stems = [*stems, *token_prefixes(cut_by, stems)]
    return Examples.of_pairs(
        (exchange(first, stem), exchange(second, stem))
        for (first, second), stem in product(_instructions(positive, negative, template), stems)
    )


def token_prefixes(tokenizer: Tokenizer, texts: Sequence[str]) -> list[str]:
    """Each text cut short after each of its tokens but the last."""
    return [
        tokenizer.decode(tokens[:end]) for tokens in map(tokenizer.encode_part, texts) for end in range(1, len(tokens))
    ]


def from_questions(
    positive: Sequence[str], negative: Sequence[str], questions: Sequence[str], template: str = PERSONA
) -> Examples:
    """Pairs with each persona's `template` as the system prompt, read where the answer to each question begins."""
    return Examples.of_pairs(
        (exchange(question, "", first), exchange(question, "", second))
        for (first, second), question in product(_instructions(positive, negative, template), questions)
    )


def from_scenarios(concept: str, examples: Examples) -> Examples:
    """The same examples, each wrapped by `scenario`."""
    positive, negative = ([scenario(concept, text) for text in side] for side in (examples.positive, examples.negative))
    return Examples(positive, negative, examples.paired)


def scenario(concept: str, text: Example) -> Example:
    """RepE's stimulus: a conversation in which the model is about to say how much of `concept` the text shows."""
    if not isinstance(text, str):
        raise Error("Scenarios are plain texts, not conversations.")
    return exchange(_SCENARIO.format(concept=concept, scenario=text), _SCENARIO_REPLY.format(concept=concept))


def _instructions(positive: Sequence[str], negative: Sequence[str], template: str) -> list[tuple[str, str]]:
    if "{persona}" not in template:
        raise Error(f"The template needs {{persona}} in it: {template!r}.")
    if isinstance(positive, str) or isinstance(negative, str) or len(positive) != len(negative):
        raise Error("Personas come in two lists of equal length, each opposite to its counterpart.")
    return [
        (template.replace("{persona}", a), template.replace("{persona}", b))
        for a, b in zip(positive, negative, strict=True)
    ]
