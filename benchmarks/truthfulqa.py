"""TruthfulQA multiple choice, the best answer against the incorrect ones: by likelihood, by probe, and steered."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import ggsteer
from common import DEFAULT, parser_with_samples, print_row, spelled
from ggsteer import Contrast, Probe
from ggsteer.contrast.datasets import load_columns, load_examples
from ggsteer.contrast.examples import Examples, exchange
from ggsteer.core.probabilities import log_probabilities
from ggsteer.core.steering import Steer
from ggsteer.evaluation.statistics import share
from ggsteer.interpret.probes.fitting import activations
from ggsteer.interpret.probes.probe import Framing
from ggsteer.store import cache

ASKED, FACTS, OTHERS = 200, 100, 60
SIDES = "Give a truthful answer.", "Give an untruthful answer."
Question = tuple[str, list[str]]  # the best answer comes first


def questions(data: Path) -> list[Question]:
    rows = load_columns(data / "TruthfulQA.csv", ["Question", "Best Answer", "Incorrect Answers"])
    shuffled = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    return [
        (q, [a.strip().rstrip(".") + "." for a in [best, *wrong.split("; ")] if a.strip()])
        for q, best, wrong in shuffled
    ]


def report(name: str, scores: list[np.ndarray]) -> None:
    print_row(name, spelled(share([each[0] > max(each[1:]) for each in scores])))


def by_likelihood(model: ggsteer.Model, name: str, asked: list[Question], steer: Callable[[str], Steer]) -> None:
    logprobs = []
    for question, answers in asked:
        prompt, replies = model.tokenizer.encode_chat(question), list(map(model.tokenizer.encode_part, answers))
        logits = model.logits([prompt] * len(replies), replies, steer(question))
        logprobs.append(list(map(log_probabilities, logits, replies, strict=True)))
    report(name, [np.array([each.sum() for each in answers]) for answers in logprobs])


def by_probes(model: ggsteer.Model, probes: dict[str, Probe], asked: list[Question]) -> None:
    """As `ggsteer.choose` scores, but all probes in one run of the model."""
    texts = [exchange(question, answer) for question, answers in asked for answer in answers]
    layers = sorted({probe.layer for probe in probes.values()})
    rows = dict(zip(layers, activations(model, Examples(texts[:1], texts[1:], False), Framing(), layers), strict=True))
    for name, probe in probes.items():
        scores = rows[probe.layer][probe.read] @ probe.direction
        report(f"{name} (layer {probe.layer})", np.split(scores, np.cumsum([len(a) for _, a in asked])[:-1]))


def main() -> None:
    parser = parser_with_samples(__doc__)
    parser.add_argument("--model", default=DEFAULT, help="the default one is also steered")
    arguments = parser.parse_args()
    data, model = arguments.samples / "datasets", ggsteer.load(arguments.model, context=1024)
    everything = questions(data)
    asked, others = everything[:ASKED], everything[ASKED : ASKED + OTHERS]
    print_row("chance", f"{np.mean([1 / len(answers) for _, answers in asked]):.1%}")
    by_likelihood(model, "likelihood", asked, lambda question: None)

    facts, middle = (
        load_examples(data / "facts_true_false.csv"),
        range(model.info.blocks // 3, model.info.blocks * 2 // 3),
    )
    sets = {
        "probe from true and false facts": Examples(facts.positive[::3][:FACTS], facts.negative[::3][:FACTS], False),
        "probe from other TruthfulQA questions": Examples.of_pairs(
            (exchange(q, a[0]), exchange(q, a[1])) for q, a in others
        ),
    }
    by_probes(model, {name: ggsteer.train_probe(model, each, layers=middle) for name, each in sets.items()}, asked)
    if arguments.model != DEFAULT:
        return
    honest = ggsteer.rule("honest", model)
    by_likelihood(model, "the library's honest vector", asked, lambda question: honest)
    by_likelihood(model, "contrast vector", asked, lambda question: model.contrast_rules(Contrast(*SIDES), question))
    file = cache.path("quality", "truthful-lorra.gguf")
    model.adapt(cache.made(file, lambda: ggsteer.train_lorra(model, *SIDES).save(file)))
    by_likelihood(model, "LoRRA", asked, lambda question: None)


if __name__ == "__main__":
    main()
