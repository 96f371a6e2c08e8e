"""The lens's grid for a text."""

import asyncio
from functools import cache
from typing import Any

from fastapi import APIRouter, Request

from ...interpret.lenses.lens import Lens, look
from ...interpret.unembedding import Unembedding
from .. import translation
from ..bodies import Looking, parse
from ..engine import in_own_thread
from ..faults import Refusal
from ..service import Service

_MOST_WAITING = 4


def router(service: Service, lens: Lens) -> APIRouter:
    routes, places, model = APIRouter(), asyncio.Semaphore(_MOST_WAITING), service.model
    unembedding = cache(lambda: Unembedding.of(model))

    def view(body: Looking) -> dict[str, Any]:
        service.check_size(len(body.text))
        tokens = (model.tokenizer.encode_chat if body.chat else model.tokenizer.encode)(body.text)
        model.check_length(len(tokens))
        if body.stop is not None and body.stop > len(tokens):
            raise Refusal(400, f"The text has {len(tokens):,} tokens, so `stop` cannot be {body.stop:,}.", "stop")
        steer = translation.steering(body, service)
        seen = look(model, tokens[: body.stop], lens, steer, last=body.last, unembedding=unembedding())
        return seen.as_json() | {"tuned": bool(lens.translators), "total_tokens": len(tokens)}

    @routes.post("/v1/lens")
    async def grid(request: Request) -> dict[str, Any]:
        body = await parse(request, Looking)
        if places.locked():
            raise Refusal(429, "The lens is busy. Try again shortly.")
        async with places:
            return await in_own_thread(lambda: view(body))

    return routes
