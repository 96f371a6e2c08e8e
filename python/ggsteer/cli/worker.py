"""Lend this machine's GPUs, or its CPU, to a ggsteer elsewhere that is run with --rpc.

ggsteer worker --port 50052
"""

import signal
from argparse import ArgumentParser, Namespace

from ..core.errors import warn
lazy from ..backends.llama.devices import serve_devices


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    parser.add_argument("--port", type=int, default=50052, help="the port to listen on (%(default)s)")
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="one for each core by default")


def run(arguments: Namespace) -> None:
    if arguments.host != "127.0.0.1":
        warn("llama.cpp's RPC has no authentication: whoever reaches this port can control this process.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # llama.cpp never returns to Python to handle it
    serve_devices(f"{arguments.host}:{arguments.port}", arguments.threads)
