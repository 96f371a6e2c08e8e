"""Write a steered copy of a model, for apps that cannot load vectors, such as Ollama and LM Studio.

ggsteer bake --steer pirate:0.8 -o pirate-model.gguf
"""

import shlex
from argparse import ArgumentParser, Namespace

from ..core.files import replacing
from ..core.progress import note
from ..library import specs
from . import model_options, options
lazy from ..api import bake
lazy from ..exporting.modelfile import modelfile


def add_options(parser: ArgumentParser) -> None:
    options.add_steering(parser, required=True, known="layers=A-B, layer=N")
    options.add_output(parser, "where to write the model; a Modelfile goes beside it")
    options.add_device(parser)
    model_options.add_model(parser)


def run(arguments: Namespace) -> None:
    output = arguments.output
    options.check_output(output, *(specs.source_of(spec) for spec in arguments.steer), kind="model")
    with model_options.load_model(arguments) as model:
        fidelity = bake(model, options.rules(arguments, model), output, device=arguments.device)
        recipe = modelfile(output.name, model.tokenizer)
    beside = output.with_name(f"{output.stem}.Modelfile")
    if not beside.exists():  # one that is there may have been edited, and points at the same name
        with replacing(beside) as partial:
            partial.write_text(recipe, "utf-8")
    note(f"Wrote {output}, which leaves {fidelity}.\nFor Ollama: ollama create NAME -f {shlex.quote(str(beside))}")
