"""Serve the model to OpenAI clients, with steering for each request, and a page with dials.

ggsteer serve
ggsteer serve --vector my-vector.gguf --probe true.gguf --lens lens.gguf --port 8000
"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..core.extras import require_extra
from . import model_options
lazy from ..interpret.lenses.lens import Lens
lazy from ..server.app import create_app
lazy from ..server.catalogue import Catalogue
lazy from ..server.listening import listen, serve


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; any but this machine's own needs a key (%(default)s)",
    )
    parser.add_argument("--port", type=int, default=8080, help="the port to listen on (%(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="the key that clients must send; or set GGSTEER_API_KEY")
    for flags, kind in [(["--vector", "--steer"], "vector"), (["--probe"], "probe")]:
        meaning = f"offer this {kind} too, under its file's name; may be repeated"
        parser.add_argument(*flags, action="append", default=[], metavar="FILE", help=meaning)
    parser.add_argument("--lens", type=Path, metavar="FILE", help="a tuned lens for the page")
    parser.add_argument("-np", "--parallel", type=int, metavar="N", help="replies in one batch (32)")
    parser.add_argument("--queue", type=int, default=64, metavar="N", help="replies that may wait (%(default)s)")
    model_options.add_model(parser)
    parser.set_defaults(fit_ctx=8192)


def run(arguments: Namespace) -> None:
    require_extra("serve", "serve")
    key = arguments.api_key or os.environ.get("GGSTEER_API_KEY") or None
    with listen(arguments.host, arguments.port, key) as socket, model_options.load_model(arguments) as model:
        catalogue = Catalogue(model, arguments.vector, arguments.probe)
        serve(
            create_app(model, catalogue, Lens.load(arguments.lens) if arguments.lens else Lens(), key, arguments.queue),
            socket,
        )
