"""What every method that trains from a sentence is given, and the teacher's examples for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from ..backends.interface import Backend
from ..core.vector import Vector
from . import supervised, teacher
from .estimate import Speed
from .recipe import Recipe
from .teacher import GROUP, TeacherExample, TeacherPrompt


@dataclass(frozen=True)
class Task:
    model: Backend
    recipe: Recipe
    layers: list[int]
    effort: float
    seed: int
    device: str | None

    def prompts(self, questions_by_round: Sequence[int], strict: bool = False) -> list[list[TeacherPrompt]]:
        """For each round, so many questions times the effort. No round repeats another's."""
        recipe = self.recipe
        everyday = cycle(teacher.material()["questions"])
        own = cycle(recipe.questions) if recipe.questions else everyday
        questions = (next(source) for source in cycle([own, own, own, everyday]))
        fewest_groups = math.ceil(max(map(len, recipe.written.values()), default=1) / supervised.ANSWERS_IN_A_GROUP)
        counts = (GROUP * max(fewest_groups, round(count * self.effort / GROUP)) for count in questions_by_round)
        return [
            teacher.prompts_for(recipe, list(islice(questions, count)), 2 * self.seed + number, strict)
            for number, count in enumerate(counts)
        ]

    def examples(self, prompts: Sequence[TeacherPrompt], student: Vector | None = None) -> list[TeacherExample]:
        """One for each prompt, in order: from the recipe's written answers where it has any, else from the teacher."""
        supervised_by_sign = {
            sign: supervised.from_answers(self.model, [each for each in prompts if each.sign == sign], answers)
            for sign, answers in self.recipe.written.items()
        }
        others = self._for_teacher(prompts)
        taught = iter(teacher.teach(self.model, others, student) if others else ())
        return [next(supervised_by_sign.get(each.sign, taught)) for each in prompts]

    def writing_seconds(self, speed: Speed, prompts: Sequence[TeacherPrompt], has_student: bool = False) -> float:
        """About how long `examples` takes."""
        return teacher.seconds(self.model, speed, self._for_teacher(prompts), has_student)

    def stand_ins(self, prompts: Sequence[TeacherPrompt]) -> list[TeacherExample]:
        """As long as the real examples will be, to time a step with."""
        return [teacher.stand_in(self.model, each) for each in prompts]

    def _for_teacher(self, prompts: Sequence[TeacherPrompt]) -> list[TeacherPrompt]:
        return [each for each in prompts if each.sign not in self.recipe.written]
