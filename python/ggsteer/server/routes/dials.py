"""The vectors and probes on offer, and training, renaming and deleting the user's own dials."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from ...library import recipes
from ...training.recipe import Recipe
from ..bodies import NewDial, NewName, parse
from ..catalogue import Catalogue
from ..faults import Refusal
from ..trainings import Trainings


def router(catalogue: Catalogue, trainings: Trainings) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    def listed(name: str) -> dict[str, Any]:
        metadata = catalogue.vectors[name].metadata
        sides = {"sentence": metadata.sentence, "against": metadata.against}
        return {"name": name, **sides, "range": metadata.usable_range, "own": name in catalogue.own_files}

    @routes.get("/vectors")
    async def vectors() -> dict[str, Any]:
        untrained = [name for name in recipes.files() if name not in catalogue.vectors]
        return {"object": "list", "data": list(map(listed, catalogue.vectors)), "recipes": untrained}

    @routes.get("/vectors/{name}")
    def download(name: str) -> Response:
        name = name if name.casefold() in catalogue.vectors else name.removesuffix(".gguf")
        with tempfile.TemporaryDirectory() as folder:
            catalogue.vector(name).save(file := Path(folder, "vector.gguf"))
            headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}.gguf"}
            return Response(file.read_bytes(), 200, headers, "application/octet-stream")

    @routes.get("/probes")
    async def probes() -> dict[str, Any]:
        return {"object": "list", "data": [{"name": name} for name in catalogue.probe_names]}

    @routes.post("/dials", status_code=202)
    async def start(request: Request) -> dict[str, Any]:
        body = await parse(request, NewDial)
        if body.recipe is None:
            return asdict(trainings.start(Recipe(body.sentence or "", body.against), body.name, body.effort))
        if body.recipe not in recipes.files() or body.sentence or body.against:
            raise Refusal(400, f"Give a sentence, or else a recipe: {', '.join(recipes.files())}.", "recipe")
        return asdict(trainings.start(recipes.load(body.recipe), body.name or body.recipe, body.effort))

    @routes.get("/dials")
    async def started() -> dict[str, Any]:
        return {"object": "list", "data": list(map(asdict, trainings.started.values()))}

    @routes.get("/dials/{name}")
    async def status(name: str) -> dict[str, Any]:
        return asdict(trainings.named(name))

    @routes.post("/dials/{name}/cancel")
    async def cancel(name: str) -> dict[str, Any]:
        return asdict(trainings.cancel(name))

    @routes.post("/dials/{name}")
    async def rename(name: str, request: Request) -> dict[str, Any]:
        wanted = (await parse(request, NewName)).name
        renamed = catalogue.rename(name, wanted, trainings.under_way)
        trainings.started.pop(name, None)
        return listed(renamed)

    @routes.delete("/dials/{name}")
    async def delete(name: str) -> dict[str, Any]:
        catalogue.delete(name)
        trainings.started.pop(name, None)
        return {"name": name, "deleted": True}

    return routes
