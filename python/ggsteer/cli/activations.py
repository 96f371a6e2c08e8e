"""Write the activations of every token of many texts to a .safetensors file.

ggsteer activations texts.txt --layers 8,16 -o activations.safetensors
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import get_args

from ..core.progress import note
from ..core.sites import SiteKind
from ..core.vector import parse_layers
from . import model_options, options
lazy from ..contrast.datasets import load_texts
lazy from ..interpret.activations import save_activations


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("texts", type=Path, help="a file with a text on each line, or a data set of texts or chats")
    options.add_output(parser, "the .safetensors file to write")
    parser.add_argument("--layers", metavar="A-B", help="which layers to keep (all)")
    parser.add_argument("--site", choices=get_args(SiteKind), default="residual", help="what to keep (%(default)s)")
    options.add_steering(parser)
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    options.check_output(arguments.output, arguments.texts, kind="activations")
    texts, layers = load_texts(arguments.texts), parse_layers(arguments.layers) if arguments.layers else None
    with model_options.load_model(arguments) as model:
        steer = options.rules(arguments, model)
        save_activations(model, texts, arguments.output, layers, kind=arguments.site, steer=steer)
    note(f"Wrote {arguments.output}: {len(texts):,} texts, {arguments.output.stat().st_size / 2**20:,.1f} MiB.")
