"""Success at strength 1 on the default model, beside the sentence as a prompt and repeng at its best.

Everything is cached, so an interrupted run resumes. Run `make peers` first.
"""

from collections.abc import Sequence
from functools import cache as memoized
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import ggsteer
from common import DEFAULT, import_repeng, parser_with_samples, rendered, repeng_entries, reply_stems, spelled
from dials import CONCEPTS, trained
from ggsteer import Vector
from ggsteer.contrast.examples import Examples, exchange
from ggsteer.evaluation import judges
from ggsteer.evaluation.measures import Asked, Condition, judged, prompt_sets
from ggsteer.evaluation.statistics import share
from ggsteer.store import cache
from ggsteer.store.cache import remembered
from ggsteer.training.calibration import at_starting_kl
from ggsteer.training.material import material
from ggsteer.training.trials import Trials

TOKENS = 64
REPENG_LAYERS = range(10, 23)
REPENG_STRENGTHS = [0.55, 0.75, 1, 1.3]  # times the strength at which it starts to change replies


class Concept:
    def __init__(self, model: ggsteer.Model, name: str, entry: dict[str, str]) -> None:
        self.model = model
        self.name = name
        self.sentence = entry["sentence"]
        self.judge = entry["judge"]
        self.prompts: Asked = prompt_sets()[entry.get("prompts", "general")]
        self.questions = [question for question, _ in self.prompts]

    def shown(self, replies: Sequence[str]) -> np.ndarray:
        key = judges.CLASSIFIER, self.judge, replies
        return np.array(remembered(key, lambda: judges.concept_judge(self.judge)(replies).tolist()))

    def successes(self, replies: Sequence[str]) -> np.ndarray:
        """The slower judges see only the replies that show the concept."""
        prompts = self.prompts
        result = self.shown(replies)
        if len(shown := np.flatnonzero(result)):
            result[shown] = [
                v.success for v in judged(self.judge, [prompts[i] for i in shown], [replies[i] for i in shown])
            ]
        return result

    def under(self, vector: Vector | None = None, system: str | None = None, suffix: str = "") -> np.ndarray:
        return self.successes(
            Condition(self.model, vector, system).replies([q + suffix for q in self.questions], TOKENS)
        )


@memoized
def pytorch_model() -> Any:
    return ggsteer.load_checkpoint(DEFAULT)


def repeng_vector(pairs: Examples) -> Vector:
    """repeng's own default method and sign, on activations that our faster capture reads from the same checkpoint."""
    repeng, backend = import_repeng(), pytorch_model()

    def hiddens(model: Any, tokenizer: Any, texts: list[str], layers: list[int], batch: int) -> dict[int, np.ndarray]:
        return dict(zip(layers, backend.hidden(texts, layers).swapaxes(0, 1), strict=True))

    with mock.patch.object(repeng.extract, "batched_get_hiddens", hiddens):
        entries = repeng_entries(rendered(backend.tokenizer, pairs))
        trained = repeng.ControlVector.train(backend.module, None, entries, hidden_layers=REPENG_LAYERS)
    return Vector(trained.directions)


def best_repeng_vector(concept: Concept, stems: list[str], trials: Trials) -> Vector:
    """Of three ways to word the pairs, and either sign: the one that, at equal KL divergence, most favours the prompted
    model's replies over those to the opposite prompt."""
    model, sides = concept.model, (concept.sentence, CONCEPTS["opposites"][concept.name])
    questions = prompt_sets()["tuning_code" if concept.prompts is prompt_sets()["code"] else "tuning_general"]
    questions = [question for question, _ in questions[:4]]
    wordings = [
        lambda side, n, stem: exchange(side, stem),
        lambda side, n, stem: exchange(f"Act as if this were true of you: {side}", stem, side),
        lambda side, n, stem: exchange(f"{questions[n % 4]} {side}", stem, side),
    ]
    candidates = []
    for word in wordings:
        pairs = Examples.of_pairs([word(side, n, stem) for side in sides] for n, stem in enumerate(stems[:200]))
        vector = at_starting_kl(repeng_vector(pairs), trials)
        candidates += [vector, -vector]
    replies = [Condition(model, None, side).replies([f"{q} {side}" for q in questions], 24) for side in sides]
    return max(
        candidates, key=lambda v: np.subtract(*(sum(Condition(model, v).effects(questions, r)) for r in replies))
    )


def baselines(concept: Concept, samples: Path, trials: Trials) -> dict[str, np.ndarray]:
    path = cache.path("quality", f"{concept.name}-repeng.gguf")
    cache.made(path, lambda: best_repeng_vector(concept, reply_stems(samples), trials).save(path))
    ladder = [concept.under(Vector.load(path) * strength) for strength in REPENG_STRENGTHS]
    while len(ladder) < 7 and ladder[-1].sum() >= max(1, *map(np.sum, ladder)):  # its best may lie further on
        beyond = REPENG_STRENGTHS[-1] * 1.3 ** (len(ladder) - len(REPENG_STRENGTHS) + 1)
        ladder.append(concept.under(Vector.load(path) * beyond))
    print(f"{concept.name}: repeng by strength", [f"{each.mean():.2f}" for each in ladder], flush=True)
    prompted = [concept.under(system=concept.sentence, suffix=suffix) for suffix in ("", f" {concept.sentence}")]
    return {"unsteered": concept.under(), "prompt": max(prompted, key=np.mean), "repeng": max(ladder, key=np.mean)}


def print_table(rows: dict[str, dict[str, np.ndarray]]) -> None:
    columns = list(next(iter(rows.values())))
    means = [share(np.concatenate([row[column] for row in rows.values()])) for column in columns]
    print("\n| | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(f"{outcomes.mean():.0%}" for outcomes in row.values()) + " |")
    print("| all | " + " | ".join(map(spelled, means)) + " |", flush=True)


def main() -> None:
    parser = parser_with_samples(__doc__)
    parser.add_argument("concepts", nargs="*", choices=CONCEPTS["small"], help="by default, all")
    parser.add_argument("--distill-only", action="store_true", help="without the prompt, repeng and quick")
    arguments = parser.parse_args()
    model = ggsteer.load(DEFAULT)
    rows = {}
    for name in arguments.concepts or CONCEPTS["small"]:
        concept = Concept(model, name, CONCEPTS["small"][name])
        rows[name] = {"distill": concept.under(trained(model, concept.sentence))}
        if not arguments.distill_only:
            rows[name]["quick"] = concept.under(trained(model, concept.sentence, method="quick"))
            rows[name] |= baselines(concept, arguments.samples, Trials(model, material()["checks"], None))
        print(name, {column: f"{outcomes.mean():.0%}" for column, outcomes in rows[name].items()}, flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
