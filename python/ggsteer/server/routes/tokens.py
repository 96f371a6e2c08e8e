"""llama.cpp's /tokenize and /detokenize."""

from typing import Any

from fastapi import APIRouter, Request

from ..apis.raw import Mixed, mixed_tokens
from ..bodies import Body, parse
from ..engine import in_own_thread
from ..service import Service


class Tokenizing(Body):
    inert = ("model",)
    content: str | Mixed = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenizing(Body):
    inert = ("model",)
    tokens: list[int] = []


def router(service: Service) -> APIRouter:
    routes, tokenizer = APIRouter(), service.model.tokenizer

    def with_piece(token: int) -> dict[str, Any]:
        try:
            return {"id": token, "piece": tokenizer.piece(token).decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(tokenizer.piece(token))}

    def tokens_of(body: Tokenizing) -> list[Any]:
        parts = [body.content] if isinstance(body.content, str) else body.content
        if not body.parse_special:
            parts = [tokenizer.as_text(part) if isinstance(part, str) else part for part in parts]
        tokens = mixed_tokens(parts, service, body.add_special and tokenizer.adds_bos)
        return list(map(with_piece, tokens)) if body.with_pieces else tokens

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> dict[str, Any]:
        body = await parse(request, Tokenizing)
        return {"tokens": await in_own_thread(lambda: tokens_of(body))}

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> dict[str, Any]:
        body = await parse(request, Detokenizing)
        return {"content": await in_own_thread(lambda: tokenizer.decode(body.tokens))}

    return routes
