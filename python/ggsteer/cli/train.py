"""Train a vector from a sentence, a data set, or your own writing.

ggsteer train "Talk like a pirate."
ggsteer train "Be formal." --against "Be casual." -o formal.gguf
ggsteer train --like letters/ notes.md -o my-voice.gguf
ggsteer train --data pairs.json --method logistic -o honest.gguf
ggsteer train --personas happy sad --data stems.json -o happy.gguf
ggsteer train "Be brief." --checkpoint user/repo --device cuda -o brief.gguf
"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..backends.interface import Backend
from ..contrast import stimuli
from ..contrast.datasets import load_examples, load_texts
from ..contrast.examples import Examples
from ..contrast.methods import METHODS
from ..core.errors import Error
from ..core.extras import require_extra
from ..core.progress import note
from ..core.sampling import checked
from ..core.vector import parse_layers
from ..library import recipes
from ..store.names import numbered, short_name
from ..training.recipe import Recipe
from . import data_options, model_options, options
lazy from ..backends.torch.backend import load_checkpoint
lazy from ..contrast.writing import Passage, load_writing
lazy from ..training.imitation import check_enough
lazy from ..training.trainer import train


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("sentence", nargs="?", help="the behaviour, as you would put it in a prompt")
    options.add_output(
        parser, "where to write the vector; by default a new file here, named after its subject", required=False
    )
    parser.add_argument("--against", metavar="SENTENCE", help="the behaviour at strength -1")
    parser.add_argument("--recipe", metavar="NAME_OR_FILE", help="a recipe, in place of a sentence")
    parser.add_argument(
        "--like", type=Path, nargs="+", metavar="FILE_OR_FOLDER", help="write like this prose, Markdown or chat export"
    )
    parser.add_argument("--speaker", metavar="NAME", help="for --like: whose messages in a chat export")
    parser.add_argument(
        "--method",
        choices=["distill", "quick", "preference", *METHODS],
        help="distill for a sentence, preference for chosen and rejected replies, mean for any other data set",
    )
    parser.add_argument(
        "--effort", type=float, default=1.0, metavar="X", help="for a fit: 2 takes twice as long, 0.5 half"
    )
    parser.add_argument("--layers", metavar="A-B", help="the layers to steer; chosen for you by default")
    parser.add_argument("--no-calibrate", action="store_true", help="keep the raw scale and all layers")
    options.add_seed(parser)

    data = data_options.add(parser)
    data.add_argument("--raw", action="store_true", help="the texts are complete prompts: apply no template")
    data.add_argument(
        "--read", choices=["last", "reply"], default="last", help="at the last token, or averaged over the reply"
    )
    data.add_argument(
        "--personas", nargs=2, metavar=("A,B", "X,Y"), help="make pairs of these over the texts in --data"
    )
    data.add_argument("--template", default=stimuli.PERSONA, metavar="TEXT", help='for --personas ("%(default)s")')
    data.add_argument(
        "--over",
        choices=["stems", "cuts", "questions"],
        default="stems",
        help="what those texts are: starts of replies, the same with all their token prefixes, or questions",
    )
    data.add_argument("--amount-of", metavar="CONCEPT", help="ask how much of this each text shows, and read there")

    torch = parser.add_argument_group("PyTorch")
    torch.add_argument("--checkpoint", metavar="REPO_OR_FOLDER", help="train in PyTorch alone, with no GGUF model")
    torch.add_argument("--device", help="cpu, cuda, mps, or auto to spread the model over all GPUs")
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    _check_combination(arguments)
    options.check_sentence(arguments.sentence)
    inputs = arguments.data, arguments.against_data, arguments.model, arguments.recipe, *(arguments.like or ())
    options.check_output(_output(arguments), *inputs)
    layers = parse_layers(arguments.layers) if arguments.layers else None
    subject, writing = (None, _writing(arguments)) if arguments.like else (_subject(arguments), None)
    model = _backend(arguments)
    if isinstance(subject, list):
        subject = _with_personas(arguments, subject, model)
    vector = train(
        model,
        subject,
        like=writing,
        method=arguments.method,
        layers=layers,
        effort=arguments.effort,
        seed=arguments.seed,
        calibrate=not arguments.no_calibrate,
        device=arguments.device,
        read=arguments.read,
        raw=arguments.raw,
    )
    if os.environ.get("RANK", "0") == "0":  # under torchrun, all processes hold the same vector
        options.save(vector, _output(arguments))


def _output(arguments: Namespace) -> Path:
    subject = (
        arguments.sentence
        or Path(arguments.recipe or arguments.data or f"like-{arguments.like[0].resolve().name}").stem
    )
    files = (Path(f"{name}.gguf") for name in numbered(short_name(subject)))
    return arguments.output or next(file for file in files if not file.exists(follow_symlinks=False))


def _check_combination(arguments: Namespace) -> None:
    if (
        sum(source is not None for source in (arguments.sentence, arguments.recipe, arguments.data, arguments.like))
        != 1
    ):
        raise Error("Give one thing to train from: a sentence, --recipe, --data or --like.")
    if arguments.like and arguments.method:
        raise Error("--like has one way to train, so leave out --method.")
    options.check_needs(
        arguments,
        against="sentence",
        against_data="data",
        personas="data",
        amount_of="data",
        raw="data",
        speaker="like",
    )
    if arguments.personas and (arguments.against_data or arguments.amount_of):
        raise Error("--personas makes both sides itself, so it takes neither --against-data nor --amount-of.")
    if arguments.checkpoint and (model_options.model_source(arguments) or arguments.lora):
        raise Error("--checkpoint trains with no GGUF model, so leave out -m, -hf and --lora.")


def _subject(arguments: Namespace) -> Recipe | Examples | list[str]:
    if arguments.recipe:
        return recipes.load(arguments.recipe)
    if arguments.data is None:
        return Recipe(arguments.sentence, arguments.against)
    columns = data_options.columns(arguments)
    if arguments.personas:
        return load_texts(arguments.data, columns.text)
    examples = load_examples(arguments.data, arguments.against_data, columns)
    return stimuli.from_scenarios(arguments.amount_of, examples) if arguments.amount_of else examples


def _writing(arguments: Namespace) -> list[Passage]:
    passages = load_writing(arguments.like, arguments.speaker)
    check_enough(passages)  # before the model loads
    return passages


def _with_personas(arguments: Namespace, texts: list[str], model: Backend) -> Examples:
    positive, negative = ([persona.strip() for persona in side.split(",")] for side in arguments.personas)
    if arguments.over == "questions":
        return stimuli.from_questions(positive, negative, texts, arguments.template)
    cut_by = model.tokenizer if arguments.over == "cuts" else None
    return stimuli.from_stems(positive, negative, texts, arguments.template, cut_by)


def _backend(arguments: Namespace) -> Backend:
    if not arguments.checkpoint:
        return model_options.load_model(arguments)
    require_extra("train", "--checkpoint")
    note(f"Loading {arguments.checkpoint} in PyTorch.")
    model = load_checkpoint(arguments.checkpoint, device=arguments.device, revision=arguments.hf_revision)
    model.tokenizer.template = model_options.chat_template(arguments) or model.tokenizer.template
    model.tokenizer.chat_options = checked(
        {name: getattr(arguments, name) for name in ("reasoning", "chat_template_kwargs")}
    )
    return model
