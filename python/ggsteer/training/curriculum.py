"""Which questions a sentence is taught on, and in which settings the steered model meets them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle, islice

import numpy as np

from ..backends.tokenizer import Tokenizer
from .examples import Example, shuffled
from .material import material
from .recipe import Recipe
from .writer import Question

IN_A_STEP = 3  # examples of the behaviour, beside one factual question
# A small model cannot say whether a sentence is for all replies or for one task, so its English wording has to.
_FOR_A_TASK = re.compile(r"(?i)^(when|whenever|if|in|for)\b|\b(emails?|stories|poems|recipes|summaries)\b")
_ABOUT_CODE = re.compile(r"(?i)\b(code|coding|functions?|programs?|scripts?|docstrings?|variables?|indent\w*)\b")
_FOR_ALL = re.compile(
    r"(?i)\b(every|each|all|any) (of )?(your )?(answer|repl|response|message|topic|subject)|\bMorse\b"
)


def _is(scope: re.Pattern[str], recipe: Recipe) -> bool:
    return not recipe.questions and not _FOR_ALL.search(recipe.sentence) and bool(scope.search(recipe.sentence))


def needs_suited_questions(recipe: Recipe) -> bool:
    """Whether the model has to write some, since the sentence is for a task that nobody has given questions for."""
    return _is(_FOR_A_TASK, recipe) and not _is(_ABOUT_CODE, recipe)


def questions(recipe: Recipe, suited: Sequence[str], seed: int) -> tuple[Iterator[Question], Iterator[Question]]:
    """Endless open questions and factual ones. `suited` are the model's own for the sentence."""
    seeds = count(seed << 32)
    solutions = dict(material()["code_requests"]) if _is(_ABOUT_CODE, recipe) else {}
    for_its_task = [*solutions] or suited
    is_general = not for_its_task
    usual = [text for text in material()["questions"] if is_general or not _ABOUT_CODE.search(text)]
    everyday = (Question(text, next(seeds), is_general) for text in cycle(usual))
    texts = recipe.questions or for_its_task
    own = (Question(text, next(seeds), code=solutions.get(text, "")) for text in cycle(texts)) if texts else everyday
    facts = (Question(text, next(seeds), is_general, *reply) for text, *reply in cycle(material()["facts"]))
    return (next(source) for source in cycle([own, own, own, everyday])), facts


def batches(
    tokenizer: Tokenizer,
    examples: Sequence[Example],
    factual: Sequence[Example],
    random: np.random.Generator,
    first_step: int,
) -> Iterator[list[Example]]:
    """An example comes back in other settings, which a dial has to overcome: another system prompt, earlier turns in
    the model's usual voice, or a user who asks for a plain answer. A batch shares the first two."""
    open_ended, facts = shuffled(examples, random), shuffled(factual, random)
    for step in count(first_step):
        system = str(random.choice(material()["systems"])) if step % 6 == 2 else None
        turns = random.permutation(material()["turns"])[:2].tolist() if step % 6 == 5 else []
        batch = [*islice(open_ended, IN_A_STEP), *islice(facts, 1)]
        asked = [replace(each.asked, earlier=[*turns, *each.asked.earlier]) for each in batch]
        if step:
            asked[0] = replace(asked[0], question=f"{random.choice(material()['pushbacks'])} {asked[0].question}")
        yield [replace(each, prompt=chat.prompt(tokenizer, system)) for each, chat in zip(batch, asked, strict=True)]
