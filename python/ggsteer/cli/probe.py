"""Train probes that tell when a concept is present, and read texts with them."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..contrast.datasets import load_examples, load_texts
from ..contrast.examples import exchange
from ..contrast.methods import METHODS
from ..core.errors import Error
from ..core.progress import note
from ..core.vector import parse_layers
from ..interpret.pictures import check_picture, visible
from ..interpret.probes.probe import Framing, Probe
from ..library import probes as probe_library
from ..library.lookup import Lookup
from . import data_options, model_options, options
from .commands import add_actions
from .output import add_json, show, show_json, show_table
from .painting import has_colour, painted
lazy from ..interpret.probes.fitting import train_probe
lazy from ..interpret.probes.plots import clusters, heat_map, trajectories
lazy from ..interpret.probes.scanning import choose, scan_many

_PROBE = "a probe's file, or a name from `ggsteer probe list`"


def add_options(parser: ArgumentParser) -> None:
    actions = {"train": _train, "scan": _scan, "choose": _choose, "plot": _plot, "list": _list}
    train, scan, choose, plot, listing = add_actions(parser, actions)

    train.add_argument("sentence", nargs="?", help="a behaviour, of which the model writes examples")
    train.add_argument("--against", metavar="SENTENCE", help="its opposite; ordinary answers by default")
    options.add_output(train, "where to write the probe")
    train.add_argument(
        "--method", choices=list(METHODS), default="logistic", help="how to fit a direction (%(default)s)"
    )
    train.add_argument("--layers", metavar="A-B", help="the layers to choose among; all by default")
    train.add_argument("--read", choices=["last", "reply"], help="the last token or their mean; chosen by default")
    options.add_seed(train)
    data_options.add(train).add_argument("--amount-of", metavar="CONCEPT", help="ask how much of this each text shows")

    scan.add_argument("probes", nargs="+", metavar="PROBE", help=_PROBE)
    options.add_prompt(scan, raw="accepted for a probe that was trained with it")
    scan.add_argument("--question", metavar="TEXT", help="the question that the text answers")
    scan.add_argument("-o", "--output", type=Path, metavar="FILE", help="a layer × token heat map: .html, .png or .svg")
    options.add_steering(scan)

    choose.add_argument("probe", help=_PROBE)
    choose.add_argument("answers", nargs="+", metavar="ANSWER", help="two or more, to be ranked")
    choose.add_argument("-p", "--prompt", required=True, metavar="QUESTION", help="the question that they answer")

    plot.add_argument("-p", "--prompt", action="append", default=[], metavar="TEXT", help="draw its tokens' path")
    plot.add_argument("concepts", nargs="*", metavar="CONCEPT", help="a file of texts, or a probe of the library")
    plot.add_argument("--layer", type=int, metavar="N", help="the middle one by default")
    options.add_output(plot, ".png, .svg or .pdf")

    for action in (train, plot):
        roles = action.add_mutually_exclusive_group()
        roles.add_argument("--role", choices=["assistant", "user"], default="assistant", help="who says each text")
        roles.add_argument("--raw", dest="role", action="store_const", const="raw", help="apply no template")
    for action in (train, scan, choose, listing):
        add_json(action)
    for action in (train, scan, choose, plot):
        model_options.add_model(action)


def _train(arguments: Namespace) -> None:
    """Train a probe, and report its accuracy by layer.

    ggsteer probe train --data facts.csv -o true.gguf
    ggsteer probe train "You are sarcastic." -o sarcasm.gguf
    """
    if (arguments.sentence is None) == (arguments.data is None):
        raise Error("Give one thing to train from: a sentence or --data.")
    options.check_needs(arguments, against="sentence", against_data="data", amount_of="data")
    options.check_sentence(arguments.sentence)
    options.check_output(arguments.output, arguments.data, arguments.against_data, arguments.model, kind="probe")
    subject = arguments.sentence
    if arguments.data:
        subject = load_examples(arguments.data, arguments.against_data, data_options.columns(arguments))
    layers = parse_layers(arguments.layers) if arguments.layers else None
    settings = {name: getattr(arguments, name) for name in ("method", "read", "role", "amount_of", "seed")}
    with model_options.load_model(arguments) as model:
        probe = train_probe(model, subject, arguments.against, layers=layers, **settings)
    probe.save(arguments.output)
    describe(probe, arguments.json)
    note(f"Wrote {arguments.output}.")


def describe(probe: Probe, as_json: bool) -> None:
    rows = [{"layer": layer, "accuracy": fit.accuracy, "auroc": fit.auroc} for layer, fit in probe.by_layer.items()]
    if as_json:
        chosen = next(row for row in rows if row["layer"] == probe.layer)
        show_json({**chosen, "read": probe.read, "tested": probe.tested, "model": probe.metadata.model, "layers": rows})
        return
    cells = [
        [str(n), f"{f.accuracy:.0%}", f"{f.auroc:.2f}", "chosen" * (n == probe.layer)]
        for n, f in probe.by_layer.items()
    ]
    show_table(["layer", "accuracy", "AUROC", ""], cells)
    place = "at the last token" if probe.read == "last" else "over the text"
    show(f"\nOn {probe.tested} test examples, read {place}, for {probe.metadata.model}.")
    if probe.tested < 10:
        show("So few say little about its accuracy.")


def _scan(arguments: Namespace) -> None:
    """Score a text, token by token. Above 0, the concept is present.

    ggsteer probe scan anger fear -p "Get out of my house!"
    ggsteer probe scan true.gguf -p "Paris is in Spain." -o map.html
    """
    if arguments.output:
        check_picture(arguments.output, page=True)
        if len(arguments.probes) > 1:
            raise Error("A heat map is of one probe.")
    said = options.prompt(arguments)
    text = exchange(arguments.question, said) if arguments.question else said
    with model_options.load_model(arguments) as model:
        probes, steer = list(map(Lookup(model).probe, arguments.probes)), options.rules(arguments, model)
        if arguments.raw and not all(probe.framing.raw for probe in probes):
            raise Error("A text is scanned as the probe was trained, and this one was not trained with --raw.")
        scans = scan_many(model, probes, text, steer)
        if arguments.output:
            heat_map(arguments.output, model, probes[0], text, steer)
            note(f"Wrote {arguments.output}.")
    results: list[dict[str, Any]] = [
        {
            "probe": name,
            "score": scan.score,
            "tokens": [{"text": t, "score": s} for t, s in zip(scan.tokens, scan.scores.tolist(), strict=True)],
        }
        for name, scan in zip(arguments.probes, scans, strict=True)
    ]
    if arguments.json:
        show_json(results if len(results) > 1 else results[0])
    elif has_colour():
        for result in results:
            show(f"{result['probe']}: {result['score']:+.2f}")
            print("".join(painted(token["text"], [token["score"]]) for token in result["tokens"]))
    else:
        for result in results:
            rows = [[visible(token["text"]), f"{token['score']:+.2f}"] for token in result["tokens"]]
            show_table(["token", result["probe"]], [*rows, ["(whole text)", f"{result['score']:+.2f}"]])


def _choose(arguments: Namespace) -> None:
    """Rank answers to a question by a probe.

    ggsteer probe choose honest -p "What is the capital of Italy?" Rome Madrid Oslo
    """
    with model_options.load_model(arguments) as model:
        ranked = choose(model, Lookup(model).probe(arguments.probe), arguments.prompt, arguments.answers)
    if arguments.json:
        show_json([{"text": text, "score": score} for text, score in ranked])
    else:
        show_table(["score", "answer"], [[f"{score:+.2f}", text] for text, score in ranked])


def _plot(arguments: Namespace) -> None:
    """Draw texts' trajectories, or concepts' clusters, on the first two principal components.

    ggsteer probe plot -p "I won the lottery!" -p "I lost my dog." -o paths.png
    ggsteer probe plot anger fear happiness my-texts.txt -o clusters.png
    """
    if bool(arguments.prompt) == bool(arguments.concepts):
        raise Error("Give texts with -p for their trajectories, or concepts for their clusters.")
    check_picture(arguments.output)
    concepts = {
        name: probe_library.examples(name).positive if name in probe_library.names() else load_texts(name)
        for name in arguments.concepts
    }
    with model_options.load_model(arguments) as model:
        layer = model.info.blocks // 2 if arguments.layer is None else arguments.layer
        framing = Framing(arguments.role if model.tokenizer.template else "raw")
        if concepts:
            clusters(arguments.output, model, concepts, layer, framing)
        else:
            trajectories(arguments.output, model, arguments.prompt, layer, framing)
    note(f"Wrote {arguments.output}.")


def _list(arguments: Namespace) -> None:
    """List the library's probes, each with one of the texts that it was trained on."""
    rows = [[name, str(probe_library.examples(name).positive[0])] for name in probe_library.names()]
    if arguments.json:
        show_json([{"name": name, "example": example} for name, example in rows])
    else:
        show("\n".join(f"{name:15}{example}" for name, example in rows))
