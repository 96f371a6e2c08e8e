"""Replies in OpenAI's shapes, whole or as a stream of chunks."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Any

from ..backends.llama.generation.replies import Generation
from ..backends.llama.weights import Vocabulary
from ..core.errors import Error
from ..core.replies import Token
from .bodies import Chat, Completion
from .engine import Ticket
from .faults import described

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Answer:
    def __init__(self, body: Chat | Completion, ticket: Ticket, tokenizer: Vocabulary) -> None:
        self._body, self._ticket, self._tokenizer = body, ticket, tokenizer
        self._is_chat = isinstance(body, Chat)
        self._wants_logprobs = body.logprobs if isinstance(body, Chat) else body.logprobs is not None
        self._watched = [entry if isinstance(entry, str) else entry.probe for entry in body.watch]
        self._offsets = [0] * len(ticket.jobs)
        kind = "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion"
        identity = f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": body.model}

    async def whole(self) -> dict[str, Any]:
        async for _ in self._ticket.changes():
            pass
        choices = [self._choice(index, job.reply().tokens, True) for index, job in enumerate(self._ticket.jobs)]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        jobs = self._ticket.jobs
        sent = dict.fromkeys(range(len(jobs)), 0)
        async for _ in self._ticket.changes():
            chunks = []
            for index, start in list(sent.items()):
                ended, tokens = jobs[index].finished, jobs[index].written[start:]  # in this order: it may end meanwhile
                if fault := jobs[index].fault:
                    yield _event(described(fault if isinstance(fault, Error) else Error("The reply failed.")))
                    return
                if tokens or ended:
                    chunks.append(self._head | {"choices": [self._choice(index, tokens, ended, start == 0)]})
                sent[index] += len(tokens)
                if ended:
                    del sent[index]
            if chunks:
                yield "".join(map(_event, chunks))
        usage = self._head | {"choices": [], "usage": self._usage()}
        yield _event(usage) * self._body.stream_options.include_usage + "data: [DONE]\n\n"

    def _choice(self, index: int, tokens: Sequence[Token], ended: bool, opens: bool = True) -> dict[str, Any]:
        job, text = self._ticket.jobs[index], "".join(token.text for token in tokens)
        choice: dict[str, Any] = {"index": index, "finish_reason": _finish_reason(job) if ended else None}
        if self._is_chat:
            thought = "".join(token.reasoning for token in tokens)
            message = ({"role": "assistant"} if opens else {}) | {"content": text}
            choice["delta" if self._body.stream else "message"] = message | (
                {"reasoning_content": thought} if thought else {}
            )
        else:
            choice["text"] = text
        choice["logprobs"] = self._logprobs(index, tokens) if self._wants_logprobs else None
        if self._watched:
            choice["watch"] = [
                {"text": t.text, "scores": dict(zip(self._watched, t.readings, strict=True))} for t in tokens
            ]
            choice["alarms"] = {name: at for name, at in zip(self._watched, job.alarms, strict=True) if at is not None}
        return choice

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> dict[str, Any]:
        own = [self._entry(token.id, token.logprob or 0.0) for token in tokens]
        rivals = [[self._entry(*rival) for rival in token.likeliest] for token in tokens]
        if self._is_chat:
            return {"content": [entry | {"top_logprobs": top} for entry, top in zip(own, rivals, strict=True)]}
        *offsets, self._offsets[index] = accumulate((len(token.text) for token in tokens), initial=self._offsets[index])
        return {
            "tokens": [entry["token"] for entry in own],
            "token_logprobs": [entry["logprob"] for entry in own],
            "top_logprobs": [{entry["token"]: entry["logprob"] for entry in reversed(top)} for top in rivals],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._tokenizer.piece(token)
        return {"token": piece.decode(errors="replace"), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(piece)}

    def _usage(self) -> dict[str, Any]:
        asked = self._ticket.jobs[:: self._body.n]
        prompt, written = sum(job.prompt_length for job in asked), sum(len(job.written) for job in self._ticket.jobs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in asked)},
        }


def _finish_reason(job: Generation) -> str:
    return "content_filter" if job.finish == "alarm" else job.finish


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
