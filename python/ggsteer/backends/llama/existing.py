"""Steering an app's own `llama_cpp.Llama`, through llama.cpp's native control vector."""

import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from ...core.errors import Error
from ...core.steering import Steer
from ...core.vector import Vector, spell_layers
from ...store.gguf_names import shards_of
from .context import Context, set_native_vector
from .devices import local_gpus
from .weights import Weights


def _check_open(llm: Any) -> None:
    if llm._ctx.ctx is None:
        raise Error("The Llama is closed.")


def borrowed_weights(llm: Any) -> Weights:
    _check_open(llm)
    return Weights(llm.model, shards_of(Path(llm.model_path)), on_device=bool(local_gpus()))


class _SteeredCache:
    """A Llama takes the state whose key shares the longest start with its prompt, and no prompt starts below 0."""

    def __init__(self, shared: Any, digest: str) -> None:
        self._shared = shared
        self._start = -1 - int(digest[:15], 16)

    def __getitem__(self, tokens: Sequence[int]) -> Any:
        return self._shared[[self._start, *tokens]]

    def __setitem__(self, tokens: Sequence[int], state: Any) -> None:
        self._shared[[self._start, *tokens]] = state


class _Steered:
    """What one Llama needs so that no token cached under one steering is reused under another.

    From the first `apply` on, saved states carry the digest of their steering, and the object's `load_state` evaluates
    one of other steering afresh. Its prompt cache files steered states under keys that no other Llama would ask for.
    """

    def __init__(self, llm: Any) -> None:
        weights = borrowed_weights(llm)
        self.info = weights.info
        inspected = Context(weights, 256, 2, llm.n_threads)
        self.steerable = set(inspected.native_layers)
        inspected.close()
        self.vector: Vector | None = None
        self._blocks: dict[object, Vector | None] = {}  # those that are open, the newest last
        self._changes = 0
        self._llm = ref(llm)
        self._lock = threading.RLock()
        llm.save_state, llm.load_state, llm.generate = self._save_state, self._load_state, self._generate
        llm._create_completion = self._complete

    @property
    def _digest(self) -> str | None:
        return self.vector.digest if self.vector else None

    @contextmanager
    def block(self, vector: Vector | None) -> Iterator[None]:
        """The newest of the open blocks steers. With threads or generators, they need not end in order."""
        key = object()
        try:
            with self._lock:
                self._blocks[key] = vector
                self._switch(vector)
            yield
        finally:
            with self._lock:
                del self._blocks[key]
                self._switch(next(reversed(self._blocks.values()), None))

    def _switch(self, vector: Vector | None) -> None:
        llm: Any = self._llm()
        before, table = self._digest, None
        if vector:
            table = np.zeros((self.info.blocks, self.info.width), np.float32)
            table[vector.layers] = list(vector.directions.values())
        self.vector = vector
        if llm._ctx.ctx is not None and before != self._digest:  # the app may have closed it inside the block
            set_native_vector(llm.ctx, table)
            llm.reset()
            self._changes += 1

    def _generate(self, *arguments: Any, **options: Any) -> Generator[Any, Any]:
        llm: Any = self._llm()
        return self._under_one_steering(type(llm).generate(llm, *arguments, **options), self._digest)

    def _complete(self, *arguments: Any, **options: Any) -> Generator[Any, Any]:
        llm: Any = self._llm()
        return self._under_one_steering(type(llm)._create_completion(llm, *arguments, **options), self._digest)

    def _under_one_steering(self, stream: Generator[Any, Any], opened_under: str | None) -> Generator[Any, Any]:
        """A stream does nothing until it is read, by when its block may have ended."""
        if opened_under not in (None, self._digest):
            raise Error("This stream was opened under other steering than now. Read it inside the `with` block.")
        changes, sent = self._changes, None
        while True:
            with self._lock, self._own_cache():
                if changes != self._changes:
                    raise Error("The steering changed in the middle of a reply. Read it inside the `with` block.")
                try:
                    item = stream.send(sent)
                except StopIteration:
                    return
            sent = yield item

    @contextmanager
    def _own_cache(self) -> Iterator[None]:
        llm: Any = self._llm()
        shared = llm.cache
        if shared and self._digest and not isinstance(shared, _SteeredCache):
            llm.cache = _SteeredCache(shared, self._digest)
        try:
            yield
        finally:
            llm.cache = shared

    def _save_state(self) -> Any:
        llm: Any = self._llm()
        state = type(llm).save_state(llm)
        state.ggsteer_digest = self._digest
        return state

    def _load_state(self, state: Any) -> None:
        llm: Any = self._llm()
        if getattr(state, "ggsteer_digest", None) == self._digest:
            type(llm).load_state(llm, state)
            return
        llm.reset()
        llm.set_seed(state.seed)
        llm.eval(state.input_ids[: state.n_tokens].tolist())


_known: WeakKeyDictionary[Any, _Steered] = WeakKeyDictionary()


@contextmanager
def steering_llama(llm: Any, steer: Steer) -> Iterator[None]:
    _check_open(llm)
    if llm not in _known:
        _known[llm] = _Steered(llm)
    steered = _known[llm]
    vector = steered.info.plain_vector(steer, "A llama_cpp.Llama")
    if vector and (ignored := set(vector.layers) - steered.steerable):
        remedy = "Drop it with `vector.only(range(1, blocks))`, or use" if ignored == {0} else "Try"
        raise Error(
            f"In the {steered.info.architecture!r} architecture, llama.cpp itself adds no vector at layer "
            f"{spell_layers(ignored)}. {remedy} `ggsteer.load`."
        )
    with steered.block(vector):
        yield
