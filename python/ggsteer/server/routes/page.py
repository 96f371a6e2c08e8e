"""The page's files, and its Markdown."""

from functools import cache
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException
lazy from markdown_it import MarkdownIt

from ..bodies import Markdown, parse
from ..engine import in_own_thread
from ..faults import Refusal

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_MOST_CHARACTERS = 200_000


@cache
def _markdown() -> MarkdownIt:
    """HTML in the text stays text, and an image stays a link."""
    return MarkdownIt("js-default", {"breaks": True}).disable("image")


def router() -> APIRouter:
    routes = APIRouter()
    files = {file.name: file for file in (Path(__file__).parents[1] / "page").iterdir()}

    @routes.get("/")
    @routes.get("/page/{name}")
    async def page(name: str = "index.html") -> Response:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], headers=_HEADERS, media_type=_MEDIA_TYPES[files[name].suffix])

    @routes.post("/v1/markdown")
    async def markdown(request: Request) -> dict[str, Any]:
        texts = (await parse(request, Markdown)).texts
        if sum(map(len, texts)) > _MOST_CHARACTERS:
            raise Refusal(413, f"Markdown is rendered {_MOST_CHARACTERS:,} characters at a time.")
        return {"html": await in_own_thread(lambda: list(map(_markdown().render, texts)))}

    return routes
