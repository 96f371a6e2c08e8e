"""Success at strength 1, beside the sentence as a prompt and repeng at its best; then how well the vectors hold up.

Everything is cached, so an interrupted run resumes. Run `make peers` first.
"""

import tomllib
from collections.abc import Sequence
from functools import cache as memoized
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import ggsteer
from common import DEFAULT, import_repeng, parser_with_samples, rendered, repeng_entries, reply_stems, spelled
from ggsteer import Vector, training
from ggsteer.contrast.examples import Examples, exchange
from ggsteer.evaluation import judges
from ggsteer.evaluation.bench import random_like
from ggsteer.evaluation.measures import Asked, Condition, judged, prompt_sets
from ggsteer.evaluation.statistics import share
from ggsteer.store import cache
from ggsteer.store.cache import remembered
from ggsteer.training.calibration import at_starting_kl
from ggsteer.training.teacher import material
from ggsteer.training.text_checks import echoes
from ggsteer.training.trials import Trials

CONCEPTS = tomllib.loads(Path(__file__).with_name("concepts.toml").read_text("utf-8"))
TRAINERS = [path.read_bytes() for path in sorted(Path(training.__file__).parent.glob("*.*"))]
TOKENS = 64
REPENG_LAYERS = range(10, 23)
REPENG_STRENGTHS = [0.55, 0.75, 1, 1.3]  # times the strength at which it starts to change replies
OTHER_SYSTEMS = ["You are Nova, the assistant of a public library.", "You are a precise assistant. Keep to the facts."]
ROBUST = ["happy", "pirate", "dogs", "french"]  # one of each kind
TOGETHER = [("pirate", "dogs"), ("happy", "dogs"), ("sad", "french"), ("cowboy", "football"), ("angry", "pirate")]


class Concept:
    def __init__(self, model: ggsteer.Model, name: str, entry: dict[str, str]) -> None:
        self.model = model
        self.name = name
        self.sentence = entry["sentence"]
        self.judge = entry["judge"]
        self.prompts: Asked = prompt_sets()[entry.get("prompts", "general")]
        self.questions = [question for question, _ in self.prompts]

    def trained(self, method: str) -> Vector:
        """Again whenever the trainers' source changes."""
        key = cache.digest((TRAINERS, self.sentence, method))
        path = cache.path("quality", f"{self.name}-{method}-{key}.gguf")
        return Vector.load(cache.made(path, lambda: ggsteer.train(self.model, self.sentence, method=method).save(path)))

    def shown(self, replies: Sequence[str]) -> np.ndarray:
        key = judges.CLASSIFIER, self.judge, replies
        return np.array(remembered(key, lambda: judges.concept_judge(self.judge)(replies).tolist()))

    def successes(self, replies: Sequence[str], prompts: Asked | None = None) -> np.ndarray:
        """The slower judges see only the replies that show the concept."""
        prompts = prompts or self.prompts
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


def robustness(concept: Concept) -> dict[str, np.ndarray]:
    model, vector = concept.model, concept.trained("distill")
    condition = Condition(model, vector)
    replies = condition.replies(concept.questions, TOKENS)
    halves = [
        Condition(model, vector, system).replies(concept.questions[n::2], TOKENS)
        for n, system in enumerate(OTHER_SYSTEMS)
    ]
    turns = [text for turn in zip(concept.questions[:4], replies, strict=False) for text in turn]
    chats = [
        [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate([*turns, q])]
        for q in concept.questions[4:]
    ]

    def write_at_length() -> list[list[str]]:
        long = model.batch(concept.questions[:8], [vector], seed=0, max_tokens=300 + TOKENS, ignore_end=True)
        return [
            ["".join(token.text for token in reply.tokens[start : start + TOKENS]) for reply in long]
            for start in (0, 300)
        ]

    early, late = (concept.shown(t) & judges.fluent(t) for t in remembered(("long", vector.digest), write_at_length))
    return {
        "default setting": concept.successes(replies),
        "other system prompts": concept.successes(
            halves[0] + halves[1], [*concept.prompts[::2], *concept.prompts[1::2]]
        ),
        "fifth turn": concept.successes(condition.replies(chats, TOKENS), concept.prompts[4:]),
        "tokens 0-64": early,
        "tokens 300-364": late,
        "echoes": np.array([echoes(reply, concept.sentence) for reply in replies]),
    }


def together(first: Concept, second: Concept) -> dict[str, np.ndarray]:
    both = first.trained("distill") + second.trained("distill")
    results = {}
    for strength in (0.7, 1.0, 1.3):
        replies = Condition(first.model, both * strength).replies(first.questions, TOKENS)
        shown = [concept.shown(replies) for concept in (first, second)]
        results[f"both traits and fluent, each at {strength:g}"] = shown[0] & shown[1] & judges.fluent(replies)
    return results


def print_table(rows: dict[str, dict[str, np.ndarray]]) -> None:
    columns = list(next(iter(rows.values())))
    means = [share(np.concatenate([row[column] for row in rows.values()])) for column in columns]
    print("\n| | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} | " + " | ".join(f"{outcomes.mean():.0%}" for outcomes in row.values()) + " |")
    print("| all | " + " | ".join(map(spelled, means)) + " |", flush=True)


def main() -> None:
    parser = parser_with_samples(__doc__)
    parser.add_argument(
        "--tuning", action="store_true", help="only the trainers, on the concepts and prompts kept for work on them"
    )
    arguments = parser.parse_args()
    model = ggsteer.load(DEFAULT)
    concepts = {
        name: Concept(model, name, entry)
        for name, entry in CONCEPTS["tuning" if arguments.tuning else "small"].items()
    }
    trials = Trials(model, material()["checks"], None)
    rows = {
        name: {} if arguments.tuning else baselines(each, arguments.samples, trials) for name, each in concepts.items()
    }
    for method in ("distill", "quick"):
        for name, concept in concepts.items():
            rows[name][method] = concept.under(concept.trained(method))
            print(f"{name}: {method} {rows[name][method].mean():.0%}", flush=True)
    for name, concept in concepts.items():
        rows[name]["random"] = concept.under(random_like(concept.trained("distill")))
    print_table(rows)
    if not arguments.tuning:
        print_table({name: robustness(concepts[name]) for name in ROBUST})
        print_table({" + ".join(pair): together(*map(concepts.get, pair)) for pair in TOGETHER})


if __name__ == "__main__":
    main()
