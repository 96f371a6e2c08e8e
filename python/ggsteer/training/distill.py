"""From a sentence to a vector, by gradient: a draft from the teacher's replies, then corrections to what it writes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from ggsteer_convert import Array

from ..core import progress
from ..core.vector import Vector
from . import anchors, curriculum, loops, teacher
from .anchors import Anchors
from .conversation import Conversation
from .estimate import Estimate, Speed
from .examples import Batch, Example, kept_replies, stand_in, verbatim, whole_reply
from .material import material
from .recipe import Recipe
from .task import Task
from .writer import Question

_QUESTIONS = 6, 2  # open and factual, in each round
_SUITED = 12
_STEPS = 4, 5, 4
_RATES = 0.021, 0.018, 0.013
_OVERSHOOT = 1.15  # of the draft as it writes, so that its faults show
_UNLOOPING_STEPS, _UNLOOPING_RATE = 4, 0.0075  # at most; a dial that does not loop takes none

type _Side = tuple[list[Example], list[Example]]  # of the behaviour, and factual ones


class Distill:
    def __init__(self, task: Task, recipe: Recipe) -> None:
        self._task = task
        self._recipe = recipe
        self._fit = task.gradient_fit("Training from a sentence")
        most_written = max(map(len, recipe.written.values()), default=0)
        fewest_steps = math.ceil(most_written / curriculum.IN_A_STEP)  # so that each round sees every answer
        self._steps = [max(fewest_steps, task.scaled(steps)) for steps in _STEPS]
        self._taught = {sign: text for sign, text in recipe.sentences.items() if sign not in recipe.written}
        tokenizer = task.model.tokenizer
        self._written = {
            sign: [verbatim([], whole_reply(tokenizer, each.reply(tokenizer)), each) for each in conversations]
            for sign, conversations in recipe.written.items()
        }

    def estimate(self, speed: Speed) -> Estimate:
        model, sides = self._task.model, len(self._recipe.sentences)
        open_ended, factual = next(self._rounds([]))
        questions = [*open_ended, *factual]
        stand_ins = [
            stand_in(model.tokenizer.encode_chat(q.text), q.reply_tokens, Conversation(q.text)) for q in questions
        ]
        side = self._written.get(1) or stand_ins[: len(open_ended)], stand_ins[len(open_ended) :]
        brief = [stand_in(each.prompt, 6) for each in stand_ins]
        short = Anchors(brief[:2], brief[-1:], [], brief[-2:-1])
        step = self._fit.timed(self._batches({1: side}, short.by_step(np.random.default_rng(0)), 6, 0))
        stages = [("Reading", anchors.seconds(model, speed, sum(self._steps)))]
        for round_, steps in enumerate(self._steps):
            writing = (teacher.seconds(model, speed, text, questions, round_ > 0) for text in self._taught.values())
            stages += [
                *(("Writing examples", seconds) for seconds in writing),
                ("Fitting", sides * steps * step.seconds),
            ]
        if self._taught:  # as if the dial needed one step
            writing_alone = 2 * speed.writing(len(open_ended), loops.REPLY_TOKENS)
            stages += [("Curing loops", len(self._taught) * (writing_alone + step.seconds))]
        return Estimate(stages, step.memory, step.gpu_memory)

    def fit(self) -> Array:
        task, recipe = self._task, self._recipe
        kept = Anchors.of(task.model, sum(self._steps)).by_step(np.random.default_rng(task.seed))
        needs_own = 1 in self._taught and curriculum.needs_suited_questions(recipe)
        suited = (
            teacher.write_questions(task.model, recipe.sentence, task.scaled(_SUITED), task.seed) if needs_own else []
        )
        rounds = self._rounds(suited)
        everyday = material()["questions"][: task.scaled(2 * _QUESTIONS[1])] if self._written else []
        staying = kept_replies(task.model, everyday)
        written = {sign: (examples, staying) for sign, examples in self._written.items()}

        draft = None
        sides: dict[int, _Side] = {}
        for round_, (steps, rate) in enumerate(zip(self._steps, _RATES, strict=True)):
            earlier, sides = sides, self._teach(next(rounds), draft)
            for sign, (examples, factual) in earlier.items():
                sides[sign][0].extend(examples[: len(sides[sign][0])])
                sides[sign][1].extend(factual)
            batches = self._batches(sides | written, kept, steps, round_)
            directions = self._fit.run(batches, rate, is_last=round_ == len(_RATES) - 1)
            draft = self._vector(directions) * _OVERSHOOT
        return self._without_loops(directions, rounds, kept) if self._taught else directions

    def _without_loops(self, directions: Array, rounds: Iterator[list[list[Question]]], kept: Iterator[Batch]) -> Array:
        looping = list(self._taught)
        with progress.stage("Curing loops", _UNLOOPING_STEPS) as advance:
            for (open_ended, _), anchored in zip(islice(rounds, _UNLOOPING_STEPS), kept, strict=False):
                questions = [each.text for each in open_ended]
                for sign in [*looping]:
                    if examples := loops.corrections(self._task.model, self._vector(directions) * sign, questions):
                        batch = [replace(example, sign=sign) for example in (*examples, *anchored)]
                        directions = self._fit.step(batch, _UNLOOPING_RATE)
                    else:
                        looping.remove(sign)
                advance(1)
        return directions

    def _vector(self, directions: Array) -> Vector:
        return Vector(dict(zip(self._task.layers, directions, strict=True)))

    def _rounds(self, suited: Sequence[str]) -> Iterator[list[list[Question]]]:
        sources = curriculum.questions(self._recipe, suited, self._task.seed)
        while True:
            yield [list(islice(each, self._task.scaled(n))) for each, n in zip(sources, _QUESTIONS, strict=True)]

    def _teach(self, questions: list[list[Question]], draft: Vector | None) -> dict[int, _Side]:
        open_ended, factual = questions
        sides = {}
        for sign, sentence in self._taught.items():
            examples = teacher.teach(self._task.model, sentence, [*open_ended, *factual], draft and draft * sign)
            sides[sign] = examples[: len(open_ended)], examples[len(open_ended) :]
        return sides

    def _batches(self, sides: Mapping[int, _Side], kept: Iterator[Batch], steps: int, round_: int) -> list[Batch]:
        """The signs take turns."""
        random = np.random.default_rng([self._task.seed, round_])
        tokenizer, first_step = self._task.model.tokenizer, sum(self._steps[:round_])
        sources = {sign: curriculum.batches(tokenizer, *side, random, first_step) for sign, side in sides.items()}
        return [
            [replace(example, sign=sign) for example in (*next(source), *anchored)]
            for anchored in islice(kept, steps)
            for sign, source in sources.items()
        ]
