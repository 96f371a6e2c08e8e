"""A reply as it is written: tokens, text, and why it ended."""

import codecs
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from ggsteer_convert import Array

from ....core.errors import Error, finite
from ....core.probabilities import largest, log_softmax
from ....core.replies import Finish, PartialCall, Reply, Token, ToolCall
from ....core.sampling import USUAL_ANSWER
from ....core.steering import Monitor
from ...interface import Request
from ..context import Context
from ..plan import Plan, Rules
from ..weights import Vocabulary
from .job import Job
from .loop import Loop
from .sampler import Sampler


class _Text:
    """Bytes to text, holding back whatever could still turn into a stop text."""

    def __init__(self, stops: str | Sequence[str], more: Sequence[str]) -> None:
        self._stops = [*([stops] if isinstance(stops, str) else stops), *more]
        if not all(isinstance(stop, str) and stop for stop in self._stops):
            raise Error(f"A stop is a text that is not empty, not {stops!r}.")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = ""  # by which text

    def add(self, piece: bytes, final: bool) -> str:
        text = self._held + self._decoder.decode(piece, final)
        if found := [(place, stop) for stop in self._stops if (place := text.find(stop)) >= 0]:
            place, self.stopped = min(found)
            return text[:place]
        ready = len(text)
        if self._stops and not final:
            ready = next(i for i in range(ready + 1) if any(stop.startswith(text[i:]) for stop in self._stops))
        self._held = text[ready:]
        return text[:ready]


class Generation(Job):
    def __init__(
        self,
        request: Request,
        rules: Rules,
        tokenizer: Vocabulary,
        sampler: Sampler,
        room: int,
    ) -> None:
        """`room` is how many tokens the context has left."""
        options, watch, session = request.sampling, request.watch, request.session
        super().__init__(request.tokens, rules, watch)
        self._tokenizer = tokenizer
        self._sampler = sampler
        self._session = session
        self._markup = session.native.markup if session else set()
        self._text = _Text(options.get("stop", ()), session.native.stops if session else ())
        self._ignore_end = options.get("ignore_end", False)
        self._room = room
        self._limit = room if (limit := options.get("max_tokens", USUAL_ANSWER)) is None else limit
        self._thinks_freely = "max_tokens" not in options
        self._logprobs = options.get("logprobs")
        self._is_post_sampling = options.get("post_sampling_probs", False)
        self._has_tools = bool(options.get("tools"))
        self._tool_calls: list[ToolCall] = []
        self.calls_so_far: list[PartialCall] = []
        self._scored: list[Token] = []
        self.may_reuse = options.get("cache_prompt", True)
        if options.get("prompt_logprobs"):
            self.next_output = 0
        self.writing = session.part if session else "answer"
        self._monitors = [(n, each) for n, each in enumerate(watch) if isinstance(each, Monitor)]
        self._monitored: list[list[float]] = [[] for _ in watch]
        self.alarms: list[int | None] = [None] * len(watch)
        self.written: list[Token] = []
        self.finish: Finish = "length"
        self.finished = self._limit == 0 and not options.get("prompt_logprobs")
        self.last_written_at = 0.0
        self.runs_ahead = True  # else it pauses after each token

    def receive(self, context: Context, row: int, logits: Array, likeliest: int) -> None:
        if self.next_output < self.prompt_length:
            given = Token(self.tokens[self.next_output], "")
            self._scored.append(_with_logprobs(given, logits, self._logprobs or 0))
            return
        if self._limit == 0:
            self.finished = True
            return
        token = self._sampler.choose(context, row, logits, likeliest)
        while (ended := (piece := self._tokenizer.in_reply(token)) is None) and self._ignore_end:
            logits[token] = -math.inf
            token = self._sampler.choose(context, row, logits, int(logits.argmax()))
        self._sampler.accept(token)
        readings = tuple(context.tap.readings(row)) if self.projections else ()
        self._limit += self._thinks_freely and self.writing == "thinking"
        last = ended or len(self.written) + 1 == min(self._limit, self._room)
        if self._monitors and self._must_stop(None if ended else readings, last):
            self.finish, self.finished = "alarm", True
            return
        piece = self._tokenizer.piece(token) if token in self._markup else piece or b""
        thought, text = "", self._text.add(piece, last)
        stopped = bool(self._text.stopped)
        if session := self._session:
            thought, text = session.feed(text, token if text.encode() == piece else -1, last or stopped)
            self.writing = session.part
            self.calls_so_far = session.calls_so_far if self._has_tools else []
            self._tool_calls = session.tool_calls if ended or stopped else []
        self.wanted = self.runs_ahead
        if not ended:
            self.tokens.append(token)
        if text or thought or not ended:
            chosen = Token(token, text, readings, reasoning=thought)
            self.last_written_at = time.perf_counter()
            self.written.append(chosen if self._logprobs is None else self._rated(chosen, logits, self._logprobs))
        if ended or stopped:
            self.finish = "stop"
        self.finished = last or stopped

    @property
    def stop_text(self) -> str:
        """The one that ended it, if any did."""
        return self._text.stopped

    @property
    def filled_context(self) -> bool:
        return self.finish == "length" and len(self.written) == self._room

    def reply(self) -> Reply:
        if self.fault:
            raise self.fault
        tokens = list(self.written)
        text, thought = "".join(token.text for token in tokens), "".join(token.reasoning for token in tokens)
        counts = self.prompt_length, self.cached_tokens
        return Reply(text, tokens, self.finish, *counts, list(self.alarms), thought, self._tool_calls, self._scored)

    def _rated(self, token: Token, logits: Array, count: int) -> Token:
        if not self._is_post_sampling:
            return _with_logprobs(token, logits, count)
        logprobs = {each: math.log(probability) for each, probability in self._sampler.candidates(count).items()}
        return replace(token, logprob=logprobs.get(token.id, -math.inf), likeliest=tuple(logprobs.items())[:count])

    def _must_stop(self, readings: Sequence[float] | None, last: bool) -> bool:
        stops = False
        for index, monitor in self._monitors:
            self._monitored[index] += [readings[index]] if readings else []
            if self.alarms[index] is None and monitor.level(self._monitored[index], last) > monitor.threshold:
                self.alarms[index] = len(self.written)
                stops |= monitor.stop
        return stops


