"""Write steering as a small LoRA adapter, which a stock llama-server can turn for each request.

ggsteer export --steer pirate -o pirate-adapter.gguf
"""

import shlex
from argparse import ArgumentParser, Namespace

from ..core.progress import note
from ..library import specs
from . import model_options, options
lazy from ..api import export


def add_options(parser: ArgumentParser) -> None:
    options.add_steering(parser, required=True, known="layers=A-B, layer=N")
    options.add_output(parser, "where to write the adapter")
    options.add_device(parser)
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    output = arguments.output
    options.check_output(output, *map(specs.source_of, arguments.steer), kind="adapter")
    with model_options.load_model(arguments) as model:
        fidelity = export(model, options.rules(arguments, model), output, device=arguments.device)
    note(f"Wrote {output}, which leaves {fidelity}.\nFor llama.cpp: --lora {shlex.quote(str(output))}")
