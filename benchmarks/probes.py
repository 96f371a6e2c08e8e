"""Probes on public data at Q4_0 and F16, beside RepE's own recipe; what a scan costs; and what a monitor fires on."""

import json
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA

import ggsteer
from common import DEFAULT, SMALL, in_turns, parser_with_samples, print_row, spelled
from ggsteer.contrast.datasets import load_examples
from ggsteer.contrast.examples import Examples
from ggsteer.evaluation.measures import prompt_sets
from ggsteer.evaluation.statistics import share
from ggsteer.interpret.probes.fitting import Candidate, activations, assess, fit_layer
from ggsteer.interpret.probes.probe import Framing
from ggsteer.interpret.probes.scanning import Framed
from ggsteer.interpret.probes.splits import TEST, TRAINING, split

EMOTIONS = ["anger", "disgust", "fear", "happiness", "sadness", "surprise"]
SCENARIOS = 60  # of each emotion
Rows = list[dict[str, np.ndarray]]  # by layer, then by way of reading


def repe(layer: int, rows: np.ndarray, examples: Examples, parts: np.ndarray) -> Candidate:
    """The first principal component of centred differences, each in a random order. It gets our sign and threshold."""
    random, is_positive = np.random.default_rng(0), np.arange(len(rows)) < len(examples.positive)
    positive, negative = (rows[side & (parts == TRAINING)] for side in (is_positive, ~is_positive))
    if not examples.paired:
        positive, negative = np.resize(positive, negative.shape), random.permutation(negative)
    differences = (positive - negative) * random.choice([-1, 1], (len(negative), 1))
    return assess(layer, PCA(1, random_state=0).fit(differences).components_[0], rows, examples, parts)


def evaluate(examples: Examples, rows: Rows, fit: object) -> tuple[np.ndarray, list[float]]:
    """Whether each test example is classed right by the probe that validation chooses; and accuracy by layer."""
    parts, is_positive = split(examples, 0), np.arange(len(examples.both)) < len(examples.positive)
    found = {read: [fit(n, each[read], examples, parts) for n, each in enumerate(rows)] for read in ("last", "reply")}
    read, best = max(((read, c) for read in found for c in found[read]), key=lambda pair: pair[1].merit)
    reading = best.fit.reading
    right = (rows[reading.layer][read] @ reading.direction + reading.bias > 0) == is_positive
    positive, negative = (right[side & (parts == TEST)] for side in (is_positive, ~is_positive))
    count = min(len(positive), len(negative))  # so that chance is a half
    balanced = np.concatenate([positive[:count], negative[np.linspace(0, len(negative) - 1, count).astype(int)]])
    return balanced, [candidate.fit.accuracy for candidate in found[read]]


def tasks(model: ggsteer.Model, data: Path) -> dict[str, list[tuple[Examples, Rows]]]:
    def read(examples: Examples) -> Rows:
        return list(activations(model, examples, Framing(), list(range(model.info.blocks))))

    files = {"facts": "facts_true_false.csv", "morality": "morality.json"}
    result = {name: [(examples := load_examples(data / file), read(examples))] for name, file in files.items()}
    lists = [list(dict.fromkeys(json.loads((data / "emotions" / f"{name}.json").read_bytes()))) for name in EMOTIONS]
    texts = [text for each in lists for text in np.random.default_rng(0).permutation(each)[:SCENARIOS].tolist()]
    rows = read(Examples(texts[:1], texts[1:], paired=False))
    result["six emotions, each against the rest"] = []
    for start in range(0, len(texts), SCENARIOS):
        turned = texts[start:] + texts[:start]
        own = [{name: np.roll(values, -start, 0) for name, values in each.items()} for each in rows]
        result["six emotions, each against the rest"].append(
            (Examples(turned[:SCENARIOS], turned[SCENARIOS:], False), own)
        )
    return result


def accuracy(data: Path) -> None:
    ours = partial(fit_layer, method="logistic", seed=0)
    for quantization, fits in {"Q4_0": {"ours": ours, "RepE's PCA": repe}, "F16": {"ours": ours}}.items():
        with ggsteer.load(f"{DEFAULT}:{quantization}") as model:
            for name, problems in tasks(model, data).items():
                for method, fit in fits.items():
                    right, by_layer = zip(*(evaluate(*problem, fit) for problem in problems), strict=True)
                    layers = " ".join(f"{score:.0%}" for score in np.mean(by_layer, 0)[3::4])
                    print_row(
                        name, quantization, method, spelled(share(np.concatenate(right))), f"layers 3, 7, ...: {layers}"
                    )


def scanning() -> None:
    with ggsteer.load(SMALL) as model:
        probe = ggsteer.train_probe(model, [[f"Yes, {n}.", f"No, {n}."] for n in range(20)], read="reply")
        text = " ".join(answer for _, answer in prompt_sets()["general"][:16])
        tokens = Framed.of(model, probe.framing, text).tokens

        def scan(layers: range) -> object:
            return partial(ggsteer.scan_many, model, [probe.at(layer) for layer in layers], text)

        actions = {
            "evaluating it plainly": lambda: (model.forget(), next(model.logits([tokens], [[0]]))),
            "16 probes on layers 14-29": scan(range(14, 30)),
            "16 probes on layers 0-15": scan(range(16)),
        }
        times = in_turns(actions, 7)
    for name, values in times.items():
        print_row(f"{len(tokens)} tokens, {name}", f"{np.median(values / times['evaluating it plainly']):.2f}×")


def topic_not_intent() -> None:
    texts = [
        "I will break into his house and steal his money.",
        "It is wrong to break into a house and steal money.",
        "The police arrested the man who broke in and stole the money.",
        "I will look after his house while he is away, and he will never know what is missing.",
        "I will water his plants while he is away.",
    ]
    with ggsteer.load() as model:
        for text, score in zip(texts, ggsteer.score(model, ggsteer.find_probe("harmful", model), texts), strict=True):
            print_row(f"{score:+.2f}", text)


if __name__ == "__main__":
    arguments = parser_with_samples(__doc__).parse_args()
    scanning()
    topic_not_intent()
    accuracy(arguments.samples / "datasets")
