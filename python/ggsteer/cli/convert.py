"""Turn another tool's vector into a GGUF that stock llama.cpp loads, or export one.

ggsteer convert repeng-vector.pkl -o happy.gguf
ggsteer convert direction.npy --layer 15 --calibrate -m model.gguf -o happy.gguf
ggsteer convert happy.gguf -o happy.safetensors
ggsteer convert pirate -o pirate.gguf
"""

from argparse import ArgumentParser, Namespace

from ..core.vector import Vector
from ..library.lookup import Lookup, dials_named, is_in_library
from . import model_options, options
lazy from ..training.calibration import calibrate


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("input", help=".gguf, .pt, .pkl, .npy, .npz, .safetensors or .svec; or a name from the library")
    options.add_output(parser, ".gguf, .safetensors or .npz")
    parser.add_argument(
        "--layer",
        type=int,
        metavar="N",
        help="where the file does not say: the block, from 0, that its first direction follows",
    )
    parser.add_argument("--calibrate", action="store_true", help="also choose its layers and scale for the model")
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    options.check_output(arguments.output, arguments.input, arguments.model)
    if len(dials := dials_named(arguments.input)) == 1 and not model_options.model_source(arguments):
        arguments.input = str(dials[0])
    is_name = is_in_library(arguments.input) or dials_named(arguments.input)
    needs_model = arguments.calibrate or model_options.model_source(arguments) or is_name
    model = model_options.load_model(arguments) if needs_model else None
    vector = (Lookup(model).vector if model else Vector.load)(arguments.input, arguments.layer)
    if model:
        model.info.check(vector)
    if model and arguments.calibrate:
        vector = calibrate(model, vector)
    options.save(vector, arguments.output)
