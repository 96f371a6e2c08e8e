"""The model that users hold. It turns names and contrasts into rules, and leaves all else to its back end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Unpack

from ggsteer_convert import Array

from .backends.capture import Capture, Receiver
from .backends.interface import Backend, Branches, Request
from .backends.llama.adapters import Lora
from .backends.llama.backend import LlamaBackend
from .backends.llama.generation.replies import Generation, TokenStream
from .backends.llama.weights import Vocabulary, Weights
from .core.prompts import Prompt, Tokens
from .core.replies import Reply
from .core.sampling import Sampling
from .core.steering import Contrast, Part, Reading, Rule, Steer, flatten
from .library import specs
from .library.lookup import Lookup
lazy from .backends.differentiable import Differentiable
lazy from .contrast.per_prompt import contrast_rules
lazy from .interpret import sweeps
lazy from .interpret.sweeps import Sweep

type Watch = Reading | str | Sequence[Reading | str]


class Model(Backend):
    """A GGUF model to chat with, steer and read, from `ggsteer.load`. Calls from several threads share a batch."""

    tokenizer: Vocabulary

    def __init__(self, backend: LlamaBackend, checkpoint: str | None = None) -> None:
        self.backend = backend
        self.checkpoint = checkpoint  # the repository or folder that its file was converted from
        self.info, self.tokenizer = backend.info, backend.tokenizer
        self.context_length, self.most_branches = backend.context_length, backend.most_branches

    def chat(
        self,
        prompt: Prompt,
        steer: Steer = None,
        *,
        system: str | None = None,
        watch: Watch = (),
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """Answers a text or a list of messages, under an optional `system` prompt.

        `steer` is a vector, a rule, a name such as "pirate:0.8", a list of them, or a mapping from them to strengths.
        `watch` likewise takes probes. `sampling` is such as `max_tokens`, `temperature`, `reasoning` and `tools`.
        """
        return self.batch([prompt], [steer], system=system, watch=watch, **sampling)[0]

    def complete(
        self, text: str | Tokens, steer: Steer = None, *, watch: Watch = (), **sampling: Unpack[Sampling]
    ) -> Reply:
        """Continues a text or its token ids, with no chat template. The other arguments are those of `chat`."""
        return self.batch([text], [steer], raw=True, watch=watch, **sampling)[0]

    def stream(
        self,
        prompt: Prompt | Tokens,
        steer: Steer = None,
        *,
        system: str | None = None,
        raw: bool = False,
        watch: Watch = (),
        **sampling: Unpack[Sampling],
    ) -> Stream:
        """Like `chat`, or with `raw` like `complete`, but gives the tokens one at a time."""
        request = self.request(prompt, steer, system, raw, self._readings(watch), sampling)
        return Stream(
            self.backend, self.backend.job(request), lambda new: self._for_prompt(new, prompt, system, raw, sampling)
        )

    def batch(
        self,
        prompts: Sequence[Prompt | Tokens],
        steers: Sequence[Steer] | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        watch: Watch = (),
        **sampling: Unpack[Sampling],
    ) -> list[Reply]:
        """A reply to each prompt under its own steering, side by side. A list of one goes with all of the other."""
        if isinstance(steers, Sequence) and not isinstance(steers, str):
            steers = list(map(self.parts, steers))
        return super().batch(prompts, steers, system=system, raw=raw, watch=self._readings(watch), **sampling)

    def sweep(
        self,
        prompt: Prompt,
        steer: Steer,
        strengths: Sequence[float] | None = None,
        *,
        system: str | None = None,
        raw: bool = False,
        watch: Watch = (),
        **sampling: Unpack[Sampling],
    ) -> Sweep:
        """Answers one prompt with `steer` multiplied by each of `strengths`: by default from −1 to 1, as far as it
        stays fluent, greedily, and in 96 tokens with no thought."""
        return sweeps.sweep(self, prompt, self.parts(steer), strengths, system, raw, self._readings(watch), **sampling)

    def request(
        self,
        prompt: Prompt | Tokens,
        steer: Steer,
        system: str | None,
        raw: bool,
        watch: Sequence[Reading],
        sampling: Sampling,
    ) -> Request:
        plain = self.backend.request(prompt, None, system, raw, watch, sampling)  # first, as it fails soonest
        earlier = [(end, self.parts(old)) for end, old in plain.earlier]
        return replace(plain, steer=self._for_prompt(steer, prompt, system, raw, sampling), earlier=earlier)

    def parts(self, steer: Steer) -> list[Part]:
        """Any steering as a flat list, with its names looked up. A recipe that has no vector yet is trained."""
        return flatten(steer, partial(specs.parse, lookup=Lookup(self.backend)))

    def contrast_rules(
        self,
        contrast: Contrast,
        prompt: Prompt | Tokens,
        system: str | None = None,
        raw: bool = False,
        sampling: Sampling | None = None,
    ) -> list[Rule]:
        """The rules that a Contrast comes to for this prompt."""
        return contrast_rules(self.backend, contrast, prompt, system, raw, sampling or {})

    def close(self) -> None:
        """Frees the model, once the step that another thread may be in has ended."""
        self.backend.close()

    def _for_prompt(
        self, steer: Steer, prompt: Prompt | Tokens, system: str | None, raw: bool, sampling: Sampling
    ) -> Steer:
        parts = self.parts(steer)
        return [
            self.contrast_rules(each, prompt, system, raw, sampling) if isinstance(each, Contrast) else each
            for each in parts
        ]

    def _readings(self, watch: Watch) -> list[Reading]:
        listed = [watch] if isinstance(watch, str) or not isinstance(watch, Iterable) else watch
        return [Lookup(self.backend).reading(each) if isinstance(each, str) else each for each in listed]

    def __repr__(self) -> str:
        return f"Model({self.info.name!r}, {self.info.blocks} blocks, width {self.info.width})"

    # The rest is the back end's, so that a Model can go wherever one is wanted.

    def check_length(self, tokens: int) -> None:
        self.backend.check_length(tokens)

    def generate(self, requests: Sequence[Request]) -> list[Reply]:
        return self.backend.generate(requests)

    def branches(self, prompts: Sequence[Tokens], steers: Sequence[Steer]) -> AbstractContextManager[Branches]:
        return self.backend.branches(prompts, list(map(self.parts, steers)))

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], steer: Steer = None) -> Iterator[Array]:
        return self.backend.logits(prompts, replies, self.parts(steer))

    def run_capture(self, capture: Capture, receive: Receiver) -> None:
        self.backend.run_capture(replace(capture, steer=self.parts(capture.steer)), receive)

    def shares_prefixes(self, longest: int) -> bool:
        return self.backend.shares_prefixes(longest)

    def differentiable(self, device: str | None = None) -> Differentiable:
        return self.backend.differentiable(device)

    @property
    def weights(self) -> Weights:
        return self.backend.weights

    @property
    def adapter_stamps(self) -> tuple[object, ...]:
        return self.backend.adapter_stamps

    def adapt(self, lora: Lora) -> None:
        self.backend.adapt(lora)

    def native_layers(self) -> list[int]:
        return self.backend.native_layers()

    def forget(self) -> None:
        self.backend.forget()


class Stream(TokenStream):
    """The tokens of one reply, from `model.stream`. Each is computed when it is asked for."""

    def __init__(self, backend: LlamaBackend, job: Generation, resolve: Callable[[Steer], Steer]) -> None:
        super().__init__(backend.loop, job)
        self._backend = backend
        self._resolve = resolve

    def steer(self, steer: Steer) -> None:
        """Replaces its steering from the next token on, and sets `strength` back to 1."""
        self._follow(self._backend.rules(self._resolve(steer)))
