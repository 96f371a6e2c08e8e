"""Who may call: not another site's page, and with a key, only who has it."""

import ipaddress
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .faults import Refusal, refused


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (refused(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # Without a key, a site could point its own name at this machine and so pass for the same origin.
        if self._key is None and not is_loopback(re.sub(r":\d+$", "", host)):
            return Refusal(403, "Without --api-key, this server answers only at localhost.")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            return Refusal(403, "Another site's page may not use this server.")
        if self._key is not None and path.startswith("/v1"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), self._key.encode()):
                return Refusal(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        return None