def _with_logprobs(token: Token, logits: Array, count: int) -> Token:
    logprobs = log_softmax(logits)
    likeliest = tuple((each, float(logprobs[each])) for each in largest(logprobs, count))
    return replace(token, logprob=float(logprobs[token.id]), likeliest=likeliest)


class TokenStream(Iterator[Token]):
    """Computes each token only when it is asked for, so a change of steering reaches the very next one."""

    def __init__(self, loop: Loop, job: Generation) -> None:
        self._loop = loop
        self._job = job
        self._yielded = 0
        job.wanted = job.runs_ahead = False
        loop.add([job])

    def __next__(self) -> Token:
        job = self._job
        if self._yielded == len(job.written):
            job.wanted = True
            try:
                self._loop.run_until(lambda: job.finished or self._yielded < len(job.written))
            except BaseException:
                self.close()
                raise
        if self._yielded < len(job.written):
            self._yielded += 1
            return job.written[self._yielded - 1]
        raise job.fault or StopIteration

    @property
    def strength(self) -> float:
        """Multiplies the strength of all its rules."""
        return self._job.plan.factor

    @strength.setter
    def strength(self, factor: float) -> None:
        self._job.plan.factor = finite(factor, "A strength")

    def _follow(self, rules: Rules) -> None:
        self._job.plan = Plan(rules)

    @property
    def reply(self) -> Reply:
        """What has been written so far."""
        return self._job.reply()

    def close(self) -> None:
        """Ends the reply here."""
        self._job.finished = True

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
