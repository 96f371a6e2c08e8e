"""Answer one prompt at many strengths, side by side: by default 96 tokens each, greedily and with no thought.

ggsteer sweep -p "How was your day?" --steer happy --strengths=-1,0,1
"""

from argparse import ArgumentParser, Namespace

from ..core.errors import Error
from ..core.replies import Reply
from ..interpret.sweeps import USUAL_SAMPLING
from . import model_options, options
from .output import add_json, show_json, show_table


def add_options(parser: ArgumentParser) -> None:
    options.add_prompt(parser)
    parser.add_argument(
        "--strengths",
        type=options.numbers,
        metavar="A,B,...",
        help="each multiplies all the steering (from -1 to 1, as far as it stays fluent)",
    )
    add_json(parser)
    options.add_generation(parser)
    parser.set_defaults(**USUAL_SAMPLING)


def run(arguments: Namespace) -> None:
    if not arguments.steer and not arguments.contrast:
        raise Error("There is nothing to sweep. Give --steer or --contrast.")
    prompt, sampling = options.prompt(arguments), options.sampling(arguments)
    with model_options.load_model(arguments) as model:
        steer, system = options.steering(arguments, model), arguments.system_prompt
        swept = model.sweep(prompt, steer, arguments.strengths, system=system, raw=arguments.raw, **sampling)
    results = list(zip(swept.strengths, swept.replies, strict=True))
    if arguments.json:
        show_json(
            [
                {
                    "strength": strength,
                    "text": reply.text,
                    **({"reasoning": reply.reasoning} if reply.reasoning else {}),
                }
                for strength, reply in results
            ]
        )
    else:
        show_table(["strength", "reply"], [[f"{strength:+g}", _cell(reply)] for strength, reply in results])


def _cell(reply: Reply) -> str:
    return f"(thinking) {reply.reasoning.strip()}\n\n" * bool(reply.reasoning) + f"{reply.text.strip()}\n"
