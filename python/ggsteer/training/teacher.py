"""Replies that show a behaviour and still answer, with the probabilities behind each token, for a vector to imitate.

The teacher is the model itself, told the sentence after a few demonstrations of how to act on one. Two more runs have
the same demonstrations, and guide each token:

- away from a run that lacks the sentence, until the behaviour has shown, and then back towards it;
- away from a run that lacks the question, which keeps a character on the topic.
"""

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
from .examples import CHOICES, Example
from .material import material

_NO_BEHAVIOUR = "Plain."
_NO_QUESTION = "Hello."
_GUIDANCE = 2.5, -0.8  # before the behaviour has shown at all, and the least
_QUESTION_GUIDANCE, _FULL_AFTER = 1.5, 6  # tokens, which leaves the opening to the behaviour
_ENOUGH_EVIDENCE = 10.0  # nats by which the sentence explains the reply so far, at which guidance is zero
_EVIDENCE_KEPT = 0.95  # with each token, so that a behaviour is brought back when it fades
_PLAUSIBLE = 0.005  # guidance only reorders tokens that the teacher finds this likely, against its favourite
_LEAST_LOG_PROBABILITY = -8.0  # or guidance would favour whatever the other run finds most absurd
_REPEAT_PENALTIES = 0.7, 3.0  # nats: for each earlier use of a token, and for going on with a phrase
_TEMPERATURE = 0.6
_STUDENTS_SHARE = 0.75  # of the tokens, where a student writes
_ANSWER_WEIGHT = 3.0


@dataclass(frozen=True)
class Question:
    text: str
    seed: int
    brings_it_out: bool = True  # else the behaviour has no place in the reply, which stays plain
    lead: str = ""  # a plain reply to a factual one, up to the answer. Only the teacher is told the two.
    answer: str = ""

    @property
    def reply_tokens(self) -> int:
        return 24 if self.answer else 32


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

    return model.spread(work, questions)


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
    written: list[list[int]] = [[] for _ in range(count)]
    going = [True] * count
    with model.branches(
        [tokenizer.encode_chat(after_turns(turns, wording.format(sentence)))] * count, [None] * count
    ) as branches:
        for _ in range(24):
            logits = branches.logits()
            tokens = (logits + random.gumbel(size=logits.shape)).argmax(1).tolist()
            for index in np.flatnonzero(going):
                written[index].append(tokens[index])
                going[index] = not tokenizer.ends_reply(tokens[index])
            branches.extend([token if goes else None for token, goes in zip(tokens, going, strict=True)])
    texts = (tokenizer.spoken(each).strip() for each, is_cut in zip(written, going, strict=True) if not is_cut)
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
        self._reply: list[int] = []
        self._choices: list[Array] = []
        self._probabilities: list[Array] = []
        self._evidence = 0.0
        self.has_ended = False
        sentence = sentence if question.brings_it_out else _NO_BEHAVIOUR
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
        probabilities = self._guided(choices, teacher[choices].astype(np.float64), plain[choices], unasked[choices])
        token = int(self._random.choice(choices, p=probabilities))
        if student is not None and self._random.random() < _STUDENTS_SHARE:
            token = int(student.argmax())
        self._reply.append(token)
        self._choices.append(choices)
        self._probabilities.append(probabilities)
        self._evidence = _EVIDENCE_KEPT * self._evidence + float(teacher[token] - plain[token])
        self.has_ended = self._tokenizer.ends_reply(token) or len(self._reply) == self._question.reply_tokens
        return None if self.has_ended else token

    def example(self) -> Example:
        choices, probabilities = np.array(self._choices), np.array(self._probabilities)
        wanted = self._tokenizer.texts(choices[np.arange(len(choices)), probabilities.argmax(1)].tolist())
        answer = self._question.answer.casefold()
        pieces = (text.strip().casefold() for text in wanted)
        spells_answer = [piece in answer and (len(piece) > 2 or piece.isdigit()) for piece in pieces]
        example = Example(self.prompts[-1], self._reply, choices, probabilities, question=self._question.text)
        return example.stressing_opening().times(np.where(spells_answer, _ANSWER_WEIGHT, 1))

    def _guided(self, choices: Array, teacher: Array, plain: Array, unasked: Array) -> Array:
        most, least = _GUIDANCE
        to_behaviour = np.clip(most * (1 - self._evidence / _ENOUGH_EVIDENCE), least, most)
        to_question = _QUESTION_GUIDANCE * min(1, len(self._reply) / _FULL_AFTER)
        contrasts = teacher - np.maximum([plain, unasked], _LEAST_LOG_PROBABILITY)
        scores = teacher + self._question.brings_it_out * np.dot([to_behaviour, to_question], contrasts)
        scores -= np.dot(
            _REPEAT_PENALTIES, [(choices[:, None] == self._reply).sum(1), np.isin(choices, self._repeats())]
        )
        scores[teacher < teacher.max() + np.log(_PLAUSIBLE)] = -np.inf
        return np.exp(log_softmax(scores / _TEMPERATURE))

    def _repeats(self) -> list[int]:
        """The words that would go on quoting the sentence, or the reply itself. Code has to repeat its signs."""
        following = (
            source[end]
            for source in (self._reply, self._sentence)
            for end in range(2, len(source))
            if source[end - 2 : end] == self._reply[-2:]
        )
        return [token for token in following if self._tokenizer.decode([token]).strip().isalpha()]
