"""What training and interpreting need from a model: to tokenize, generate, capture and differentiate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, Self, Unpack

import numpy as np

from ggsteer_convert import Array

from ..core.errors import Error
from ..core.model_info import ModelInfo
from ..core.prefix_tree import common_length
from ..core.prompts import Prompt, Tokens, are_tokens, conversation
from ..core.replies import Reply
from ..core.sampling import Sampling, checked
from ..core.steering import Reading, Steer
from .capture import Capture, Reads, Receiver
from .tokenizer import Tokenizer
lazy from .chat import Session
lazy from .differentiable import Differentiable
lazy from .llama.adapters import Lora
lazy from .llama.weights import Weights

_MOST_BYTES = 2**31  # of activations at once
_WORTH_SHARING = 32  # tokens
_OVERFLOWED = "The model's activations overflowed or became NaN. If it is steered, lower the strength."


def _numbered(text: int) -> str:
    return f"text {text + 1}"


@dataclass(frozen=True)
class Request:
    """What one reply needs, checked."""

    tokens: Tokens
    steer: Steer
    watch: Sequence[Reading]
    sampling: Sampling
    session: Session | None  # which parses a reply in a chat
    earlier: Sequence[tuple[int, Steer]] = ()  # up to which token each earlier steering holds, in place of `steer`


class Branches(Protocol):
    """Sequences whose next tokens the caller chooses."""

    def logits(self) -> Array:
        """[sequences, vocabulary], for the token after each."""

    def extend(self, tokens: Sequence[int | None]) -> None:
        """None ends a sequence; its logits mean nothing from then on."""


def unsteered_prefix(prompts: Sequence[Tokens], steers: Sequence[Steer]) -> int:
    """How many tokens the unsteered prompts all begin with, short of the last of any; 0 if that is only a few."""
    plain = [list(prompt[:-1]) for prompt, steer in zip(prompts, steers, strict=True) if steer is None]
    shared = common_length(min(plain), max(plain)) if len(plain) > 1 else 0
    return shared if shared >= _WORTH_SHARING else 0


class Backend(ABC):
    """Takes vectors and rules, never their names. What a back end cannot do, it refuses with an `Error`."""

    info: ModelInfo
    tokenizer: Tokenizer
    context_length: int  # the most tokens in one text
    most_branches = 64  # more than this would keep pushing each other out of the cache

    # Tokenizing

    def check_length(self, tokens: int) -> None:
        """Raises an `Error` unless a prompt of so many tokens fits the context."""
        if not 0 < tokens <= self.context_length:
            raise Error(f"The prompt has {tokens:,} tokens and the model reads 1 to {self.context_length:,}.")

    # Generating

    @abstractmethod
    def branches(self, prompts: Sequence[Tokens], steers: Sequence[Steer]) -> AbstractContextManager[Branches]:
        """A sequence for each prompt, under its own steering, to be extended a token at a time."""

    @abstractmethod
    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], steer: Steer = None) -> Iterator[Array]:
        """For each reply, the logits that predict its tokens: [tokens, vocabulary]."""

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        """Samples a reply to each request, side by side."""
        raise self._needs_gguf()

    def request(
        self,
        prompt: Prompt | Tokens,
        steer: Steer,
        system: str | None,
        raw: bool,
        watch: Sequence[Reading],
        sampling: Sampling,
    ) -> Request:
        """The arguments of one reply, as `generate` takes them. Token ids, or with `raw` a text, get no template."""
        options, session = self.tokenizer.options_with(checked(sampling)), None
        earlier = []
        if not raw and not are_tokens(prompt):
            earlier = self._earlier_steering(prompt, system, options)
            prompt, session = self.tokenizer.session(prompt, system, options)
        elif system is not None or options.get("tools") or not (isinstance(prompt, str) or are_tokens(prompt)):
            raise Error("A raw prompt is one text or its token ids, with no messages, system prompt or tools.")
        tokens = self.tokenizer.encode(prompt)
        self.check_length(len(tokens))
        return Request(tokens, steer, watch, options, session, earlier)

    def _earlier_steering(self, prompt: Prompt, system: str | None, options: Sampling) -> list[tuple[int, Steer]]:
        """A message's `steer` is what it was written under, and holds since the last message that has one."""
        messages = conversation(prompt)
        turns = [n for n, each in enumerate(messages) if "steer" in each]
        if any(messages[turn]["role"] != "assistant" for turn in turns):
            raise Error("Only an assistant's message takes `steer`: the steering that it was written under.")
        ends = self.tokenizer.turn_ends(messages, system, options, turns) if turns else {}
        return [(ends[turn], messages[turn]["steer"]) for turn in turns if turn in ends]

    def answers(
        self,
        prompts: Sequence[Prompt],
        steer: Steer = None,
        system: str | None = None,
        watch: Sequence[Reading] = (),
        **sampling: Unpack[Sampling],
    ) -> list[Reply]:
        """Replies that begin at the answer, with no thought before it, as training and judging want them."""
        tokens = [self.tokenizer.encode_chat(prompt, system) for prompt in prompts]
        return self.batch(tokens, [steer], watch=watch, **sampling)

    def batch(
        self,
        prompts: Sequence[Prompt | Tokens],
        steers: Sequence[Steer] | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        watch: Sequence[Reading] = (),
        **sampling: Unpack[Sampling],
    ) -> list[Reply]:
        """Answers each prompt under its own steering, side by side. A list of one goes with all of the other."""
        if isinstance(prompts, str) or isinstance(steers, str) or not isinstance(steers, Sequence | None):
            raise Error("`batch` takes a list of prompts and a list of steerings.")
        steers = [None] if steers is None else steers
        count = len(steers) if len(prompts) == 1 else len(prompts)
        if len(steers) not in (1, count):
            raise Error(f"There are {len(prompts)} prompts but {len(steers)} steerings.")
        pairs = ((prompts[i % len(prompts)], steers[i % len(steers)]) for i in range(count))
        return self.generate([self.request(prompt, steer, system, raw, watch, sampling) for prompt, steer in pairs])

    def greedy(
        self, prompts: Sequence[Tokens], steer: Steer, length: int, scores: Callable[[Array], Array] = np.asarray
    ) -> list[Tokens]:
        """The best reply to each prompt by the `scores` of its logits, with the token that ends it."""
        ends = self.tokenizer.ends_reply
        replies: list[list[int]] = [[] for _ in prompts]
        with self.branches(prompts, [steer] * len(prompts)) as branches:
            for _ in range(length):
                for reply, token in zip(replies, scores(branches.logits()).argmax(1).tolist(), strict=True):
                    if not reply or not ends(reply[-1]):
                        reply.append(token)
                branches.extend([None if ends(reply[-1]) else reply[-1] for reply in replies])
        return list(replies)

    # Capturing

    @abstractmethod
    def run_capture(self, capture: Capture, receive: Receiver) -> None:
        """Runs the texts as far as the deepest layer. The methods below are all ways of calling this."""

    @abstractmethod
    def shares_prefixes(self, longest: int) -> bool:
        """Whether texts of up to `longest` tokens can be evaluated as a tree."""

    def capture(
        self,
        texts: Sequence[Tokens],
        reads: Reads,
        layers: Iterable[int] | None = None,
        name: Callable[[int], str] = _numbered,
        *,
        feedback: Reads | None = None,
        start: Array | None = None,
    ) -> Array:
        """Weighted sums of activations, float32 [targets, layers, width]. `name` words a text's index for errors."""
        wanted = self.info.layers(layers)
        for index, tokens in enumerate(texts):
            if not 0 < len(tokens) <= self.context_length:
                raise Error(
                    f"The model reads 1 to {self.context_length:,} tokens at a time (see -c), "
                    f"and {name(index)} has {len(tokens):,}."
                )
        distinct = sorted(set(wanted))
        capture = Capture(texts, reads, distinct, None, feedback, start)
        sums = self._sums(capture, capture.targets)
        if not np.isfinite(sums.sum()):
            if feedback:
                raise Error(_OVERFLOWED)
            text, layer = self._first_fault(capture)
            raise Error(f"The model gave a NaN or an infinity at layer {layer} for {name(text)}.")
        return sums if distinct == wanted else sums[:, np.searchsorted(distinct, wanted)]

    def capture_by_layer(
        self, texts: Sequence[Tokens], reads: Reads, layers: Sequence[int], name: Callable[[int], str] = _numbered
    ) -> Iterator[Array]:
        """Each layer's [targets, width]. Where all of them would not fit in memory, the model runs several times."""
        at_once = self.layers_at_once(int(reads.target.max() + 1))
        for start in range(0, len(layers), at_once):
            yield from self.capture(texts, reads, layers[start : start + at_once], name).swapaxes(0, 1)

    def layers_at_once(self, targets: int) -> int:
        """How many layers of so many sums `capture_by_layer` takes in one run."""
        return max(1, _MOST_BYTES // (4 * targets * self.info.width))

    def hidden(self, texts: Sequence[str | Tokens], layers: Iterable[int] | None = None) -> Array:
        """For each text or list of token ids, its last token's activations: float32 [texts, layers, width]."""
        if isinstance(texts, str):
            raise Error("`hidden` takes a list of texts, not one text.")
        plain = iter(self.tokenizer.encode_many([text for text in texts if isinstance(text, str)]))
        tokens = [next(plain) if isinstance(text, str) else self.tokenizer.encode(text) for text in texts]
        each = np.arange(len(tokens))
        return self.capture(tokens, Reads.of(each, np.array([len(t) - 1 for t in tokens], np.intp), each), layers)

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
        self.check_length(len(tokens))
        wanted, each = self.info.layers(layers), np.arange(len(tokens))
        distinct = sorted(set(wanted))
        if len(distinct) < len(wanted):
            raise Error(f"Name each layer once, not {wanted}.")
        kept = []

        def receive(targets: Array, hidden: Array) -> None:
            if not np.isfinite(hidden.sum()):
                raise Error(_OVERFLOWED)
            kept.append(keep(hidden if distinct == wanted else hidden[:, np.searchsorted(distinct, wanted)]))

        self.run_capture(Capture([tokens], Reads.of(0, each, each), distinct, steer), receive)
        return np.concatenate(kept)

    def _sums(self, capture: Capture, targets: int) -> Array:
        sums = np.zeros((targets, len(capture.layers), self.info.width), np.float32)

        def add(some: Array, part: Array) -> None:
            sums[some] += part

        if capture.texts:
            self.run_capture(capture, add)
        return sums

    def _first_fault(self, capture: Capture) -> tuple[int, int]:
        """Bisects, because a NaN in one text can spread to those evaluated with it."""

        def faulty_layers(start: int, stop: int) -> Array:
            part = capture.reads.among(np.arange(start, stop))
            sums = self._sums(
                Capture(capture.texts[start:stop], Reads.of(part.text, part.position, 0), capture.layers), 1
            )
            return np.flatnonzero(~np.isfinite(sums).all(axis=(0, 2)))

        start, stop = 0, len(capture.texts)
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if len(faulty_layers(start, middle)) else (middle, stop)
        return start, capture.layers[min(faulty_layers(start, stop), default=-1)]

    # Differentiating

    @abstractmethod
    def differentiable(self, device: str | None = None) -> Differentiable:
        """The model as a PyTorch function: `forward(tokens, add={layer: direction})` gives logits, whose gradient
        reaches each direction. Needs the `train` extra. `device` is PyTorch's, and by default its fastest."""

    # The rest

    @property
    def weights(self) -> Weights:
        """The GGUF file as llama.cpp loaded it: its `path`, `quantization` and `size`."""
        raise self._needs_gguf()

    @property
    def stamp(self) -> tuple[object, ...]:
        """Equal for as long as the model gives the same replies: its file, context, template and adapters."""
        return (
            self.weights.files.stamp,
            self.context_length,
            self.tokenizer.template,
            self.tokenizer.chat_options,
            *self.adapter_stamps,
        )

    @property
    def adapter_stamps(self) -> tuple[object, ...]:
        """Tell apart the LoRA adapters, with their scales, that it runs with."""
        return ()

    def adapt(self, lora: Lora) -> None:
        """From now on, runs with these LoRA adapters and no others: files, each alone or paired with its scale."""
        raise self._needs_gguf()

    def native_layers(self) -> list[int]:
        """Those where llama.cpp itself adds a vector, and so any program that is built on it."""
        return list(range(1, self.info.blocks))

    def steerable_layers(self) -> list[int]:
        """Those that a trainer fits by default."""
        return self.native_layers() or list(range(1, self.info.blocks))

    def forget(self) -> None:  # noqa: B027  (a back end without a cache has nothing to do)
        """Drops cached tokens, so that not even rounding depends on earlier calls."""

    def spread[T, R](self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """`work(items)`, in parts where several processes run the model."""
        return work(items)

    def close(self) -> None:  # noqa: B027  (PyTorch frees a model by itself)
        """Frees the model."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _needs_gguf(self) -> Error:
        return Error(f"This needs a GGUF model, from `ggsteer.load`, and {self.info.name} is a PyTorch checkpoint.")
