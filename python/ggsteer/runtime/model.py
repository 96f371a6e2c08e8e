"""A GGUF model to chat with, steer and read."""

import atexit
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Self, Unpack

import numpy as np

from ggsteer_convert import Array

from ..backend import Backend, Branches, Links
from ..errors import Error, require_extra
from ..prefix_tree import PrefixTree
from ..sampling import Sampling, with_defaults
from ..steering import Contrast, Part, Reading, Rule, Shift, Steer, When, flatten
from ..tokenizer import Prompt, Tokens, conversation
from ..vector import Vector
from . import devices
from .adapters import Lora
from .batch import MOST_SEQUENCES
from .capture import Capturer
from .context import PASS_ROWS, Context
from .generation import Generation, Reply, Stream
from .job import Job, Scoring
from .loop import Loop
from .plan import Plan, Rules
from .sampler import Sampler
from .turns import Turns
from .weights import Vocabulary, Weights
lazy from .graph.forward import GraphForward

_BRANCH_TOKENS = 128  # about what a trainer's prompt and reply take


type Watch = Reading | str | Sequence[Reading | str]


class Names(NamedTuple):
    """How the layers above turn a name into steering, or into a reading, for a model."""

    steering: Callable[[Model], Callable[[str], Part]]  # one for all of a call's names, so that they share work
    reading: Callable[[str, Model], Reading]


