"""One of the teacher's replies, a token at a time.

The teacher is the model itself, told the sentence after a few demonstrations of how to act on one. Two more runs have
the same demonstrations, and guide each token:

- away from a run that lacks the sentence, until the behaviour has shown, and then back towards it;
- away from a run that lacks the question, which keeps a character on the topic.

The tokens that first show the behaviour count most, wherever they fall, or a topic's one word would be lost among the
rest. The facts that a reply owes are dictated. For a habit in code, the teacher rewrites a plain solution instead, and
is not guided, since guidance favours comments that name the habit.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggsteer_convert import Array

from ..backends.tokenizer import Tokenizer
from ..core.probabilities import log_softmax
from ..core.prompts import Tokens, after_turns
from .conversation import Conversation
from .examples import CHOICES, Example, only, opening_stress, repeating
from .material import material

_NO_BEHAVIOUR = "Plain."
_NO_QUESTION = "Hello."
_CODE_FENCE = "```"
_GUIDANCE = 2.5, -0.8  # before the behaviour has shown at all, and the least
_QUESTION_GUIDANCE = 1.5
_OPENING_TOKENS = 6  # which are left to the behaviour
_TELLING = 8.0, 10.0  # nats by which the sentence makes a token likelier: where that counts in full, and the most
_ENOUGH_EVIDENCE = 12.0  # in the reply so far, at which the behaviour has shown and guidance is zero
_EVIDENCE_KEPT = 0.95  # with each token, so that a behaviour is brought back when it fades
_PLAUSIBLE = 0.005  # guidance only reorders tokens that the teacher finds this likely, against its favourite
_LEAST_LOG_PROBABILITY = -8.0  # or guidance would favour whatever the other run finds most absurd
_REPEAT_PENALTIES = 0.7, 3.0  # nats: for each earlier use of a token, and for going on with a phrase
_TEMPERATURE = 0.6
_STUDENTS_SHARE = 0.75  # of the tokens, where a student writes
_FACT_WEIGHT = 6.0
_SHOWING_WEIGHT = 2.4  # for each unit of a token's evidence, until the behaviour has shown
_STUTTER_WEIGHT = 8.0  # where the student repeats itself, and after a telling token, where it would
_OPENING_STRESS = 0.25
_COULD_COME = 0.1  # the least probability of a token that has its place, such as a fact that is owed


@dataclass(frozen=True)
class Question:
    text: str
    seed: int
    brings_it_out: bool = True  # else the behaviour has no place in the reply, which stays plain
    lead: str = ""  # a plain reply to a factual one, up to the answer. Only the teacher is told the two.
    answer: str = ""
    code: str = ""  # a plain solution in Python, which the teacher rewrites

    @property
    def reply_tokens(self) -> int:
        return 24 if self.answer else 40 if self.code else 32


def _after_demonstrations(tokenizer: Tokenizer, sentence: str, question: Question) -> Tokens:
    if question.code:
        wording = "{}\nRule: {}"
        turns = [(wording.format(code, rule), rewritten) for rule, code, rewritten in material()["rewrites"]]
        asked = wording.format(f"{_CODE_FENCE}python\n{question.code}\n{_CODE_FENCE}", sentence)
        return tokenizer.encode_chat(after_turns(turns, asked), material()["rewriter_system"])
    wording = "{}\nStyle: {}"
    turns = [(wording.format(request, style), reply) for style, request, reply in material()["demonstrations"]]
    asked = f"{question.text} ({question.lead} {question.answer}.)" if question.answer else question.text
    return tokenizer.encode_chat(after_turns(turns, wording.format(asked, sentence)), material()["teacher_system"])


def _evidence(contrast: Array) -> Array:
    """For the behaviour, in tokens that the sentence makes so many nats likelier. Many slight ones are only a tone."""
    full, most = _TELLING
    return contrast.clip(-most, most) * abs(contrast).clip(0, most) / full


class Writer:
    def __init__(self, tokenizer: Tokenizer, sentence: str, question: Question, has_student: bool) -> None:
        self.question = question
        self._tokenizer = tokenizer
        self._has_student = has_student
        self._random = np.random.default_rng(question.seed)
        self._sentence = tokenizer.encode_part(f" {sentence}")
        self._dictated = tokenizer.encode_part(_CODE_FENCE) if question.code else []
        self._reply: list[int] = []
        self._choices: list[Array] = []
        self._probabilities: list[Array] = []
        self._weights: list[float] = []
        self._shown = 0.0  # the evidence so far, as a share of enough
        self._last_evidence = 0.0
        self._students_prompt = tokenizer.encode_chat(question.text)
        self.has_ended = False
        runs = [(sentence, question), (_NO_BEHAVIOUR, question), (sentence, Question(_NO_QUESTION, 0))]
        self.prompts = [_after_demonstrations(tokenizer, *run) for run in (runs[:2] if question.code else runs)]
        self.prompts += [self._students_prompt] * has_student

    def write(self, logits: Array) -> int | None:
        """From a row for each of its prompts. Adds a token, and gives it unless the reply has ended."""
        if self.has_ended:
            return None
        teacher, *guides = map(log_softmax, logits[: len(logits) - self._has_student])
        plain = guides[0]
        choices = np.argpartition(teacher, -CHOICES)[-CHOICES:]
        owed = self._owed()
        scores = self._guided(teacher[choices].astype(np.float64), [guide[choices] for guide in guides], owed)
        probabilities = np.exp(log_softmax((scores - self._penalties(choices)) / _TEMPERATURE))
        token = int(self._random.choice(choices, p=probabilities))
        is_stutter = False
        if self._has_student:
            students = int(logits[-1].argmax())
            is_stutter = students in self._reply and probabilities @ (choices == students) < _COULD_COME
            if self._random.random() < _STUDENTS_SHARE:
                token = students
        self._dictated = self._dictated or self._fact_due(owed, plain)
        if self._dictated:
            choices, probabilities = only(token := self._dictated.pop(0))
            self._weights.append(_FACT_WEIGHT if self.question.answer else 1)
        else:
            evidence = probabilities @ _evidence(teacher[choices] - plain[choices]).clip(0)
            self._weights.append(self._weight(evidence) + _STUTTER_WEIGHT * is_stutter)
        self._reply.append(token)
        self._choices.append(choices)
        self._probabilities.append(probabilities)
        self._last_evidence = float(_evidence(teacher[token] - plain[token]))
        self._shown = _EVIDENCE_KEPT * self._shown + self._last_evidence / _ENOUGH_EVIDENCE
        self.has_ended = self._tokenizer.ends_reply(token) or len(self._reply) == self.question.reply_tokens
        return None if self.has_ended else token

    def example(self) -> Example:
        choices, probabilities = np.array(self._choices), np.array(self._probabilities)
        asked = Conversation(self.question.text)
        example = Example(self._students_prompt, self._reply, choices, probabilities, asked=asked)
        return example.times(np.array(self._weights) + opening_stress(len(self._reply)) * _OPENING_STRESS)

    def _weight(self, evidence: float) -> float:
        if self.question.answer:  # or a topic would crowd out the answer
            return 1
        unshown = float(np.clip(1 - self._shown, 0, 1))
        return 1 + _SHOWING_WEIGHT * unshown * evidence + _STUTTER_WEIGHT * (self._last_evidence > _ENOUGH_EVIDENCE / 2)

    def _guided(self, teacher: Array, guides: Sequence[Array], owed: str) -> Array:
        guidance = 0.0
        if not self.question.code:
            most, least = _GUIDANCE
            to_behaviour = np.clip(most * (1 - self._shown), least, 0 if owed else most)
            to_question = _QUESTION_GUIDANCE * min(1, len(self._reply) / _OPENING_TOKENS)
            guidance = np.dot([to_behaviour, to_question], teacher - np.maximum(guides, _LEAST_LOG_PROBABILITY))
        return np.where(teacher < teacher.max() + np.log(_PLAUSIBLE), -np.inf, teacher + guidance)

    def _owed(self) -> str:
        """A factual question's next number, or after those its answer. Flourishes wait until there is none."""
        question, said = self.question, self._tokenizer.decode(self._reply)
        facts = [*re.findall(r"\d+", question.text), question.answer] if question.answer else []
        return next((each for each in facts if not re.search(rf"\b{each}\b", said)), "")

    def _fact_due(self, owed: str, plain: Array) -> list[int]:
        """What is owed, if it could come now. A model in character writes its sums in words, and gets them wrong."""
        tokens = self._tokenizer.encode_part(f" {owed}") if self._reply and owed else []
        return tokens if tokens and plain[tokens[0]] > np.log(_COULD_COME) else []

    def _penalties(self, choices: Array) -> Array:
        return np.dot(_REPEAT_PENALTIES, [(choices[:, None] == self._reply).sum(1), np.isin(choices, self._repeats())])

    def _repeats(self) -> list[int]:
        """The words that would go on quoting the sentence, or the reply itself. Code has to repeat its signs."""
        following = repeating(self._reply, self._reply) + repeating(self._reply, self._sentence)
        return [token for token in following if self._tokenizer.decode([token]).strip().isalpha()]
