"""The server, put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..core.errors import Error
from ..interpret.lenses.lens import Lens
from ..model import Model
from .catalogue import Catalogue
from .faults import Refusal, refused
from .guard import Guard
from .metrics import Logging
from .routes import dials, generation, page, status, tokens
from .routes import lens as lens_routes
from .service import Service, Settings
from .trainings import Trainings


def create_app(model: Model, catalogue: Catalogue, lens: Lens, settings: Settings) -> FastAPI:
    lens.check(model)
    service, trainings = Service(model, catalogue, settings), Trainings(catalogue)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        trainings.close()
        service.engine.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(Guard, settings.key, settings.origins)
    if settings.origins:  # outside the guard, since a browser sends no key when it asks for leave
        methods = ["GET", "POST", "DELETE", "OPTIONS"]
        app.add_middleware(
            CORSMiddleware, settings.origins, methods, ["*"], allow_credentials=True, allow_private_network=True
        )
    app.add_middleware(_capitalizing_headers)
    app.add_middleware(Logging, service.metrics)
    app.add_exception_handler(Error, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    routers = [module.router(service) for module in (generation, tokens, status)]
    routers += [dials.router(catalogue, trainings), lens_routes.router(service, lens)]
    for router in [*routers, page.router()] if settings.has_page else routers:
        app.include_router(router)
    return app


def _capitalizing_headers(app: ASGIApp) -> ASGIApp:
    """As llama-server writes them, for clients that look a header up by its exact spelling."""

    async def capitalized(scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if "headers" in message:
                message["headers"] = [(name.title(), value) for name, value in message["headers"]]
            await send(message)

        await app(scope, receive, sending)

    return capitalized


async def _refuse(request: Request, fault: Exception) -> Response:
    return refused(Refusal(fault.status_code, f"{fault.detail}.") if isinstance(fault, HTTPException) else fault)
