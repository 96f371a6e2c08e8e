"""Replies that show a behaviour and still answer, with the probabilities behind each token, for a vector to imitate."""

from collections.abc import Sequence
from itertools import batched

import numpy as np

from ..backends.interface import Backend
from ..backends.tokenizer import Tokenizer
from ..core import progress
from ..core.errors import Error
from ..core.prompts import Tokens, after_turns
from ..core.vector import Vector
from .estimate import Speed
from .examples import KEPT_TOKENS, Example, kept_replies
from .material import material
from .writer import Question, Writer


def check_can_teach(model: Backend) -> None:
    if model.tokenizer.template is None:
        raise Error(f"{model.info.name} has no chat template, so it cannot follow a sentence. Train it from --data.")


def prompted(tokenizer: Tokenizer, question: str, sentence: str) -> Tokens:
    """The sentence as a user would put it in a prompt, with no demonstrations."""
    return tokenizer.encode_chat(f"{question}\n\nAs you answer: {sentence}", sentence or None)


def teach(model: Backend, sentence: str, questions: Sequence[Question], student: Vector | None = None) -> list[Example]:
    """With a `student`, the steered model writes most tokens, and the teacher shows it the way out of its mistakes."""

    def work(own: Sequence[Question]) -> list[Example]:
        examples = []
        with progress.stage("Writing examples", sum(each.reply_tokens for each in own)) as advance:
            for writers in _groups(model, sentence, own, student is not None):
                prompts = [prompt for writer in writers for prompt in writer.prompts]
                steers = [steer for writer in writers for steer in [*[None] * (len(writer.prompts) - 1), student]]
                starts = np.cumsum([len(writer.prompts) for writer in writers[:-1]], dtype=int)
                with model.branches(prompts, steers) as branches:
                    while going := sum(not writer.has_ended for writer in writers):
                        rows = np.split(branches.logits(), starts)
                        tokens = [writer.write(logits) for writer, logits in zip(writers, rows, strict=True)]
                        branches.extend([token for token, runs in zip(tokens, rows, strict=True) for _ in runs])
                        advance(going)
                examples += [writer.example() for writer in writers]
        return examples

    shown = iter(model.spread(work, [each for each in questions if each.brings_it_out]))
    kept = iter(kept_replies(model, [each.text for each in questions if not each.brings_it_out]))
    return [next(shown if each.brings_it_out else kept) for each in questions]


def seconds(model: Backend, speed: Speed, sentence: str, questions: Sequence[Question], has_student: bool) -> float:
    """About how long `teach` takes."""

    def work(own: Sequence[Question]) -> list[float]:
        groups = _groups(model, sentence, own, has_student)
        prompts = [prompt for writers in groups for writer in writers for prompt in writer.prompts]
        writing = (
            speed.writing(
                sum(len(each.prompts) for each in writers), max(each.question.reply_tokens for each in writers)
            )
            for writers in groups
        )
        return [speed.reading(prompts, model.shares_prefixes(max(map(len, prompts), default=0))) + sum(writing)]

    shown = [each for each in questions if each.brings_it_out]
    kept = speed.plain_replies(len(questions) - len(shown), KEPT_TOKENS)
    return max(model.spread(work, shown), default=0.0) + kept


def write_questions(model: Backend, sentence: str, count: int, seed: int) -> list[str]:
    """Up to so many that suit the sentence, for a behaviour that everyday ones would not bring out."""
    wording = "Rule: {}\nWrite a short request to an assistant who has this rule."
    turns = [(wording.format(rule), request) for rule, request in material()["suited_requests"]]
    tokenizer, random = model.tokenizer, np.random.default_rng(seed)
    prompts = [tokenizer.encode_chat(after_turns(turns, wording.format(sentence)))] * count
    written = model.greedy(prompts, None, 24, lambda logits: logits + random.gumbel(size=logits.shape))
    texts = (tokenizer.spoken(each).strip() for each in written if tokenizer.ends_reply(each[-1]))
    return list(dict.fromkeys(filter(None, texts)))


def _groups(model: Backend, sentence: str, questions: Sequence[Question], has_student: bool) -> list[Sequence[Writer]]:
    """Of as many as can write at once."""
    writers = [Writer(model.tokenizer, sentence, question, has_student) for question in questions]
    runs = max((len(writer.prompts) for writer in writers), default=1)
    return list(batched(writers, max(1, model.most_branches // runs), strict=False))
