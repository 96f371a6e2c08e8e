"""The back end for a GGUF model."""

import atexit
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

from ggsteer_convert import Array

from ...core.errors import Error, TooLong
from ...core.extras import require_extra
from ...core.prompts import Prompt, Tokens
from ...core.replies import Reply
from ...core.sampling import Sampling
from ...core.steering import Reading, Rule, Shift, Steer, flatten
from ...core.vector import spell_layers
from ..capture import Capture, Receiver
from ..interface import Backend, Branches, Request, unsteered_prefix
from . import devices
from .adapters import Lora
from .batch import MOST_SEQUENCES
from .capturing import Capturer
from .context import Context
from .generation.job import Job, Scoring
from .generation.loop import Loop
from .generation.replies import Generation
from .generation.sampler import Sampler, llama_defaults, model_defaults
from .placement import PASS_ROWS
from .plan import Rules
from .turns import Turns
from .weights import Vocabulary, Weights
lazy from .graph.forward import GraphForward

_BRANCH_TOKENS = 128  # about what a trainer's prompt and reply take
_WORTH_A_CHECKPOINT = 32  # tokens
_WINDOW_CELLS = 8192


class LlamaBackend(Backend):
    """Safe to use from several threads: calls that overlap share a batch."""

    tokenizer: Vocabulary

    def __init__(
        self,
        weights: Weights,
        threads: int | None = None,
        parallel: int | None = None,
        template: str | None = None,
        chat_options: Sampling | None = None,
    ) -> None:
        """`parallel` is the most sequences in one batch."""
        self._weights = weights
        self.info = weights.info
        self.tokenizer = Vocabulary(weights, template, chat_options)
        self._defaults = model_defaults(weights)
        self._cells = weights.context
        self.context_length = min(self._cells, weights.trained_length or self._cells)
        self.threads = threads or devices.default_threads()
        self.parallel = parallel or _usual_sequences(weights)
        self.most_branches = max(1, min(self.parallel, self._cells // _BRANCH_TOKENS))
        self.turns = Turns()
        self._capturing = threading.RLock()  # taken before a turn, never within one
        self._tokenizing = threading.RLock()
        self._capturer = Capturer(weights, self.threads, self.turns)
        self._loop: Loop | None = None
        self._closed = False
        atexit.register(_close_at_exit, weakref.ref(self))

    def request(
        self,
        prompt: Prompt | Tokens,
        steer: Steer,
        system: str | None,
        raw: bool,
        watch: Sequence[Reading],
        sampling: Sampling,
    ) -> Request:
        with self._open(self._tokenizing):
            return super().request(prompt, steer, system, raw, watch, sampling)

    def check_length(self, tokens: int) -> None:
        if not 0 < tokens <= self.context_length:
            remedy = "Raise it with -c" if self._cells < self.weights.trained_length else "The model reads no more"
            message = f"The prompt has {tokens:,} tokens and the context holds 1 to {self.context_length:,}. {remedy}."
            raise TooLong(message, tokens, self.context_length) if tokens else Error(message)

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        jobs = list(map(self.job, requests))
        with self._running(jobs):
            self._wait(jobs)
        return [job.reply() for job in jobs]

    def job(self, request: Request) -> Generation:
        """For `loop`, for a caller that steps it itself."""
        for reading in request.watch:
            if not isinstance(reading, Reading):
                raise Error(f"`watch` takes probes, their names, or Reading.along(vector), not {reading!r}.")
            self.info.check_reading(reading)
        tokens, session = request.tokens, request.session
        with self._open(self._tokenizing):
            sampler = Sampler(self._defaults | request.sampling, self.weights, tokens, session)
            checkpoint_at = self._checkpoint_place(request)
        room = self.context_length - len(tokens) + 1
        job = Generation(request, self.rules(request.steer), self.tokenizer, sampler, room)
        job.checkpoint_at = checkpoint_at
        for end, steer in request.earlier:  # a contrast or a shift only ever acted on the reply's own tokens
            job.keep_steering(end, self.rules([part for part in flatten(steer) if isinstance(part, Rule)]))
        return job

    @cached_property
    def default_sampling(self) -> Sampling:
        """The value of each sampler's option where a reply gives none."""
        return llama_defaults() | self._defaults

    def _checkpoint_place(self, request: Request) -> int:
        """Just before the reply's opening, which the next turn may write otherwise. 0 where none is needed."""
        least = _WORTH_A_CHECKPOINT if self.weights.is_recurrent else self.weights.window
        if not least:  # its cache can be cut back to any token
            return 0
        opening = self.tokenizer.encode_part(request.session.native.opening) if request.session else []
        shared = len(request.tokens) - len(opening) - 1
        return shared if shared > least else 0

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], steer: Steer = None) -> Iterator[Array]:
        rules = self.rules(steer)
        pairs = list(zip(prompts, replies, strict=True))
        group = max(1, PASS_ROWS // max(map(len, replies), default=1))  # bounds the logits in memory
        for start in range(0, len(pairs), group):
            jobs = [self._scoring(prompt, reply[:-1], rules) for prompt, reply in pairs[start : start + group]]
            with self._running(jobs):
                self._wait(jobs)
            yield from (np.stack(job.logits) for job in jobs)

    @contextmanager
    def branches(self, prompts: Sequence[Tokens], steers: Sequence[Steer]) -> Iterator[Branches]:
        jobs = [self._scoring(prompt, [], self.rules(steer)) for prompt, steer in zip(prompts, steers, strict=True)]
        if self.weights.is_recurrent:  # its sequences cannot share, but each can go back to this point for a later call
            shared = unsteered_prefix(prompts, steers)
            for job, steer in zip(jobs, steers, strict=True):
                job.checkpoint_at = shared if steer is None else 0
        with self._running(jobs):
            yield _Branches(jobs, self._wait, self.check_length)

    def run_capture(self, capture: Capture, receive: Receiver) -> None:
        rules = self.rules(capture.steer)
        if any(isinstance(rule, Shift) for rule in rules):
            raise Error("A shift of words acts after the last layer, so no layer shows it.")
        with self._open(self._capturing):
            self._capturer.run(capture, rules, receive)

    def shares_prefixes(self, longest: int) -> bool:
        with self._open(self._capturing):
            return self._capturer.shares_prefixes(longest)

    def differentiable(self, device: str | None = None) -> GraphForward:
        require_extra("train", "A gradient")
        with self._open(self._capturing):  # which `adapt` and `close` wait for, and replies do not
            return GraphForward(self, self.weights, device)

    def on_cpu(self) -> LlamaBackend:
        """The same model and adapters, straight from the mapped file, to compare a device with."""
        weights = Weights.load(self.weights.files.paths(), as_stored=True)
        weights.context = self._cells  # by which some models choose their rope
        weights.adapters.choose(self.weights.adapters.chosen)
        return LlamaBackend(weights, self.threads, self.parallel)

    @property
    def weights(self) -> Weights:
        return self._weights

    def native_layers(self) -> list[int]:
        return self.loop.context.native_layers

    def adapt(self, lora: Lora) -> None:
        with self._open(self._capturing), self.turns:
            if self.weights.adapters.choose(lora):
                self._capturer.close()
                if self._loop:
                    self._loop.slots.clear()
                    self.weights.adapters.apply(self._loop.context.pointer)

    @property
    def adapter_stamps(self) -> tuple[object, ...]:
        return tuple(self.weights.adapters.scales.items())

    @property
    def loop(self) -> Loop:
        with self._open(self.turns):
            if self._loop is None:
                self._loop = Loop(Context(self.weights, self._cells, self.parallel, self.threads), self.turns)
            return self._loop

    def forget(self) -> None:
        with self._open(self.turns):
            if self._loop:
                self._loop.slots.clear()

    def close(self) -> None:
        """Frees the model, once the step that another thread may be in has ended."""
        self._closed = True
        if self.turns.is_mine or self._capturing._is_owned() or self._tokenizing._is_owned():  # type: ignore[attr-defined]
            return  # a signal handler, in the middle of this thread's own step: the garbage collector will free it
        with self._capturing, self._tokenizing, self.turns:
            if self._loop:
                self._loop.close()
            self._loop = None
            self._capturer.close()
            self.weights.close()

    def rules(self, steer: Steer) -> Rules:
        """Checked against this model."""
        rules: list[Rule | Shift] = []
        for part in flatten(steer):
            if isinstance(part, Rule):
                self.info.check_rule(part)
                part = self._as_in_stock(part)
            elif not isinstance(part, Shift):
                raise Error("A Contrast needs the text of a prompt. `contrast_rules` turns it into rules for one.")
            elif part.logits.shape != (self.weights.vocabulary_size,):
                raise Error(f"The shift is not for the {self.weights.vocabulary_size:,} tokens of this model.")
            rules.append(part)
        return rules

    def _as_in_stock(self, rule: Rule) -> Rule:
        """Some architectures add a control vector in only some of their blocks, and a file should mean one thing."""
        if rule.operator != "add" or not (native := self._native_layers):
            return rule
        ignored = [layer for layer in rule.vector.layers if layer and layer not in native]
        if not ignored:
            return rule
        where = (
            f"In the {self.info.architecture!r} architecture, llama.cpp adds no vector at layer {spell_layers(ignored)}"
        )
        if len(ignored) == len(rule.vector.layers):
            raise Error(f"{where}, and this one has no other.")
        self.info.warn_once(str(ignored), f"{where}, so that part of this one is left out.")
        return replace(rule, vector=rule.vector.only({0, *native}))

    @cached_property
    def _native_layers(self) -> list[int]:
        return self.native_layers()

    @contextmanager
    def _open(self, lock: AbstractContextManager[object]) -> Iterator[None]:
        with lock:
            if self._closed:
                raise Error("The model is closed.")
            yield

    @contextmanager
    def _running(self, jobs: Sequence[Job]) -> Iterator[None]:
        try:
            self.loop.add(jobs)
            yield
        finally:
            for job in jobs:
                job.finished = True

    def _wait(self, jobs: Sequence[Job]) -> None:
        loop = self.loop
        for job in jobs:
            loop.run_until(lambda job=job: job.finished or not job.wanted)  # type: ignore[misc]
            if job.fault:
                raise job.fault

    def _scoring(self, prompt: Tokens, continuation: Tokens, rules: Rules) -> Scoring:
        self.check_length(len(prompt))
        self.check_length(len(prompt) + len(continuation))
        return Scoring(prompt, continuation, rules)


def _usual_sequences(weights: Weights) -> int:
    """Each one costs a recurrent state, or a sliding window of its own."""
    if weights.is_recurrent:
        return 8
    return (
        min(32, max(4, _WINDOW_CELLS // weights.window)) if weights.window and weights.context > _WINDOW_CELLS else 32
    )


def check_limits(threads: int | None, parallel: int | None) -> None:
    limits = [("threads", threads, 1, 512), ("parallel", parallel, 1, MOST_SEQUENCES)]
    for name, value, low, high in limits:
        if value is not None and not low <= value <= high:
            raise Error(f"{name} must be from {low} to {high:,}, not {value}.")


def _close_at_exit(reference: weakref.ref[LlamaBackend]) -> None:
    """Under the lock, before the finalizers would free it beneath a daemon thread."""
    if model := reference():
        model.close()


class _Branches:
    def __init__(
        self, jobs: list[Scoring], wait: Callable[[list[Scoring]], None], check: Callable[[int], None]
    ) -> None:
        self._jobs = jobs
        self._wait = wait
        self._check_length = check

    def logits(self) -> Array:
        self._wait(self._jobs)
        return np.stack([job.logits[-1] for job in self._jobs])

    def extend(self, tokens: Sequence[int | None]) -> None:
        for job, token in zip(self._jobs, tokens, strict=True):
            if token is None:
                job.finished = True
            else:
                self._check_length(len(job.tokens) + 1)
                job.logits.clear()
                job.tokens.append(token)
                job.wanted = True
