"""Answer one prompt at many strengths, side by side: by default 96 tokens each, greedily and with no thought.

ggsteer sweep -p "How was your day?" --steer happy --strengths=-1,0,1
"""

import secrets
from argparse import ArgumentParser, Namespace

from ..core.errors import Error
from ..core.replies import Reply
from ..core.steering import Part, Rule, scaled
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
    parser.set_defaults(max_tokens=96, temperature=0.0, reasoning="off")


def run(arguments: Namespace) -> None:
    if not arguments.steer and not arguments.contrast:
        raise Error("There is nothing to sweep. Give --steer or --contrast.")
    prompt, sampling = options.prompt(arguments), options.sampling(arguments)
    if sampling.get("seed") is None:
        sampling["seed"] = secrets.randbits(32)  # one for all, so that only the strength differs
    with model_options.load_model(arguments) as model:
        rules = options.steering(arguments, model)
        strengths = arguments.strengths or [*(s for s in (-1.0, -0.5) if _is_in_range(scaled(rules, s))), 0.0, 0.5, 1.0]
        steers = [scaled(rules, strength) for strength in strengths]
        raw = arguments.raw or model.tokenizer.template is None
        replies = model.batch([prompt], steers, system=arguments.system_prompt, raw=raw, **sampling)
    results = list(zip(strengths, replies, strict=True))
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


def _is_in_range(parts: list[Part]) -> bool:
    return all(part.is_in_range for part in parts if isinstance(part, Rule))
