"""The routes that write a reply, and those that show what the model would be given."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response

from ..apis.answer import Answer
from ..apis.chat import Chat, ChatAnswer
from ..apis.completions import Completion, CompletionAnswer
from ..apis.conversing import Conversing
from ..apis.generating import Generating
from ..apis.messages import Messages, MessagesAnswer
from ..apis.native import Infill, Native, NativeAnswer
from ..apis.responses import Responses, ResponsesAnswer
from ..bodies import parse
from ..completing import Completing
from ..engine import in_own_thread
from ..service import Service

_GENERATING: list[tuple[str, type[Generating], type[Answer[Any]]]] = [
    ("/v1/chat/completions /chat/completions", Chat, ChatAnswer),
    ("/v1/completions", Completion, CompletionAnswer),
    ("/v1/responses /responses", Responses, ResponsesAnswer),
    ("/v1/messages", Messages, MessagesAnswer),
    ("/completion /completions", Native, NativeAnswer),
    ("/infill", Infill, NativeAnswer),
]
_COUNTING: list[tuple[str, type[Conversing]]] = [
    ("/v1/chat/completions/input_tokens /chat/completions/input_tokens", Chat),
    ("/v1/responses/input_tokens /responses/input_tokens", Responses),
    ("/v1/messages/count_tokens", Messages),
]


def router(service: Service) -> APIRouter:
    routes, tokenizer, ignored = APIRouter(), service.model.tokenizer, service.settings.ignored_fields

    def generating(kind: type[Generating], answer: type[Answer[Any]]) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            body = await parse(request, kind, ignored)
            if getattr(body, "tools", None) and not tokenizer.takes_tools:
                service.model.info.warn_once(
                    "tools", "The chat template has no place for tools, so the model sees none."
                )
            return Completing(body, answer, service)

        return generate

    def prompt_of(body: Conversing) -> str:
        return tokenizer.session(body.conversation(service), None, tokenizer.options_with(body.options(service)))[0]

    def counting(kind: type[Conversing]) -> Callable[[Request], Awaitable[dict[str, int]]]:
        async def count(request: Request) -> dict[str, int]:
            body = await parse(request, kind, ignored)
            return {"input_tokens": await in_own_thread(lambda: len(tokenizer.encode(prompt_of(body))))}

        return count

    @routes.post("/apply-template")
    async def apply_template(request: Request) -> dict[str, str]:
        body = await parse(request, Chat, ignored)
        return {"prompt": tokenizer.readable(await in_own_thread(lambda: prompt_of(body)))}

    handlers = [(paths, generating(kind, answer)) for paths, kind, answer in _GENERATING]
    for paths, handler in [*handlers, *((paths, counting(kind)) for paths, kind in _COUNTING)]:
        for path in paths.split():
            routes.add_api_route(path, handler, methods=["POST"])
    return routes
