"""The sockets, and running until told to stop."""

import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
from starlette.types import ASGIApp

from ..core.errors import Error
from ..core.progress import note
from .guard import is_loopback

_DRAIN_SECONDS = 120


@contextmanager
def listening(hosts: str, port: int, key: str | None) -> Iterator[list[socket.socket]]:
    """Before the model loads, so that a refusal comes at once."""
    with ExitStack() as stack:
        yield [stack.enter_context(_listen(host.strip(), port, key)) for host in hosts.split(",")]


def _listen(host: str, port: int, key: str | None) -> socket.socket:
    if key is None and not is_loopback(host):
        raise Error(f"Other machines can reach {host or 'every address'}, so it needs --api-key.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as fault:
        raise Error(f"Cannot listen at {host}:{port}: {fault}. Try another --port.") from fault
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits for a delayed ACK
    return listener


def serve(app: ASGIApp, listeners: list[socket.socket]) -> None:
    """On SIGTERM or Ctrl-C, takes no new requests and finishes those under way."""
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS, ws="none")
    )
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again once drained, which would kill us
    for host, port, *_ in (listener.getsockname() for listener in listeners):
        note(f"Listening at http://{f'[{host}]' if ':' in host else host}:{port}")
    server.run(listeners)
