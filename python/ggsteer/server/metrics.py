"""Counts for Prometheus, under llama-server's names so that its dashboards work, and a log line for each request."""

import re
import time
from collections.abc import Sequence
from typing import Any

from fastapi import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Gauge, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..backends.llama.generation.replies import Generation
from ..core.progress import note
from .engine import Engine

_COUNTERS = {
    "prompt_tokens": "Tokens of prompts that were read.",
    "prompt_tokens_cached": "Tokens of prompts that the cache held.",
    "prompt_seconds": "Time spent reading prompts.",
    "tokens_predicted": "Tokens written.",
    "tokens_predicted_seconds": "Time spent writing.",
}
_POLLED = re.compile(r"GET (/v1)?/(health|metrics|slots|dials/.*|page/.*)|POST /v1/markdown")


def timings(job: Generation, step: int | None = None) -> dict[str, Any]:
    """As llama-server gives them: now, or as they were at a `step` of reading the prompt."""
    progress = job.progress[: None if step is None else step + 1] or [(job.cached_tokens, 0.0)]
    (_, began), (read, ended) = progress[0], progress[-1]
    written = len(job.written) if step is None else 0
    found: dict[str, Any] = {"cache_n": job.cached_tokens, "predicted_n": written}
    found["prompt_n"] = read - job.cached_tokens
    writing = job.last_written_at - ended if written else 0.0
    # The first token comes with the prompt.
    for part, tokens, seconds in [("prompt", found["prompt_n"], ended - began), ("predicted", written - 1, writing)]:
        is_timed = tokens > 0 and seconds > 0
        found[f"{part}_ms"] = 1000 * seconds
        found[f"{part}_per_token_ms"] = 1000 * seconds / tokens if is_timed else 0.0
        found[f"{part}_per_second"] = tokens / seconds if is_timed else 0.0
    return found


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._started = int(time.time())
        self._registry = registry = CollectorRegistry()
        self._counters = [
            Counter(f"llamacpp:{name}", meaning, registry=registry) for name, meaning in _COUNTERS.items()
        ]
        self.requests = Counter("ggsteer_requests", "Requests that were answered.", ["status"], registry=registry)
        processing = Gauge("llamacpp:requests_processing", "Replies being written.", registry=registry)
        processing.set_function(lambda: engine.writing)
        deferred = Gauge("llamacpp:requests_deferred", "Replies that wait.", registry=registry)
        deferred.set_function(lambda: engine.replies - engine.writing)

    def count(self, jobs: Sequence[Generation]) -> None:
        for each in map(timings, jobs):
            read = each["prompt_n"], each["cache_n"], each["prompt_ms"] / 1000
            amounts = *read, each["predicted_n"], each["predicted_ms"] / 1000
            for counter, amount in zip(self._counters, amounts, strict=True):
                counter.inc(amount)

    def page(self) -> Response:
        headers = {"Process-Start-Time-Unix": str(self._started)}
        return Response(generate_latest(self._registry), 200, headers, CONTENT_TYPE_PLAIN_0_0_4)


class Logging:
    """Never what was asked or answered. Polling is logged only when it fails."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 499  # the client left

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, sending)
        except Exception:
            status = 500
            raise
        finally:
            self._metrics.requests.labels(status).inc()
            request = f"{scope['method']} {scope['raw_path'].decode('latin-1'):.200}"
            if status != 200 or not _POLLED.fullmatch(request):
                took = f"{time.perf_counter() - start:.2f} s"
                note(f"{time.strftime('%H:%M:%S')} {request} {status}, {took}{_tokens(scope.get('jobs', []))}")


def _tokens(jobs: Sequence[Generation]) -> str:
    if not jobs:
        return ""
    each = list(map(timings, jobs))
    read, cached, written, rate = (
        sum(one[name] for one in each) for name in ("prompt_n", "cache_n", "predicted_n", "predicted_per_second")
    )
    return f", {read:,} tokens read, {cached:,} cached, {written:,} written at {rate:.1f} a second"
