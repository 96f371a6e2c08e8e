"""The server's routes."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from ..core.errors import Error
from ..core.vector import Vector
from ..interpret.lenses.lens import Lens, look
from ..interpret.unembedding import Unembedding
from ..library import recipes
from ..model import Model
from ..training.recipe import Recipe
from . import bodies, translation
from .bodies import parse
from .catalogue import Catalogue
from .completions import Completing, check_size
from .dials import Dials
from .engine import Engine, in_own_thread
from .faults import Refusal, refused
from .guard import Guard

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_MOST_WAITING_LOOKS = 4


def create_app(model: Model, catalogue: Catalogue, lens: Lens, key: str | None = None, queue: int = 64) -> FastAPI:
    if not 0 <= queue <= 4096:
        raise Error(f"The queue holds 0 to 4,096 replies, not {queue}.")
    lens.check(model)
    engine, dials = Engine(model, queue), Dials(catalogue)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        dials.close()
        engine.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(Guard, key)
    app.add_exception_handler(Error, _refuse)
    app.add_exception_handler(HTTPException, _refuse)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "replies": engine.replies}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return Completing(await parse(request, bodies.Chat), model, catalogue, engine)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return Completing(await parse(request, bodies.Completion), model, catalogue, engine)

    for router in (_listings(model, catalogue), _training(dials), _looking(model, catalogue, lens), _page()):
        app.include_router(router)
    return app


async def _refuse(request: Request, fault: Exception) -> Response:
    return refused(Refusal(fault.status_code, f"{fault.detail}.") if isinstance(fault, HTTPException) else fault)


def _listings(model: Model, catalogue: Catalogue) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def entry(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": 0, "owned_by": "ggsteer", "name": model.info.name}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [entry("default"), *(entry(f"default+{name}") for name in catalogue.vectors)]}

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        await in_own_thread(lambda: translation.steering(bodies.Steered(model=name[:400]), model, catalogue))
        return entry(name)

    @router.get("/vectors")
    async def vectors() -> dict[str, Any]:
        untrained = [name for name in recipes.files() if name not in catalogue.vectors]
        return {"object": "list", "data": [_listed(*each) for each in catalogue.vectors.items()], "recipes": untrained}

    @router.get("/vectors/{name}")
    def download(name: str) -> Response:
        name = name.removesuffix(".gguf")
        with tempfile.TemporaryDirectory() as folder:
            catalogue.vector(name).save(file := Path(folder, "vector.gguf"))
            headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}.gguf"}
            return Response(file.read_bytes(), 200, headers, "application/octet-stream")

    @router.get("/probes")
    async def probes() -> dict[str, Any]:
        return {"object": "list", "data": [{"name": name} for name in catalogue.probe_names]}

    return router


def _listed(name: str, vector: Vector) -> dict[str, Any]:
    metadata = vector.metadata
    return {"name": name, "sentence": metadata.sentence, "against": metadata.against, "range": metadata.usable_range}


def _training(dials: Dials) -> APIRouter:
    router = APIRouter(prefix="/v1/dials")

    @router.post("", status_code=202)
    async def start(request: Request) -> dict[str, Any]:
        body = await parse(request, bodies.NewDial)
        if body.recipe is None:
            return asdict(dials.start(Recipe(body.sentence or "", body.against), body.name, body.effort))
        if body.recipe not in recipes.files() or body.sentence or body.against:
            raise Refusal(400, f"Give a sentence, or else a recipe: {', '.join(recipes.files())}.", "recipe")
        return asdict(dials.start(recipes.load(body.recipe), body.name or body.recipe, body.effort))

    @router.get("")
    async def started() -> dict[str, Any]:
        return {"object": "list", "data": list(map(asdict, dials.started.values()))}

    @router.get("/{name}")
    async def status(name: str) -> dict[str, Any]:
        if name not in dials.started:
            raise Refusal(404, "No dial of that name was started.")
        return asdict(dials.started[name])

    return router


def _looking(model: Model, catalogue: Catalogue, lens: Lens) -> APIRouter:
    router, places = APIRouter(), asyncio.Semaphore(_MOST_WAITING_LOOKS)
    unembedding = cache(lambda: Unembedding.of(model))

    def view(body: bodies.Looking) -> dict[str, Any]:
        check_size(model, len(body.text))
        tokens = (model.tokenizer.encode_chat if body.chat else model.tokenizer.encode)(body.text)
        steer = translation.steering(body, model, catalogue)
        seen = look(model, tokens, lens, steer, last=body.last, unembedding=unembedding())
        return seen.as_json() | {"tuned": bool(lens.translators)}

    @router.post("/v1/lens")
    async def lens_grid(request: Request) -> dict[str, Any]:
        body = await parse(request, bodies.Looking)
        if places.locked():
            raise Refusal(429, "The lens is busy. Try again shortly.")
        async with places:
            return await in_own_thread(lambda: view(body))

    return router


def _page() -> APIRouter:
    router = APIRouter()
    files = {file.name: file for file in Path(__file__).with_name("page").iterdir()}

    @router.get("/")
    @router.get("/page/{name}")
    async def page(name: str = "index.html") -> Response:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[files[name].suffix])

    return router
