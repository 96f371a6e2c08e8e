"""Concepts as directions between words, such as male-female, under the causal inner product."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from ..contrast import scores
from ..contrast.datasets import load_texts
from ..core.errors import Error
from ..core.probabilities import largest, log_softmax
from ..core.progress import note
from ..interpret.pictures import Grid, check_picture, save_grids, save_histograms, visible
from ..interpret.words.word_lists import bundled_pairs
from . import model_options, options
from .commands import add_actions
from .output import add_json, show, show_json, show_table
lazy from ..interpret.words.geometry import Concept, Geometry

_CONCEPT = "a name from `ggsteer words list`, or a file with two words on each line"


def add_options(parser: ArgumentParser) -> None:
    named = {"list": _list, "subspace": _subspace, "overlap": _overlap, "measure": _measure, "intervene": _intervene}
    actions = _, subspace, overlap, measure, intervene = add_actions(parser, named)
    for action in (subspace, overlap):
        action.add_argument("concepts", nargs="*", metavar="CONCEPT", help=f"{_CONCEPT}; all bundled ones by default")
    for action in (measure, intervene):
        action.add_argument("concept", help=_CONCEPT)
    measure.add_argument("-p", "--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    measure.add_argument("--data", type=Path, metavar="FILE", help="contexts that call for the concept's targets")
    measure.add_argument("--against-data", type=Path, metavar="FILE", help="those that call for its bases")
    options.add_text(intervene)
    intervene.add_argument(
        "--strengths",
        type=options.numbers,
        default="0,0.5,1,1.5",
        metavar="A,B,...",
        help="the strengths to show (%(default)s)",
    )
    for action in (subspace, overlap, measure):
        action.add_argument("-o", "--output", type=Path, metavar="FILE", help="a picture: .png, .svg or .pdf")
    for action in actions:
        add_json(action)
    for action in actions[1:]:
        model_options.add_model(action)


def _concepts(geometry: Geometry, sources: list[str]) -> list[Concept]:
    concepts = []
    for source in sources or bundled_pairs():
        try:
            concepts.append(concept := geometry.concept(source))
        except Error as fault:
            if sources:
                raise
            note(str(fault))
            continue
        if concept.dropped:
            note(f"{concept.name}: dropped, as not two single tokens: {', '.join(map('/'.join, concept.dropped))}.")
    if not concepts:
        raise Error("This model's vocabulary holds none of the bundled concepts.")
    return concepts


def _list(arguments: Namespace) -> None:
    """List the bundled concepts."""
    if arguments.json:
        show_json(bundled_pairs())
    else:
        show("\n".join(f"{name:24}{', '.join(map(' → '.join, pairs[:3]))}" for name, pairs in bundled_pairs().items()))


def _subspace(arguments: Namespace) -> None:
    """Test whether a concept's pairs share a direction, against random pairs of tokens.

    ggsteer words subspace male-female my-pairs.txt -o pairs.png
    """
    if arguments.output:
        check_picture(arguments.output)
    with model_options.load_model(arguments) as model:
        geometry = Geometry(model)
        found = [(concept, geometry.subspace(concept)) for concept in _concepts(geometry, arguments.concepts)]
    if arguments.output:
        save_histograms(arguments.output, {c.name: {"random pairs": s.random, "its pairs": s.pairs} for c, s in found})
    rows = [
        {
            "concept": c.name,
            "pairs": len(c.pairs),
            "dropped": c.dropped,
            "projection": s.mean_projection,
            "auroc": s.auroc,
        }
        for c, s in found
    ]
    if arguments.json:
        show_json(rows)
    else:
        cells = [[c.name, str(len(c.pairs)), f"{s.mean_projection:.1f}", f"{s.auroc:.2f}"] for c, s in found]
        show_table(["concept", "pairs", "projection, in random pairs' deviations", "AUROC"], cells)


def _overlap(arguments: Namespace) -> None:
    """Compare concepts' directions, under the causal inner product and the Euclidean one.

    ggsteer words overlap -o overlap.png
    """
    if len(arguments.concepts) == 1:
        raise Error("Name at least two concepts to compare, or none for all the bundled ones.")
    if arguments.output:
        check_picture(arguments.output, page=True)
    with model_options.load_model(arguments) as model:
        geometry = Geometry(model)
        concepts = _concepts(geometry, arguments.concepts)
    names, causal, plain = [c.name for c in concepts], geometry.overlaps(concepts), geometry.overlaps(concepts, False)
    if arguments.output:
        titled = {"Causal": causal, "Euclidean": plain}
        save_grids(arguments.output, *(Grid(f"{name}: absolute cosine", names, names, m) for name, m in titled.items()))
    if arguments.json:
        show_json({"concepts": names, "causal": causal.tolist(), "euclidean": plain.tolist()})
        return
    pairs = sorted(zip(*np.triu_indices(len(names), 1), strict=True), key=lambda pair: -causal[pair])
    rows = [[f"{names[a]}, {names[b]}", f"{causal[a, b]:.2f}", f"{plain[a, b]:.2f}"] for a, b in pairs[:12]]
    medians = [f"{np.median([m[pair] for pair in pairs]):.3f}" for m in (causal, plain) if pairs]
    show_table(["closest concepts", "causal", "Euclidean"], [*rows, ["median of all", *medians]])


def _measure(arguments: Namespace) -> None:
    """Measure in nats how far contexts favour a concept's targets over its bases as the next word.

    ggsteer words measure french-spanish -p "Je pense que" -p "Creo que"
    ggsteer words measure french-spanish --data spanish.txt --against-data french.txt -o languages.png
    """
    sets = {str(path): load_texts(path) for path in (arguments.data, arguments.against_data) if path}
    if bool(sets) == bool(arguments.prompt):
        raise Error("Give the contexts with -p, or with --data.")
    if arguments.output:
        check_picture(arguments.output)
    sets = sets or {"contexts": arguments.prompt}
    with model_options.load_model(arguments) as model:
        geometry = Geometry(model)
        (concept,) = _concepts(geometry, [arguments.concept])
        measured = {name: geometry.measure(concept, texts) for name, texts in sets.items()}
    if arguments.output:
        save_histograms(arguments.output, {concept.name: measured})
    rows = [(text, nats) for name in sets for text, nats in zip(sets[name], measured[name].tolist(), strict=True)]
    auroc = float(scores.auroc(*(side[:, None] for side in measured.values()))[0]) if len(sets) == 2 else None
    if arguments.json:
        show_json({"auroc": auroc, "contexts": [{"text": text, "nats": nats} for text, nats in rows]})
        return
    show_table(["nats", "context"], [[f"{nats:+.2f}", text] for text, nats in rows])
    if auroc is not None:
        show(f"\nAUROC {auroc:.2f}")


def _intervene(arguments: Namespace) -> None:
    """Show the likeliest next words as a concept is added after the final norm.

    ggsteer words intervene male-female -p "Long live the"
    ggsteer chat --steer words:male-female
    """
    text, rows = options.prompt(arguments), []
    with model_options.load_model(arguments) as model:
        geometry, tokens = Geometry(model), options.text_tokens(arguments, model, text)
        (concept,) = _concepts(geometry, [arguments.concept])
        for strength in arguments.strengths:
            probabilities = np.exp(
                log_softmax(next(model.logits([tokens], [[0]], geometry.shift(concept, strength)))[0])
            )
            rows.append(
                (strength, [(model.tokenizer.decode([t]), float(probabilities[t])) for t in largest(probabilities, 5)])
            )
    if arguments.json:
        show_json([{"strength": s, "top": [{"text": t, "probability": p} for t, p in top]} for s, top in rows])
    else:
        cells = [[f"{s:g}", *(f"{visible(t)} {p:.0%}" for t, p in top)] for s, top in rows]
        show_table(["strength", "likeliest", "2", "3", "4", "5"], cells)
