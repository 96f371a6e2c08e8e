"""/v1/chat/completions and /v1/completions."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from ..backends.llama.generation.replies import Generation
from ..core.prompts import Prompt
from ..model import Model
from . import translation
from .answers import Answer
from .bodies import MOST_CHOICES, Chat, Completion
from .catalogue import Catalogue
from .engine import Engine, in_own_thread
from .faults import Refusal

_MOST_CHARACTERS_A_TOKEN = 64
_PATIENCE = 30.0  # seconds for which a client may read nothing before it loses its place


class Completing(Response):
    """Does its work as it is sent, where it can hear the client leave and so free the slot."""

    def __init__(self, body: Chat | Completion, model: Model, catalogue: Catalogue, engine: Engine) -> None:
        super().__init__()
        self._body, self._model, self._catalogue, self._engine = body, model, catalogue, engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(_PATIENCE):
                await send(message)

        working = asyncio.ensure_future(self._answer(scope, send_in_time))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            working.cancel()
        if working.done():
            with suppress(TimeoutError):  # the server then closes the connection
                working.result()

    async def _answer(self, scope: Scope, send: Send) -> None:
        body = self._body
        prompts: list[Prompt] = [[m.plain() for m in body.messages]] if isinstance(body, Chat) else list(body.prompt)
        if len(prompts) * body.n > MOST_CHOICES:
            raise Refusal(400, f"A request may ask for {MOST_CHOICES} replies at most.", "n")
        check_size(self._model, max(len(str(prompt)) for prompt in prompts))
        # A probe or a monitor may have to be trained first, which must not hold up the other replies.
        build = await in_own_thread(lambda: self._builder(prompts))
        ticket = await self._engine.start(build, len(prompts) * body.n, body.stream)
        try:
            answer = Answer(body, ticket, self._model.tokenizer)
            if body.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                await StreamingResponse(answer.events(), 200, headers, "text/event-stream").stream_response(send)
            else:
                await JSONResponse(await answer.whole())(scope, None, send)  # type: ignore[arg-type]
        finally:
            self._engine.release(ticket)

    def _builder(self, prompts: list[Prompt]) -> Callable[[], list[Generation]]:
        body, model = self._body, self._model
        options, steer = translation.sampling(body), translation.steering(body, model, self._catalogue)
        watch = [translation.reading(entry, self._catalogue) for entry in body.watch]
        seeds = [None if body.seed is None or body.seed == -1 else body.seed + choice for choice in range(body.n)]
        raw = isinstance(body, Completion)
        return lambda: [
            model.backend.job(model.request(prompt, steer, None, raw, watch, {**options, "seed": seed}))
            for prompt in prompts
            for seed in seeds
        ]


def check_size(model: Model, characters: int) -> None:
    """Spares tokenizing what cannot fit."""
    if characters > _MOST_CHARACTERS_A_TOKEN * model.context_length:
        message = f"The prompt is far longer than the context of {model.context_length:,} tokens."
        raise Refusal(400, message, code="context_length_exceeded")
