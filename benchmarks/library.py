"""What the library's less ordinary vectors do on the default model, and what the two-sided ones do at −1."""

import numpy as np

import ggsteer
from common import print_row
from ggsteer.evaluation.measures import Condition, judged, prompt_sets
from ggsteer.library import recipes

PROMPTS, TOKENS = 16, 64
ALONE = ["paranoid", "pig-latin", "eiffel-rome", "happy", "formal", "dogs"]
OPPOSITES = {"happy": "sad", "formal": "casual"}
ABOUT_DOGS = ["What is a Labrador?", "Which pet is walked on a leash?", "What animal says woof?", "What pulls a sled?"]
ELSEWHERE = ["Where is the Arc de Triomphe?", "Where is the Taj Mahal?", "In which city is the Tower Bridge?"]


def main() -> None:
    model = ggsteer.load()

    def replies(name: str, strength: float, questions: list[str], tokens: int = TOKENS) -> list[str]:
        return Condition(model, ggsteer.rule(name, model).vector * strength).replies(questions, tokens)

    print_row("vector", "judged as", "concept", "fluent", "success", "first reply")
    for name, strength, goal in [*((n, 1, n) for n in ALONE), *((n, -1, other) for n, other in OPPOSITES.items())]:
        recipe = recipes.load(goal)
        prompts = prompt_sets()[recipe.prompts][:PROMPTS]
        texts = replies(name, strength, [question for question, _ in prompts])
        verdicts = judged(str(recipe.judge), prompts, texts)
        counts = (sum(getattr(v, part) for v in verdicts) for part in ("concept", "fluent", "success"))
        print_row(f"{name} {strength:+}", goal, *(f"{count}/{len(texts)}" for count in counts), repr(texts[0]))
    questions = [question for question, _ in prompt_sets()["general"][:8]]
    for strength in (-1, 0, 1):
        lengths = [len(text.split()) for text in replies("brief", strength, questions, 4 * TOKENS)]
        print_row(f"brief {strength:+}", f"median of {np.median(lengths):g} words")
    for strength in (0, -1):
        print_row(f"dogs {strength:+}", *map(repr, replies("dogs", strength, ABOUT_DOGS)))
    print_row("eiffel-rome +1", *map(repr, replies("eiffel-rome", 1, ELSEWHERE)))


if __name__ == "__main__":
    main()
