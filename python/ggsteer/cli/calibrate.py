"""Set a vector's scale for a model, so that strength 1 is the strongest that stays fluent.

ggsteer calibrate pirate.gguf -m model-Q4_K_M.gguf -o pirate-q4.gguf
"""

from argparse import ArgumentParser, Namespace

from ..core.vector import parse_layers
from ..library.lookup import Lookup
from . import model_options, options
lazy from ..training.calibration import calibrate


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("vector", help="a file, or a name from the library")
    options.add_output(parser, "where to write the calibrated vector")
    parser.add_argument("--layers", metavar="A-B", help="the layers to steer; chosen for you by default")
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    options.check_output(arguments.output, arguments.model)
    layers = parse_layers(arguments.layers) if arguments.layers else None
    with model_options.load_model(arguments) as model:
        options.save(calibrate(model, Lookup(model).vector(arguments.vector), layers=layers), arguments.output)