class Model(Backend):
    """From `ggsteer.load`. Safe to use from several threads: calls that overlap share a batch."""

    tokenizer: Vocabulary

    def __init__(
        self,
        weights: Weights,
        names: Names,
        *,
        context: int = 4096,
        threads: int | None = None,
        parallel: int | None = None,
        checkpoint: str | None = None,
    ) -> None:
        """`context` is the tokens that all sequences share, or 0 for as many as the model was trained on.
        `parallel` is the most sequences in one batch. `checkpoint` is what the file was converted from."""
        self.checkpoint = checkpoint
        self.weights = weights
        self._names = names
        self.shape = self.weights.shape
        self.tokenizer = Vocabulary(self.weights)
        self._cells = context or self.weights.trained_length
        self.context_length = min(self._cells, self.weights.trained_length or self._cells)
        self.threads = threads or devices.default_threads()
        self.parallel = parallel or (8 if self.weights.is_recurrent else 32)  # each recurrent state costs memory
        self.most_branches = max(1, min(self.parallel, self._cells // _BRANCH_TOKENS))
        self.turns = Turns()
        self._capturing = threading.RLock()  # taken before a turn, never within one
        self._tokenizing = threading.RLock()
        self._capturer = Capturer(self.weights, self.threads, self.turns)
        self._loop: Loop | None = None
        self._closed = False
        atexit.register(_close_at_exit, weakref.ref(self))

    def chat(
        self,
        prompt: Prompt,
        steer: Steer = None,
        *,
        system: str | None = None,
        watch: Watch = (),
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """Answers a text or a list of messages.

        `steer` is a vector, a rule, a name such as "pirate:0.8", or a list of them; `watch` likewise takes probes.
        `sampling` is such as `max_tokens`, `temperature`, `seed` and `stop`; `ggsteer.sampling` lists them all.
        """
        return self.batch([prompt], [steer], system=system, watch=watch, **sampling)[0]

    def complete(self, text: str, steer: Steer = None, *, watch: Watch = (), **sampling: Unpack[Sampling]) -> Reply:
        """Continues a text, with no chat template."""
        return self.batch([text], [steer], raw=True, watch=watch, **sampling)[0]

    def stream(
        self,
        prompt: Prompt,
        steer: Steer = None,
        *,
        system: str | None = None,
        raw: bool = False,
        watch: Watch = (),
        **sampling: Unpack[Sampling],
    ) -> Stream:
        """Like `chat`, or with `raw` like `complete`, a token at a time."""
        job = self.generation(prompt, steer, system, raw, self._readings(watch), sampling)
        return Stream(self.loop, job, lambda changed: self._rules(changed, prompt, system, raw))

    def batch(
        self,
        prompts: Sequence[Prompt],
        steers: Sequence[Steer] | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        watch: Watch = (),
        **sampling: Unpack[Sampling],
    ) -> list[Reply]:
        """Answers each prompt under its own steering, side by side. A list of one goes with all of the other."""
        if isinstance(prompts, str) or isinstance(steers, str) or not isinstance(steers, Sequence | None):
            raise Error("`batch` takes a list of prompts and a list of steerings.")
        steers, watch = list(map(self.parts, [None] if steers is None else steers)), self._readings(watch)
        count = len(steers) if len(prompts) == 1 else len(prompts)
        if len(steers) not in (1, count):
            raise Error(f"There are {len(prompts)} prompts but {len(steers)} steerings.")
        jobs = [
            self.generation(prompts[i % len(prompts)], steers[i % len(steers)], system, raw, watch, sampling)
            for i in range(count)
        ]
        with self._running(jobs):
            self._wait(jobs)
        return [job.reply() for job in jobs]

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], steer: Steer = None) -> Iterator[Array]:
        rules = self._rules(steer)
        pairs = list(zip(prompts, replies, strict=True))
        group = max(1, PASS_ROWS // max(map(len, replies), default=1))  # bounds the logits in memory
        for start in range(0, len(pairs), group):
            jobs = [self._scoring(prompt, reply[:-1], rules) for prompt, reply in pairs[start : start + group]]
            with self._running(jobs):
                self._wait(jobs)
            yield from (np.stack(job.logits) for job in jobs)

    @contextmanager
    def branches(self, prompts: Sequence[Tokens], steers: Sequence[Steer]) -> Iterator[Branches]:
        jobs = [self._scoring(prompt, [], self._rules(steer)) for prompt, steer in zip(prompts, steers, strict=True)]
        with self._running(jobs):
            yield _Branches(jobs, self._wait, self._check_length)

    def trace(
        self,
        tokens: Tokens,
        layers: Sequence[int],
        steer: Steer = None,
        keep: Callable[[Array], Array] = lambda hidden: hidden,
    ) -> Array:
        """The activations of every token of a prompt, [tokens, layers, width], or what `keep` makes of them.

        `keep` sees some tokens at a time, which bounds the memory. Blocks past the deepest layer do not run.
        """
        self._check_length(len(tokens))
        layers, rules = self.shape.layers(layers), self._rules(steer)
        if len(set(layers)) < len(layers):
            raise Error(f"Name each layer once, not {layers}.")
        if any(isinstance(rule, Shift) for rule in rules):
            raise Error("A shift of words acts after the last layer, so no layer shows it.")
        doses = Plan(rules).doses(range(1 - len(tokens), 1))
        with self._open(self._capturing):
            return np.concatenate(list(map(keep, self._capturer.trace(tokens, doses, layers))))

    def differentiable(self, device: str | None = None) -> GraphForward:
        require_extra("train", "A gradient")
        with self._open(self._capturing):  # which `adapt` and `close` wait for, and replies do not
            return GraphForward(self, self.weights, device)

    def native_layers(self) -> list[int]:
        """Those where llama.cpp itself adds a vector, and so any program that is built on it."""
        return [block for block, seen in enumerate(self.loop.context.tap.blocks) if seen.adds_vector]

    def steerable_layers(self) -> list[int]:
        return self.native_layers() or super().steerable_layers()

    def adapt(self, lora: Lora) -> None:
        """From now on, runs with these LoRA adapters and no others."""
        with self._open(self._capturing), self.turns:
            if self.weights.adapters.choose(lora):
                self._capturer.close()
                if self._loop:
                    self._loop.slots.clear()
                    self.weights.adapters.apply(self._loop.context.pointer)

    def residual_shift(self, texts: Sequence[Tokens], starts: Sequence[int], goal: Array, layers: list[int]) -> Array:
        with self._open(self._capturing):
            return self._capturer.residual_shift(texts, starts, goal, layers)

    def shares_prefixes(self, longest: int) -> bool:
        with self._open(self._capturing):
            # Over several passes, a sliding window may give up the cells that the next text would share.
            return not self._capturer.regroups and not (self.weights.window and longest > PASS_ROWS)

    @property
    def stamp(self) -> tuple[object, ...]:
        """Equal for as long as the model gives the same replies: its file, its context and its adapters."""
        return self.weights.files.stamp, self.context_length, *self.adapter_stamps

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

    def __repr__(self) -> str:
        return f"Model({self.shape.name!r}, {self.shape.blocks} blocks, width {self.shape.width})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _collect(
        self, tree: PrefixTree, links: Links, layers: list[int], sums: Array, advance: Callable[[int], object]
    ) -> None:
        with self._open(self._capturing):
            self._capturer.collect(tree, links, layers, sums, advance)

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

    def _encode(self, prompt: Prompt, system: str | None, raw: bool) -> list[int]:
        if raw and (system is not None or not isinstance(prompt, str)):
            raise Error("A raw prompt is one text, with no messages and no system prompt.")
        with self._open(self._tokenizing):
            tokens = self.tokenizer.encode(str(prompt)) if raw else self.tokenizer.encode_chat(prompt, system)
        self._check_length(len(tokens))
        return tokens

    def _check_length(self, tokens: int) -> None:
        if not 0 < tokens <= self.context_length:
            remedy = "Raise it with -c" if self._cells < self.weights.trained_length else "The model reads no more"
            raise Error(
                f"The prompt has {tokens:,} tokens and the context holds 1 to {self.context_length:,}. {remedy}."
            )

    def generation(
        self, prompt: Prompt, steer: Steer, system: str | None, raw: bool, watch: Sequence[Reading], sampling: Sampling
    ) -> Generation:
        """A job for `loop`, for a caller that steps it itself."""
        options = with_defaults(sampling)
        tokens = self._encode(prompt, system, raw)
        for reading in watch:
            if not isinstance(reading, Reading):
                raise Error(f"`watch` takes probes, their names, or Reading.along(vector), not {reading!r}.")
            self.shape.check_reading(reading)
        sampler = Sampler(options, self.weights, tokens)
        rules = self._rules(steer, prompt, system, raw)
        return Generation(tokens, rules, watch, options, self.tokenizer, sampler, self.context_length - len(tokens) + 1)

    def parts(self, steer: Steer) -> list[Part]:
        """With names looked up."""
        return flatten(steer, self._names.steering(self))

    def _readings(self, watch: Watch) -> list[Reading]:
        listed = [watch] if isinstance(watch, str) or not isinstance(watch, Iterable) else watch
        return [self._names.reading(each, self) if isinstance(each, str) else each for each in listed]

    def _scoring(self, prompt: Tokens, continuation: Tokens, rules: Rules) -> Scoring:
        self._check_length(len(prompt))
        self._check_length(len(prompt) + len(continuation))
        return Scoring(prompt, continuation, rules)

    def _rules(self, steer: Steer, prompt: Prompt | None = None, system: str | None = None, raw: bool = False) -> Rules:
        rules: list[Rule | Shift] = []
        for part in self.parts(steer):
            if isinstance(part, Rule):
                self.shape.check_rule(part)
                rules.append(part)
            elif isinstance(part, Shift):
                if part.logits.shape != (self.weights.vocabulary_size,):
                    raise Error(f"The shift is not for the {self.weights.vocabulary_size:,} tokens of this model.")
                rules.append(part)
            elif prompt is None:
                raise Error("A Contrast needs the text of a prompt. `contrast_rules` turns it into rules for one.")
            else:
                rules += self.contrast_rules(part, prompt, system, raw)
        return rules

    def contrast_rules(
        self, contrast: Contrast, prompt: Prompt, system: str | None = None, raw: bool = False
    ) -> list[Rule]:
        """What a Contrast does to this prompt. The reply keeps the difference found at the prompt's last token."""
        versions: Sequence[Prompt]
        if raw:
            versions = contrast.versions(str(prompt))
        else:
            messages = conversation(prompt)
            turn = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
            versions = [
                [*messages[:turn], {**messages[turn], "content": text}, *messages[turn + 1 :]]
                for text in contrast.versions(messages[turn]["content"])
            ]
        positive, negative = (self._encode(version, system, raw) for version in versions)
        layers = sorted(set(self.shape.layers(contrast.layers or range(0, self.shape.blocks, 2))))
        last = min(contrast.last, len(positive), len(negative), PASS_ROWS // 2)
        with self._open(self._capturing):
            shifts = self._capturer.contrast(positive, negative, last, contrast.strength, layers)
        return [
            Rule(Vector(dict(zip(layers, shift, strict=True))), when=When(step, step + 1) if step else "reply")
            for step, shift in enumerate(shifts, 1 - last)
        ]


def check_limits(context: int, threads: int | None, parallel: int | None) -> None:
    limits = [("context", context, 0, 2**24), ("threads", threads, 1, 512), ("parallel", parallel, 2, MOST_SEQUENCES)]
    for name, value, low, high in limits:
        if value is not None and not low <= value <= high:
            raise Error(f"{name} must be from {low} to {high:,}, not {value}.")


def _close_at_exit(reference: weakref.ref[Model]) -> None:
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
