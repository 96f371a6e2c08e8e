"""A model that llama.cpp has loaded, and its vocabulary."""

import codecs
import ctypes
import os
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import llama_cpp
lazy import gguf

from ggsteer_convert import Array

from ...core.errors import Error
from ...core.files import check_gguf_magic
from ...core.model_info import ModelInfo
from ...core.prompts import Prompt
from ...core.sampling import Sampling
from ...store.gguf_names import shards_of
from ..tokenizer import Tokenizer
from .adapters import Adapters
from .devices import described
from .model_files import UNMAPPING, ModelFiles, release_pages
from .native import Quiet, ggml
from .placement import Fitted, Placement
from .tensors import Tensors
lazy from ..chat import Session, Template


class Weights:
    def __init__(self, pointer: Any, shards: Sequence[Path], on_device: bool) -> None:
        """Borrows a model that someone else will free."""
        self.pointer = pointer
        self.address: int = ctypes.cast(pointer, ctypes.c_void_p).value or 0
        self.placement = Placement()
        self.context = self.placement.fit_ctx  # the tokens that all sequences share
        self._fitted: Fitted | None = None  # whose arrays llama.cpp may go on pointing to
        self.path = shards[0].absolute()
        self.files = ModelFiles(shards)
        self.on_device = on_device
        self.vocabulary = llama_cpp.llama_model_get_vocab(pointer)
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(self.vocabulary)
        self.parameters: int = llama_cpp.llama_model_n_params(pointer)
        self.size: int = llama_cpp.llama_model_size(pointer)
        self.window: int = llama_cpp.llama_model_n_swa(pointer)  # of sliding-window attention; 0 without it
        self.trained_length: int = llama_cpp.llama_model_n_ctx_train(pointer)
        self.is_recurrent = llama_cpp.llama_model_is_recurrent(pointer) or llama_cpp.llama_model_is_hybrid(pointer)
        self.info = ModelInfo(
            self.field("general.name") or self.path.stem,
            self.field("general.architecture") or "",
            llama_cpp.llama_model_n_layer(pointer),
            llama_cpp.llama_model_n_embd(pointer),
            partial(_final_norm, self.files),
            str(self.path),
        )
        self.adapters = Adapters(pointer)
        self.close: Any = lambda: None

    @classmethod
    def load(
        cls,
        source: Path | Sequence[Path],
        placement: Placement | None = None,
        vocabulary_only: bool = False,
        as_stored: bool = False,
    ) -> Weights:
        """From any part of a model, or a list of all its parts.

        `as_stored` only maps the file, so that every weight is in host memory and in the file's own layout.
        """
        shards = shards_of(source) if isinstance(source, Path) else source
        path = shards[0]
        for shard in shards:
            check_gguf_magic(shard, "a model")
        ggml()
        placement = placement or Placement()
        fitted = Fitted(placement, shards, on_cpu=as_stored or vocabulary_only)
        params = fitted.params
        params.vocab_only = vocabulary_only
        if as_stored:
            release_pages(shards)
            params.n_gpu_layers, params.use_extra_bufts = 0, False
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP
        names = (ctypes.c_char_p * len(shards))(*map(os.fsencode, shards))
        with Quiet() as log:
            pointer = llama_cpp.llama_model_load_from_splits(names, len(names), params)
        if not pointer and "'controlvector'" in log.reason:
            raise Error(f"{path} is a control vector, not a model. Give it to --steer.")
        if not pointer:
            raise Error(f"llama.cpp cannot load {path}: {log.reason}.")
        weights = cls(pointer, shards, on_device=bool(fitted.devices))
        weights.placement, weights._fitted = placement, fitted
        weights.context = fitted.context or weights.trained_length
        if placement.context is None and fitted.devices:
            weights.context = max(placement.fit_ctx, min(weights.context, weights._usual_length()))
        weights.close = weakref.finalize(weights, _free, pointer, weights.files)
        return weights

    def _usual_length(self) -> int:
        """With a longer context, a model such as Phi-3 takes other rope factors than training and reading see."""
        original = self.field("{}.rope.scaling.original_context_length")
        switches = original and Tensors(self.files.paths()).read("rope_factors_long.weight") is not None
        return int(original) if original and switches else self.trained_length

    @property
    def devices(self) -> list[str]:
        """Those beside the CPU that it was loaded for."""
        return list(map(described, self._fitted.devices)) if self._fitted else []

    @property
    def quantization(self) -> str:
        """Such as "Q4_K_M"."""
        names = {str(kind.value): kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        return names.get(self.field("general.file_type") or "", "UNKNOWN")

    def field(self, key: str) -> str | None:
        """A value of the file's metadata. `{}` stands for the architecture."""
        value = ctypes.create_string_buffer(1024)
        name = key.format(self.info.architecture) if "{}" in key else key
        found = llama_cpp.llama_model_meta_val_str(self.pointer, name.encode(), value, len(value)) >= 0
        return value.value.decode(errors="replace") if found else None


def _free(pointer: Any, files: ModelFiles) -> None:
    files.close()
    with UNMAPPING, Quiet():
        llama_cpp.llama_model_free(pointer)


def _final_norm(files: ModelFiles) -> Array | None:
    return Tensors(files.paths()).final_norm()


class Vocabulary(Tokenizer):
    def __init__(self, weights: Weights, template: str | None = None, options: Sampling | None = None) -> None:
        """`template` replaces the model's own."""
        self._weights = weights
        self.size = weights.vocabulary_size
        self.chat_options = options or {}
        self._in_reply: dict[int, bytes | None] = {}
        own = llama_cpp.llama_model_chat_template(weights.pointer, None)
        self._own_template = own.decode(errors="replace") if own else None
        self.template = template or self._own_template
        bos, eos = llama_cpp.llama_vocab_bos(self._pointer), llama_cpp.llama_vocab_eos(self._pointer)
        self.bos = bos if bos >= 0 else None
        self.eos = eos if eos >= 0 else None
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(self._pointer)

    @property
    def _pointer(self) -> Any:
        if not getattr(self._weights.close, "alive", True):
            raise Error("The model is closed.")
        return self._weights.vocabulary

    def _load_template(self, source: str) -> Template:
        return Template(source, self._weights.address, is_own=source == self._own_template)

    def session(self, prompt: Prompt, system: str | None, options: Sampling) -> tuple[str, Session]:
        self._pointer  # noqa: B018  (a template points into the vocabulary)
        return super().session(prompt, system, options)

    def _split(self, text: str) -> list[int]:
        encoded = text.encode()
        room = 3 * len(encoded) + 8  # SentencePiece can spell one space with three byte tokens
        tokens = (llama_cpp.llama_token * room)()
        count = llama_cpp.llama_tokenize(self._pointer, encoded, len(encoded), tokens, room, False, True)
        return tokens[:count]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def texts(self, tokens: Iterable[int]) -> list[str]:
        """One for each token. A character that spans several goes to the last of them."""
        return list(map(codecs.getincrementaldecoder("utf-8")("replace").decode, map(self.piece, tokens)))

    def piece(self, token: int) -> bytes:
        self.check(token)
        piece = ctypes.create_string_buffer(64)
        while (size := llama_cpp.llama_token_to_piece(self._pointer, token, piece, len(piece), 0, True)) < 0:
            piece = ctypes.create_string_buffer(-size)
        return piece.raw[:size]

    def in_reply(self, token: int) -> bytes | None:
        """What the token adds to a reply, or None if it ends one."""
        if token not in self._in_reply:
            shown = b"" if self.is_control(token) else self.piece(token)
            self._in_reply[token] = None if self.ends_reply(token) else shown
        return self._in_reply[token]

    @cached_property
    def end_tokens(self) -> list[int]:
        return list(filter(self.ends_reply, range(self.size)))

    def infill_tokens(self, part: str) -> list[int]:
        """The marker, if there is one, that llama.cpp calls "pre", "suf", "mid", "rep" or "sep"."""
        token = getattr(llama_cpp, f"llama_vocab_fim_{part}")(self._pointer)
        return [token] if token >= 0 else []

    def is_control(self, token: int) -> bool:
        return llama_cpp.llama_vocab_is_control(self._pointer, token)

    def ends_reply(self, token: int) -> bool:
        return llama_cpp.llama_vocab_is_eog(self._pointer, token)
