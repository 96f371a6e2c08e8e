"""What is served, and how busy the server is."""

from typing import Any

from fastapi import APIRouter, Response

from .. import translation
from ..apis.answer import build_info
from ..apis.native import settings
from ..bodies import Steered
from ..engine import in_own_thread
from ..faults import Refusal
from ..service import Service


def router(service: Service) -> APIRouter:
    routes, model, engine = APIRouter(), service.model, service.engine
    tokenizer, context = model.tokenizer, model.context_length

    def entry(name: str) -> dict[str, Any]:
        meta = {"n_ctx": context, "n_ctx_train": model.weights.trained_length, "n_vocab": tokenizer.size}
        names = {"id": name, "name": name, "display_name": name, "tags": service.settings.tags}
        names["aliases"] = service.settings.aliases if name == service.name else []
        return names | {"object": "model", "type": "model", "created": 0, "owned_by": "ggsteer", "meta": meta}

    @routes.get("/health")
    @routes.get("/v1/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "replies": engine.replies}

    @routes.get("/models")
    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        dials = (f"{service.name}+{name}" for name in service.catalogue.vectors)
        return {"object": "list", "data": list(map(entry, [service.name, *service.settings.presets, *dials]))}

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        await in_own_thread(lambda: translation.steering(Steered(model=name[:400]), service))
        base, dials = translation.model_name(name, service)
        if base == service.name and not dials and name.casefold() != base.casefold():
            raise Refusal(404, f"There is no model {name!r:.80}. This one is {base!r}.", "model", "model_not_found")
        return entry(name)

    @routes.get("/props")
    async def properties() -> dict[str, Any]:
        bos, eos = ("" if token is None else tokenizer.decode([token]) for token in (tokenizer.bos, tokenizer.eos))
        return {
            "default_generation_settings": {"params": settings(service, service.settings.sampling), "n_ctx": context},
            "total_slots": model.backend.parallel,
            "model_alias": service.name,
            "model_path": str(model.weights.path),
            "modalities": dict.fromkeys(["vision", "video", "audio"], False),
            "chat_template": tokenizer.template or "",
            "chat_template_caps": tokenizer.template_capabilities,
            "bos_token": bos,
            "eos_token": eos,
            "build_info": build_info(),
            "is_sleeping": False,
        }

    @routes.get("/slots")
    async def slots() -> list[dict[str, Any]]:
        if not service.settings.shows_slots:
            raise Refusal(501, "The server was started with --no-slots.")
        busy = engine.writing
        return [{"id": n, "n_ctx": context, "is_processing": n < busy} for n in range(model.backend.parallel)]

    @routes.get("/metrics")
    async def metrics() -> Response:
        return service.metrics.page()

    return routes
