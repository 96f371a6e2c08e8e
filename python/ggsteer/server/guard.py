"""Who may call: not another site's page unless it is named, and with a key, only who has it."""

import ipaddress
import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..core.errors import Error
from .faults import Refusal, refused

_PUBLIC = re.compile(r"/|/page/.*|(/v1)?/health")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def named_origins(text: str, key: str | None) -> list[str]:
    """As browsers write them. As in llama-server, "localhost" names no other site."""
    origins = [each.strip().lower().removesuffix("/") for each in text.split(",")]
    origins = [each for each in origins if each not in ("", "localhost")]
    for origin in origins:
        if origin == "*" and key is None:
            raise Error("--cors-origins '*' lets every site that you visit use the server, so it needs --api-key.")
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise Error(f"An origin is a scheme and a host, such as http://localhost:3000, not {origin!r}.")
    return origins


class Guard:
    def __init__(self, app: ASGIApp, key: str | None, origins: Collection[str]) -> None:
        self._app = app
        self._key = key
        self._origins = origins
        self._hosts = {origin.partition("://")[2] for origin in origins}  # which a proxy in front may pass on

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (refused(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        host = headers.get("host", "").lower()
        name = re.sub(r":\d+$", "", host)
        # Without a key, a site could point its own name at this machine and so pass for the same origin.
        if self._key is None and not (is_loopback(name) or name == "0.0.0.0" or host in self._hosts):
            return Refusal(403, "Without --api-key, this server answers only at localhost.")
        if not self._is_welcome(headers, host, path):
            return Refusal(403, "Another site's page may not use this server, unless --cors-origins names it.")
        if self._key is not None and not _PUBLIC.fullmatch(path):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
            if not any(secrets.compare_digest(each.encode("latin-1"), self._key.encode()) for each in offered):
                return Refusal(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        return None

    def _is_welcome(self, headers: Headers, host: str, path: str) -> bool:
        if (origin := headers.get("origin")) is None:  # a link or an image has none
            return path == "/" or headers.get("sec-fetch-site") not in ("cross-site", "same-site")
        return origin.lower().partition("://")[2] == host or origin.lower() in self._origins or "*" in self._origins
