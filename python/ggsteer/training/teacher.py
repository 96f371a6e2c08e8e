"""Replies that show a behaviour and still answer, with the probabilities behind each token, for a vector to imitate.

The teacher is the model itself, told the sentence after a few demonstrations of how to act on one. Two more runs have
the same demonstrations, and guide each token:

- away from a run that lacks the sentence, until the behaviour has shown, and then back towards it;
- away from a run that lacks the question, which keeps a character on the topic.

A few tokens are dictated: the facts that a reply owes, and the start of a block of code.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from ggsteer_convert import Array

from ..backends.interface import Backend
from ..backends.tokenizer import Tokenizer
from ..core import progress
from ..core.errors import Error
from ..core.probabilities import log_softmax
from ..core.prompts import Tokens, after_turns
from ..core.vector import Vector
from .estimate import Speed
from .examples import CHOICES, Example, kept_replies, only
from .material import material

_NO_BEHAVIOUR = "Plain."
_NO_QUESTION = "Hello."
_CODE_FENCE = "```"
_GUIDANCE = 2.5, -0.8  # before the behaviour has shown at all, and the least
_QUESTION_GUIDANCE = 1.5
_OPENING_TOKENS = 6  # which are left to the behaviour
_ENOUGH_EVIDENCE = 14.0  # nats by which the sentence explains the reply so far, at which guidance is zero
_EVIDENCE_KEPT = 0.95  # with each token, so that a behaviour is brought back when it fades
_PLAUSIBLE = 0.005  # guidance only reorders tokens that the teacher finds this likely, against its favourite
_LEAST_LOG_PROBABILITY = -8.0  # or guidance would favour whatever the other run finds most absurd
_REPEAT_PENALTIES = 0.7, 3.0  # nats: for each earlier use of a token, and for going on with a phrase
_TEMPERATURE = 0.6
_STUDENTS_SHARE = 0.75  # of the tokens, where a student writes
_FACT_WEIGHT = 6.0
_COULD_COME = 0.1  # the probability of a fact without the sentence, at which the teacher has to state it
_TASTE = 1.0  # nats of a contrast in code that do not count, or guidance would amplify noise


@dataclass(frozen=True)
class Question:
    text: str
    seed: int
    brings_it_out: bool = True  # else the behaviour has no place in the reply, which stays plain
    lead: str = ""  # a plain reply to a factual one, up to the answer. Only the teacher is told the two.
    answer: str = ""
    is_for_code: bool = False  # where a habit shows in a few tokens, which the reply has to reach

    @property
    def reply_tokens(self) -> int:
        return 24 if self.answer else 40 if self.is_for_code else 32


def check_can_teach(model: Backend) -> None:
    if model.tokenizer.template is None:
        raise Error(f"{model.info.name} has no chat template, so it cannot follow a sentence. Train it from --data.")


def prompted(tokenizer: Tokenizer, question: str, sentence: str) -> Tokens:
    """The sentence as a user would put it in a prompt, with no demonstrations."""
    return tokenizer.encode_chat(f"{question}\n\nAs you answer: {sentence}", sentence or None)


def teach(model: Backend, sentence: str, questions: Sequence[Question], student: Vector | None = None) -> list[Example]:
    """With a `student`, the steered model writes most tokens, and the teacher shows it the way out of its mistakes."""
    runs = 4 if student else 3

    def work(own: Sequence[Question]) -> list[Example]:
        examples = []
        with progress.stage("Writing examples", sum(each.reply_tokens for each in own)) as advance:
            for together in _groups(model, own, runs):
                writers = [_Writer(model.tokenizer, sentence, question) for question in together]
                prompts = [prompt for writer in writers for prompt in writer.prompts[:runs]]
                with model.branches(prompts, [None, None, None, student][:runs] * len(writers)) as branches:
                    while going := sum(not writer.has_ended for writer in writers):
                        rows = np.split(branches.logits(), len(writers))
                        tokens = [writer.write(*logits) for writer, logits in zip(writers, rows, strict=True)]
                        branches.extend([token for token in tokens for _ in range(runs)])
                        advance(going)
                examples += [writer.example() for writer in writers]
        return examples

    shown = iter(model.spread(work, [each for each in questions if each.brings_it_out]))
    kept = iter(kept_replies(model, [each.text for each in questions if not each.brings_it_out]))
    return [next(shown if each.brings_it_out else kept) for each in questions]


def seconds(model: Backend, speed: Speed, sentence: str, questions: Sequence[Question], has_student: bool) -> float:
    """About how long `teach` takes."""
    runs = 4 if has_student else 3

    def work(own: Sequence[Question]) -> list[float]:
        prompts = [prompt for each in own for prompt in _Writer(model.tokenizer, sentence, each).prompts[:runs]]
        writing = (
            speed.writing(runs * len(together), max(each.reply_tokens for each in together))
            for together in _groups(model, own, runs)
        )
        return [speed.reading(prompts, model.shares_prefixes(max(map(len, prompts), default=0))) + sum(writing)]

    return max(model.spread(work, questions), default=0.0)


def write_questions(model: Backend, sentence: str, count: int, seed: int) -> list[str]:
    """Up to so many that suit the sentence, for a behaviour that everyday ones would not bring out."""
    wording = "Rule: {}\nWrite a short request to an assistant who has this rule."
    turns = [(wording.format(rule), request) for rule, request in material()["suited_requests"]]
    tokenizer, random = model.tokenizer, np.random.default_rng(seed)
    prompts = [tokenizer.encode_chat(after_turns(turns, wording.format(sentence)))] * count
    written = model.greedy(prompts, None, 24, lambda logits: logits + random.gumbel(size=logits.shape))
    texts = (tokenizer.spoken(each).strip() for each in written if tokenizer.ends_reply(each[-1]))
    return list(dict.fromkeys(filter(None, texts)))


def _groups(model: Backend, questions: Sequence[Question], runs: int) -> list[Sequence[Question]]:
    return list(batched(questions, max(1, model.most_branches // runs), strict=False))


def _after_demonstrations(tokenizer: Tokenizer, sentence: str, question: Question) -> Tokens:
    wording = "{}\nStyle: {}"
    turns = [(wording.format(request, style), reply) for style, request, reply in material()["demonstrations"]]
    asked = f"{question.text} ({question.lead} {question.answer}.)" if question.answer else question.text
    return tokenizer.encode_chat(after_turns(turns, wording.format(asked, sentence)), material()["teacher_system"])


class _Writer:
    def __init__(self, tokenizer: Tokenizer, sentence: str, question: Question) -> None:
        self._tokenizer = tokenizer
        self._question = question
        self._random = np.random.default_rng(question.seed)
        self._sentence = tokenizer.encode_part(f" {sentence}")
        self._sentence_text = sentence.casefold()
        self._dictated = tokenizer.encode_part(_CODE_FENCE) if question.is_for_code else []
        self._reply: list[int] = []
        self._choices: list[Array] = []
        self._probabilities: list[Array] = []
        self._weights: list[float] = []
        self._evidence = 0.0
        self.has_ended = False
        self.prompts = [  # of the teacher, its two guides and the student
            *(_after_demonstrations(tokenizer, told, question) for told in (sentence, _NO_BEHAVIOUR)),
            _after_demonstrations(tokenizer, sentence, Question(_NO_QUESTION, 0)),
            tokenizer.encode_chat(question.text),
        ]

    def write(self, teacher: Array, plain: Array, unasked: Array, student: Array | None = None) -> int | None:
        """Adds a token, and gives it unless the reply has ended."""
        if self.has_ended:
            return None
        teacher, plain, unasked = map(log_softmax, (teacher, plain, unasked))
        choices = np.argpartition(teacher, -CHOICES)[-CHOICES:]
        scores = self._guided(choices, teacher[choices].astype(np.float64), plain[choices], unasked[choices])
        probabilities = np.exp(log_softmax((scores - self._penalties(choices)) / _TEMPERATURE))
        token = int(self._random.choice(choices, p=probabilities))
        if student is not None and self._random.random() < _STUDENTS_SHARE:
            token = int(student.argmax())
        self._dictated = self._dictated or self._fact_due(plain)
        self._weights.append(_FACT_WEIGHT if self._dictated and self._question.answer else 1)
        if self._dictated:
            choices, probabilities = only(token := self._dictated.pop(0))
        self._reply.append(token)
        self._choices.append(choices)
        self._probabilities.append(probabilities)
        self._evidence = _EVIDENCE_KEPT * self._evidence + float(teacher[token] - plain[token])
        self.has_ended = self._tokenizer.ends_reply(token) or len(self._reply) == self._question.reply_tokens
        return None if self.has_ended else token

    def example(self) -> Example:
        choices, probabilities = np.array(self._choices), np.array(self._probabilities)
        example = Example(self.prompts[-1], self._reply, choices, probabilities, question=self._question.text)
        return example.stressing_opening().times(np.array(self._weights))

    def _guided(self, choices: Array, teacher: Array, plain: Array, unasked: Array) -> Array:
        contrasts = teacher - np.maximum([plain, unasked], _LEAST_LOG_PROBABILITY)
        if self._question.is_for_code:  # a comment that names the habit would pass for it
            pieces = (text.strip().casefold() for text in self._tokenizer.texts(choices.tolist()))
            is_new = [len(each) < 3 or each not in self._sentence_text for each in pieces]
            guidance = np.maximum(contrasts[0] - _TASTE, 0) * is_new
        else:
            most, least = _GUIDANCE
            to_behaviour = np.clip(most * (1 - self._evidence / _ENOUGH_EVIDENCE), least, most)
            to_question = _QUESTION_GUIDANCE * min(1, len(self._reply) / _OPENING_TOKENS)
            guidance = np.dot([to_behaviour, to_question], contrasts)
        return np.where(teacher < teacher.max() + np.log(_PLAUSIBLE), -np.inf, teacher + guidance)

    def _fact_due(self, plain: Array) -> list[int]:
        """A factual question's next number, or after those its answer, if that could come now. A model in character
        would write its sums in words, and get them wrong."""
        question, said = self._question, self._tokenizer.decode(self._reply)
        facts = [*re.findall(r"\d+", question.text), question.answer] if question.answer else []
        owed = next((each for each in facts if not re.search(rf"\b{each}\b", said)), None)
        tokens = self._tokenizer.encode_part(f" {owed}") if owed and self._reply else []
        return tokens if tokens and plain[tokens[0]] > np.log(_COULD_COME) else []

    def _penalties(self, choices: Array) -> Array:
        return np.dot(_REPEAT_PENALTIES, [(choices[:, None] == self._reply).sum(1), np.isin(choices, self._repeats())])

    def _repeats(self) -> list[int]:
        """The words that would go on quoting the sentence, or the reply itself. Code has to repeat its signs."""
        following = (
            source[end]
            for source in (self._reply, self._sentence)
            for end in range(2, len(source))
            if source[end - 2 : end] == self._reply[-2:]
        )
        return [token for token in following if self._tokenizer.decode([token]).strip().isalpha()]
