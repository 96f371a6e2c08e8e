"""Train a LoRA adapter on a contrast between two sentences, as Representation Engineering's LoRRA does.

ggsteer lorra "Give a truthful answer." --against "Give an untruthful answer." -o truthful.gguf
ggsteer chat --lora truthful.gguf:0.8
"""

from argparse import ArgumentParser, Namespace

from ..core.progress import note
from ..core.vector import parse_layers
from . import model_options, options
lazy from ..training.lorra import train_lorra


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("sentence", help="the behaviour, as you would put it in a prompt")
    parser.add_argument("--against", metavar="SENTENCE", help="its opposite; ordinary answers by default")
    options.add_output(parser, "where to write the adapter")
    parser.add_argument("--strength", type=float, default=5.0, metavar="X", help="of the contrast (%(default)s)")
    parser.add_argument("--layers", metavar="A-B", help="the layers to fit; some in the middle by default")
    parser.add_argument("--rank", type=int, default=8, metavar="N", help="the adapter's rank (%(default)s)")
    parser.add_argument("--effort", type=float, default=1.0, metavar="X", help="2 takes twice as long, 0.5 half")
    options.add_seed(parser)
    options.add_device(parser)
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    options.check_output(arguments.output, arguments.model, kind="adapter")
    layers = parse_layers(arguments.layers) if arguments.layers else None
    settings = {name: getattr(arguments, name) for name in ("strength", "rank", "effort", "seed", "device")}
    with model_options.load_model(arguments) as model:
        train_lorra(model, arguments.sentence, arguments.against, layers=layers, **settings).save(arguments.output)
    note(f"Wrote {arguments.output}. Run it with --lora, here or in llama.cpp.")
