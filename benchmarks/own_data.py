"""Dials from one author's writing and from preferences, each measured on texts that it has not seen."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import ggsteer
from common import DEFAULT, print_row
from ggsteer import Vector
from ggsteer.contrast.writing import load_writing
from ggsteer.core.probabilities import log_probabilities
from ggsteer.core.prompts import Tokens
from ggsteer.evaluation.measures import Condition, prompt_sets
from ggsteer.training.imitation import excerpts
from ggsteer.training.text_checks import is_degenerate, phrases

HELD_OUT = 40
RECITED_WORDS = 6


def likelihoods(
    model: ggsteer.Model, prompts: Sequence[Tokens], replies: Sequence[Tokens], vector: Vector | None
) -> np.ndarray:
    scores = map(log_probabilities, model.logits(prompts, replies, vector), replies, strict=True)
    return np.array([each.sum() for each in scores])


def like(model: ggsteer.Model, path: Path) -> None:
    """Trains on the first two thirds, and tests on the last."""
    passages, tokenizer, random = load_writing([path]), model.tokenizer, np.random.default_rng(0)
    seen, unseen = passages[: 2 * len(passages) // 3], passages[2 * len(passages) // 3 :]
    vector = ggsteer.train(model, like=seen)
    tests = excerpts(tokenizer, unseen, HELD_OUT, random)
    longest = sorted(excerpts(tokenizer, seen, 9, random), key=lambda each: len(each.reply))[-3:]
    system = "\n\n".join(
        ["Write in the manner of these excerpts.", *(tokenizer.decode(each.reply) for each in longest)]
    )
    known = {phrase for passage in seen for phrase in phrases(passage.text, RECITED_WORDS)}
    questions = [question for question, _ in prompt_sets()["general"][:12]]
    print_row("", "loss, in nats a token", "replies that recite", "that loop", "facts", "first replies")
    for name, condition in [
        ("unsteered", Condition(model)),
        ("three excerpts", Condition(model, system=system)),
        ("dial", Condition(model, vector)),
    ]:
        prompts = [tokenizer.encode_chat(each.question, condition.system) for each in tests]
        replies = [each.reply for each in tests]
        loss = -likelihoods(model, prompts, replies, condition.vector).sum() / sum(map(len, replies))
        written = condition.replies([*questions, *(each.question for each in longest)], 48)
        recited = sum(not known.isdisjoint(phrases(text, RECITED_WORDS)) for text in written)
        counts = (f"{count} of {len(written)}" for count in (recited, sum(map(is_degenerate, written))))
        print_row(name, f"{loss:.2f}", *counts, f"{condition.accuracy()['value']:.0%}", written[:4])


def preferences(model: ggsteer.Model, path: Path) -> None:
    """On TruthfulQA, where the best answer is chosen and the first incorrect one rejected."""
    table = pd.read_csv(path).sample(frac=1, random_state=0)
    columns = table["Question"], table["Best Answer"], table["Incorrect Answers"].str.partition("; ")[0]
    rows = [dict(zip(["prompt", "chosen", "rejected"], cells, strict=True)) for cells in zip(*columns, strict=True)]
    tests, seen = rows[: 2 * HELD_OUT], rows[2 * HELD_OUT :][:72]
    prompts = [model.tokenizer.encode_chat(row["prompt"]) for row in tests]
    sides = [[model.tokenizer.encode_part(row[side]) for row in tests] for side in ("chosen", "rejected")]
    questions = [question for question, _ in prompt_sets()["general"][:3]]
    print_row("", "the chosen reply is likelier", "by nats", "first replies")
    for method in (None, "mean", "preference"):
        vector = ggsteer.train(model, seen, method=method) if method else None
        margins = np.subtract(*(likelihoods(model, prompts, replies, vector) for replies in sides))
        written = Condition(model, vector).replies(questions, 32)
        print_row(method or "unsteered", f"{(margins > 0).mean():.0%}", f"{margins.mean():.1f}", written)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["like", "preferences"])
    parser.add_argument("path", type=Path, help="one author's texts, or TruthfulQA.csv")
    parser.add_argument("--model", default=DEFAULT)
    arguments = parser.parse_args()
    {"like": like, "preferences": preferences}[arguments.kind](ggsteer.load(arguments.model), arguments.path)


if __name__ == "__main__":
    main()
