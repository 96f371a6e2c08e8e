"""A request's replies as they are written, and the parts of an answer that several APIs have."""

import json
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any, ClassVar

from ...backends.llama.generation.replies import Generation
from ...backends.llama.native import bridge
from ...core.errors import Error
from ...core.replies import PartialCall, Token
from .. import translation
from ..engine import QUIET_SECONDS, Ticket
from ..faults import described
from ..metrics import timings
from ..service import Service
from .generating import Generating

type Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@cache
def build_info() -> str:
    return f"{bridge().build_info()}-ggsteer-{version('ggsteer')}"


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


@dataclass(frozen=True)
class CallPiece:
    index: int
    call: PartialCall
    arguments: str  # what is new of them
    is_first: bool


@dataclass
class _Sent:
    progress: int = 0
    tokens: int = 0
    arguments: list[int] = field(default_factory=list)  # characters, of each call

    def call_pieces(self, calls: Sequence[PartialCall], has_ended: bool) -> Iterator[CallPiece]:
        for index, call in enumerate(calls):
            # Until its arguments begin, a call's name may be incomplete.
            if is_first := index == len(self.arguments) and bool(call.arguments or has_ended):
                self.arguments.append(0)
            if index < len(self.arguments) and ((new := call.arguments[self.arguments[index] :]) or is_first):
                self.arguments[index] += len(new)
                yield CallPiece(index, call, new, is_first)


class Answer[Asked: Generating](ABC):
    """The methods from `opening` to `closing` give a stream's events. Their `index` is a reply's."""

    names_events: ClassVar[bool] = False
    last_line: ClassVar[str] = ""

    def __init__(self, body: Asked, ticket: Ticket, service: Service) -> None:
        self.body, self.jobs, self.service = body, ticket.jobs, service
        self._ticket = ticket
        self._watched = [entry if isinstance(entry, str) else entry.probe for entry in body.watch]
        base, dials = translation.model_name(body.model, service)
        self.model_name = "+".join([base, *dials])
        self.created = int(time.time())

    @abstractmethod
    def whole(self) -> Any:
        """Once all replies have ended."""

    def opening(self) -> Iterable[Json]:
        return ()

    def progressing(self, index: int) -> Iterable[Json]:
        """An event that says nothing, to carry the prompt's progress."""
        return ()

    @abstractmethod
    def writing(self, index: int, tokens: Sequence[Token], calls: Sequence[CallPiece]) -> Iterable[Json]: ...

    @abstractmethod
    def ending(self, index: int) -> Iterable[Json]: ...

    def closing(self) -> Iterable[Json]:
        return ()

    async def events(self) -> AsyncIterator[str]:
        going = {index: _Sent() for index in range(len(self.jobs))}
        events, last_sent = list(self.opening()), time.monotonic()
        async for _ in self._ticket.changes():
            for index, sent in list(going.items()):
                has_ended = self.jobs[index].finished  # first, since it may end meanwhile
                if fault := self.jobs[index].fault:
                    failure = described(fault if isinstance(fault, Error) else Error("The reply failed."))
                    yield self._framed([*events, failure])
                    return
                events += self._news(index, sent, has_ended)
                if has_ended:
                    del going[index]
            if going and (events or time.monotonic() - last_sent >= QUIET_SECONDS):
                yield self._framed(events) or ":\n\n"  # a comment, or a client might give up during a long prompt
                events, last_sent = [], time.monotonic()
        yield self._framed([*events, *self.closing()]) + self.last_line

    def _news(self, index: int, sent: _Sent, has_ended: bool) -> Iterator[Json]:
        job = self.jobs[index]
        tokens = job.written[sent.tokens :]
        sent.tokens += len(tokens)
        while self.body.return_progress and sent.progress < len(job.progress):
            so_far = timings(job, sent.progress)
            read = {"total": job.prompt_length, "cache": job.cached_tokens, "time_ms": so_far["prompt_ms"]}
            progress = {"prompt_progress": read | {"processed": job.progress[sent.progress][0]}, "timings": so_far}
            yield from (event | progress for event in self.progressing(index))
            sent.progress += 1
        if (calls := list(sent.call_pieces(job.calls_so_far, has_ended))) or tokens:
            timed = {"timings": timings(job)} if self.body.timings_per_token else {}
            yield from (event | timed for event in self.writing(index, tokens, calls))
        if has_ended:
            yield from self.ending(index)

    def _framed(self, events: Iterable[Json]) -> str:
        name = "event: {0[type]}\n" if self.names_events else ""
        return "".join(f"{name.format(event)}data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events)

    def usage(self) -> tuple[int, int, int]:
        """The prompts' tokens, those of them that were cached, and the tokens written."""
        asked, written = self.jobs[:: self.body.n], sum(len(job.written) for job in self.jobs)
        return sum(job.prompt_length for job in asked), sum(job.cached_tokens for job in asked), written

    def readings(self, job: Generation, tokens: Sequence[Token]) -> Json:
        if not self._watched:
            return {}
        return {
            "watch": [{"text": t.text, "scores": dict(zip(self._watched, t.readings, strict=True))} for t in tokens],
            "alarms": {name: at for name, at in zip(self._watched, job.alarms, strict=True) if at is not None},
        }

    def rated(self, token: Token) -> Json:
        """With its log-probability, and the likeliest tokens in its place."""
        rivals = [self._entry(*rival) for rival in token.likeliest]
        key = "top_probs" if self.body.post_sampling_probs else "top_logprobs"
        return self._entry(token.id, token.logprob or 0.0) | {key: rivals}

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self.service.model.tokenizer.piece(token)
        entry = {"id": token, "token": piece.decode(errors="replace"), "bytes": list(piece)}
        entry["logprob"] = max(logprob, _LEAST_LOGPROB)
        return entry | ({"prob": math.exp(logprob)} if self.body.post_sampling_probs else {})


def text_of(tokens: Iterable[Token]) -> str:
    return "".join(token.text for token in tokens)
