"""From someone's writing to a vector, by gradient.

Each excerpt is the reply to a prompt that already gives its subject, so what is left to learn is how it is written.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from ..backends.tokenizer import Tokenizer
from ..contrast.writing import Passage
from ..core.errors import Error
from ..core.progress import note
from .conversation import Conversation
from .examples import Example, shuffled, verbatim
from .material import material
from .supervised import Supervised
from .task import Task
from .text_checks import words

_STEPS = 24
_IN_A_STEP = 4
_MOST_EPOCHS = 2  # more would learn the excerpts by heart
_OPENING_STRESS = 0.5  # of a teacher's, since an excerpt may begin anywhere
_FEWEST_WORDS = 300
_EXCERPT_CHARACTERS = 200
_EXCERPT_TOKENS = 64
_SUBJECT_WORDS = 3
_SENTENCE = re.compile(r""".+?(?:[.!?]["'’”)]*\s+|[。！？]|\Z)""", re.DOTALL)


class Imitation(Supervised):
    def __init__(self, task: Task, passages: Sequence[Passage]) -> None:
        random, most = np.random.default_rng(task.seed), task.scaled(_STEPS) * _IN_A_STEP
        examples = excerpts(task.model.tokenizer, passages, most, random)
        note(f"Excerpts: {len(examples):,}. Paragraphs and messages read: {len(passages):,}.")
        order = shuffled(examples, random)
        starts = range(0, min(most, _MOST_EPOCHS * len(examples)), _IN_A_STEP)
        batches = [[each.stressing_opening(_OPENING_STRESS) for each in islice(order, _IN_A_STEP)] for _ in starts]
        super().__init__(task, batches, "Training from writing")


def check_enough(passages: Sequence[Passage]) -> None:
    if (count := sum(len(words(each.text[:9999])) for each in passages[:_FEWEST_WORDS])) < _FEWEST_WORDS:
        raise Error(f"A manner of writing shows in {_FEWEST_WORDS} words at least, and these texts have {count}.")


def excerpts(
    tokenizer: Tokenizer, passages: Sequence[Passage], most: int, random: np.random.Generator
) -> list[Example]:
    """Up to so many, from all over the passages."""
    sample = [passages[index] for index in random.permutation(len(passages))[: 8 * most].tolist()]
    pieces = [piece for passage in sample for piece in islice(_pieces(passage), 8 * most)]
    counts = Counter(word for piece in pieces for word in words(piece.text))
    examples = []
    for piece in (pieces[index] for index in random.permutation(len(pieces))[:most].tolist()):
        rarest = sorted(dict.fromkeys(words(piece.text)), key=lambda word: (counts[word], -len(word)))
        subject = ", ".join(random.permutation(rarest[:_SUBJECT_WORDS]).tolist())
        asked = piece.answers or str(random.choice(material()["subject_requests"])).format(subject)
        reply = tokenizer.encode_part(tokenizer.as_text(piece.text, with_markup=True))[:_EXCERPT_TOKENS]
        examples.append(verbatim(tokenizer.encode_chat(asked[-_EXCERPT_CHARACTERS:]), reply, Conversation(asked)))
    return examples


def _pieces(passage: Passage) -> Iterator[Passage]:
    """Runs of whole sentences. Only the first answers what was said before."""
    text, answers = "", passage.answers
    for sentence in _SENTENCE.finditer(passage.text):
        text += sentence[0][: 4 * _EXCERPT_CHARACTERS]
        if len(text) >= _EXCERPT_CHARACTERS * 0.75:
            yield Passage(text.strip(), answers)
            text, answers = "", None
    if text.strip():
        yield Passage(text.strip(), answers)
