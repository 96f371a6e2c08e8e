"""Serve the model to OpenAI, Anthropic and llama.cpp clients, with steering for each request, and a page with dials.

ggsteer serve
ggsteer serve --steer pirate:0.5 --preset glum=sad+brief:0.5
ggsteer serve --vector my-vector.gguf --probe true.gguf --lens lens.gguf --port 8000
"""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from ..core.errors import Error
from ..core.extras import require_extra
from ..core.steering import Part
from . import model_options, options
lazy from ..interpret.lenses.lens import Lens
lazy from ..model import Model
lazy from ..server.app import create_app
lazy from ..server.catalogue import Catalogue
lazy from ..server.guard import named_origins
lazy from ..server.listening import listening, serve
lazy from ..server.service import Settings
lazy from ..server.translation import split_at_plus


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    meaning = "the addresses to listen on, with commas; any but this machine's own needs a key (%(default)s)"
    add("--host", default="127.0.0.1", help=meaning)
    add("--port", type=int, default=8080, help="the port to listen on (%(default)s)")
    add("--api-key", metavar="KEY", help="the key that clients must send; or set GGSTEER_API_KEY")
    meaning = "other sites whose pages may use the server, such as http://localhost:3000"
    add("--cors-origins", default="", metavar="ORIGIN,...", help=meaning)
    add("-a", "--alias", type=_names, default=[], metavar="NAME,...", help="serve the model under this name")
    add("--tags", type=_names, default=[], metavar="TAG,...", help="for clients that show a model's tags")
    add("-np", "--parallel", type=int, metavar="N", help="replies in one batch (32)")
    add("--queue", type=int, default=64, metavar="N", help="replies that may wait (%(default)s)")
    meaning = "drop a field, or a type of tool or part, that the server would refuse; may be repeated"
    add("--ignore-field", action="append", default=[], metavar="NAME", help=meaning)
    add("--no-ui", action="store_true", help="serve no page")
    add("--no-slots", action="store_true", help="turn off /slots, as in llama-server")
    add("-v", "--verbose", action="store_true", help="add the prompt and the settings to each OpenAI-style answer")

    add = parser.add_argument_group("dials (each may be repeated)").add_argument
    meaning = "steer every request that has no steering of its own"
    add("--steer", "--control-vector", action="append", default=[], metavar="NAME_OR_PATH[:STRENGTH]", help=meaning)
    meaning = "offer these dials as a model of that name"
    add("--preset", type=_preset, action="append", default=[], metavar="NAME=DIAL[+DIAL]", help=meaning)
    for kind in ("vector", "probe"):
        add(f"--{kind}", action="append", default=[], metavar="FILE", help=f"offer this {kind} under its file's name")
    parser.add_argument("--lens", type=Path, metavar="FILE", help="a tuned lens for the page")
    options.add_sampling(parser, "no limit")
    model_options.add_model(parser)
    parser.set_defaults(fit_ctx=8192)


def run(arguments: Namespace) -> None:
    require_extra("serve", "serve")
    key = arguments.api_key or os.environ.get("GGSTEER_API_KEY") or None
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise Error("A key goes in a header, so it takes ASCII letters, digits and signs only.")
    if len(dict(arguments.preset)) < len(arguments.preset):
        raise Error("Two presets have the same name.")
    origins, sampling = named_origins(arguments.cors_origins, key), options.sampling(arguments)
    with listening(arguments.host, arguments.port, key) as sockets, model_options.load_model(arguments) as model:
        settings = Settings(
            aliases=arguments.alias,
            tags=arguments.tags,
            steer=_checked(model, arguments.steer),
            presets={name: _checked(model, split_at_plus(dials)) for name, dials in arguments.preset},
            sampling=sampling,
            ignored_fields=arguments.ignore_field,
            key=key,
            origins=origins,
            queue=arguments.queue,
            verbose=arguments.verbose,
            has_page=not arguments.no_ui,
            shows_slots=not arguments.no_slots,
        )
        catalogue = Catalogue(model, arguments.vector, arguments.probe)
        serve(create_app(model, catalogue, Lens.load(arguments.lens) if arguments.lens else Lens(), settings), sockets)


def _checked(model: Model, dials: list[str]) -> list[Part]:
    """Now, and not at each request."""
    model.backend.rules(parts := model.parts(dials))
    return parts


def _names(text: str) -> list[str]:
    return [name for name in map(str.strip, text.split(",")) if name]


def _preset(text: str) -> tuple[str, str]:
    name, _, dials = text.partition("=")
    if not name.strip() or not dials:
        raise ArgumentTypeError(f"{text!r} is not NAME=DIAL, such as glum=sad+brief:0.5")
    return name.strip(), dials
