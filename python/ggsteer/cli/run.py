"""Answer one prompt.

ggsteer run -p "Tell me about the ocean." --steer pirate
echo "Once upon a" | ggsteer run --raw --steer happy:-1 -n 32
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ..errors import Error
from ..progress import note
from ..training import specs
from . import options
from .output import show, show_json


def add_options(parser: ArgumentParser) -> None:
    options.add_prompt(parser)
    parser.add_argument(
        "--watch",
        action="append",
        default=[],
        metavar="VECTOR[@LAYER]",
        help="with --json: each token's projection onto it",
    )
    options.add_json(parser)
    options.add_generation(parser)


def run(arguments: Namespace) -> None:
    if arguments.watch and not arguments.json:
        raise Error("--watch gives its readings in the output of --json.")
    prompt, sampling = options.prompt(arguments), options.sampling(arguments)
    with options.load_model(arguments) as model:
        stream = model.stream(
            prompt,
            options.steering(arguments, model),
            system=arguments.system_prompt,
            raw=arguments.raw or model.tokenizer.template is None,
            watch=[specs.reading(spec, model) for spec in arguments.watch],
            **sampling,
        )
        for token in stream:
            if not arguments.json:
                show(token.text, end="")
        reply = stream.reply
        if arguments.json:
            show_json(asdict(reply))
        else:
            show("")
        if reply.finish == "length" and len(reply.tokens) != sampling["max_tokens"]:
            note("The reply ends here because the context is full. Raise it with -c.")
