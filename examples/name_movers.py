"""Which of GPT-2's attention heads put the right name in "When Mary and John went out, John gave a drink to ..."?

python examples/name_movers.py heads.png

Wang et al. (arXiv:2211.00593) call them name movers, and found 9.9, 9.6 and 10.0. This asks the quantized model.
"""

import sys

import ggsteer

SENTENCE = "When {} and {} went to the {}, {} gave a drink to"
NAMES = ["Mary", "John", "Tom", "James", "Dan", "Sarah", "Martin", "Amy", "Paul", "Anna", "Kate", "David"]
PLACES = ["store", "park", "school", "garden"]


def prompts() -> tuple[list[str], list[str], list[str], list[str]]:
    """The clean ones, the same with three unrelated names, and the right and the wrong answers."""
    rows = []
    for number, place in enumerate(PLACES):
        receiver, giver, *others = (NAMES[(3 * number + step) % len(NAMES)] for step in range(5))
        first, second = (receiver, giver) if number % 2 else (giver, receiver)
        clean, corrupted = SENTENCE.format(first, second, place, giver), SENTENCE.format(*others[:2], place, others[2])
        rows.append((clean, corrupted, f" {receiver}", f" {giver}"))
    return tuple(map(list, zip(*rows, strict=True)))


if __name__ == "__main__":
    model = ggsteer.load("openai-community/gpt2:Q8_0")
    found = ggsteer.patch(model, *prompts(), kind="head")
    for site, effect in found.top(5):
        print(f"head {site.layer}.{site.index} restores {effect:.0%}")
    found.plot(sys.argv[1] if len(sys.argv) > 1 else "heads.png")
