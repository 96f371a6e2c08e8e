"""Runs a request that generates, in whichever API it came."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from ..backends.llama.generation.replies import Generation
from . import translation
from .apis.answer import Answer
from .apis.generating import MOST_CHOICES, Generating
from .engine import in_own_thread
from .faults import Refusal
from .service import Service

_PATIENCE = 30.0  # seconds for which a client may read nothing before it loses its place
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Completing[Asked: Generating](Response):
    """Does its work as it is sent, where it can hear the client leave and so free the slot."""

    def __init__(self, body: Asked, answer: type[Answer[Asked]], service: Service) -> None:
        super().__init__()
        self._body, self._answer_type, self._service = body, answer, service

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
            await asyncio.wait([working])  # so that its tokens are counted before the request is logged
        with suppress(TimeoutError, asyncio.CancelledError):  # the server then closes the connection
            working.result()

    async def _answer(self, scope: Scope, send: Send) -> None:
        body, service = self._body, self._service
        # A probe or a monitor may have to be trained first, which must not hold up the other replies.
        build, count = await in_own_thread(self._builder)
        ticket = await service.engine.start(build, count, body.stream)
        try:
            answer = self._answer_type(body, ticket, service)
            if body.stream:
                await StreamingResponse(answer.events(), 200, _STREAM_HEADERS, "text/event-stream").stream_response(
                    send
                )
            else:
                await ticket.finish()
                await JSONResponse(answer.whole())(scope, None, send)  # type: ignore[arg-type]
        finally:
            service.engine.release(ticket)
            service.metrics.count(ticket.jobs)
            scope["jobs"] = ticket.jobs

    def _builder(self) -> tuple[Callable[[], list[Generation]], int]:
        body, service, model = self._body, self._service, self._service.model
        prompts, options = body.prompts(service), body.options(service)
        if len(prompts) * body.n > MOST_CHOICES:
            raise Refusal(400, f"A request may ask for {MOST_CHOICES} replies at most.", "n")
        steer = [*translation.steering(body, service), *body.shifts(model)]
        watch = [translation.reading(entry, service.catalogue) for entry in body.watch]
        seed = options.get("seed")
        seeds = [None if seed is None else seed + choice for choice in range(body.n)]

        def build() -> list[Generation]:
            return [
                model.backend.job(model.request(prompt, steer, None, body.is_raw, watch, {**options, "seed": seed}))
                for prompt in prompts
                for seed in seeds
            ]

        return build, len(prompts) * body.n
