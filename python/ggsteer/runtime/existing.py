"""Steering an app's own `llama_cpp.Llama`, through llama.cpp's native control vector."""

import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from ..errors import Error
from ..steering import Steer
from ..vector import Vector, spell_layers
from .context import Context, set_native_vector
from .devices import local_gpus
from .tensors import shards_of
from .weights import Weights


def _check_open(llm: Any) -> None:
    if llm._ctx.ctx is None:
        raise Error("The Llama is closed.")


def borrowed_weights(llm: Any) -> Weights:
    _check_open(llm)
    return Weights(llm.model, shards_of(Path(llm.model_path)), on_device=bool(local_gpus()))


class _Steered:
    """What one Llama needs so that no token cached under one steering is reused under another.

    Saved states carry the digest of their steering. From the first `apply` on, the object's `load_state` evaluates a
    state that was saved under another steering afresh. Prompt caches go through it too.
    """

    def __init__(self, llm: Any) -> None:
        weights = borrowed_weights(llm)
        self.shape = weights.shape
        survey = Context(weights, 256, 2, llm.n_threads)
        self.steerable = {block for block, seen in enumerate(survey.tap.blocks) if seen.adds_vector}
        survey.close()
        self.vector: Vector | None = None
        self._changes = 0
        self._llm = ref(llm)
        self._lock = threading.RLock()
        llm.save_state, llm.load_state, llm.generate = self._save_state, self._load_state, self._generate

    @property
    def _digest(self) -> str | None:
        return self.vector.digest if self.vector else None

    def switch(self, vector: Vector | None) -> None:
        llm: Any = self._llm()
        before, table = self._digest, None
        if vector:
            table = np.zeros((self.shape.blocks, self.shape.width), np.float32)
            table[vector.layers] = list(vector.directions.values())
        with self._lock:
            self.vector = vector
            if llm._ctx.ctx is None:  # the app closed it inside the block
                return
            if before != self._digest:
                set_native_vector(llm.ctx, table)
                llm.reset()
                self._changes += 1

    def _generate(self, *arguments: Any, **options: Any) -> Generator[int, Any]:
        llm: Any = self._llm()
        tokens, changes, sent = type(llm).generate(llm, *arguments, **options), self._changes, None
        while True:
            with self._lock:
                if changes != self._changes:
                    raise Error("The steering changed in the middle of a reply. Read it inside the `with` block.")
                try:
                    token = tokens.send(sent)
                except StopIteration:
                    return
            sent = yield token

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
    vector = steered.shape.plain_vector(steer, "A llama_cpp.Llama")
    if vector and (ignored := set(vector.layers) - steered.steerable):
        remedy = "Drop it with `vector.only(range(1, blocks))`, or use" if ignored == {0} else "Try"
        raise Error(
            f"In the {steered.shape.architecture!r} architecture, llama.cpp itself adds no vector at layer "
            f"{spell_layers(ignored)}. {remedy} `ggsteer.load`."
        )
    outer = steered.vector
    steered.switch(vector)
    try:
        yield
    finally:
        steered.switch(outer)
