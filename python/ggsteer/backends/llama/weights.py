"""A model that llama.cpp has loaded, and its vocabulary."""

import codecs
import ctypes
import os
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
lazy import gguf

from ggsteer_convert import Array

from ...core.errors import Error
from ...core.files import check_gguf_magic
from ...core.model_info import ModelInfo
from ...core.tokenizer import Tokenizer
from ...store.models import shards_of
from . import devices
from .adapters import Adapters
from .model_files import UNMAPPING, ModelFiles, release_pages
from .native import Quiet, ggml
from .tensors import Tensors


class Weights:
    def __init__(self, pointer: Any, shards: Sequence[Path], on_device: bool) -> None:
        """Borrows a model that someone else will free."""
        self.pointer = pointer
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
        )
        self.adapters = Adapters(pointer)
        self.close: Any = lambda: None

    @classmethod
    def load(
        cls,
        source: Path | Sequence[Path],
        gpu_layers: int = -1,
        rpc: Sequence[str] = (),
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
        chosen = [] if as_stored else devices.remote(rpc) + devices.local_gpus()
        device_list = (ctypes.c_void_p * (len(chosen) + 1))(*chosen)
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        params.vocab_only = vocabulary_only
        if as_stored:
            release_pages(shards)
            params.n_gpu_layers, params.use_extra_bufts = 0, False
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_MMAP
        if rpc or as_stored:
            params.devices = ctypes.cast(device_list, ctypes.c_void_p)
        names = (ctypes.c_char_p * len(shards))(*map(os.fsencode, shards))
        with Quiet() as log:
            pointer = llama_cpp.llama_model_load_from_splits(names, len(names), params)
        if not pointer and "'controlvector'" in log.reason:
            raise Error(f"{path} is a control vector, not a model. Give it to --steer.")
        if not pointer:
            raise Error(f"llama.cpp cannot load {path}: {log.reason}.")
        weights = cls(pointer, shards, on_device=bool(chosen))
        weights.close = weakref.finalize(weights, _free, pointer, weights.files)
        return weights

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
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._in_reply: dict[int, bytes | None] = {}
        template = llama_cpp.llama_model_chat_template(weights.pointer, None)
        self.template = template.decode(errors="replace") if template else None
        bos, eos = llama_cpp.llama_vocab_bos(self._pointer), llama_cpp.llama_vocab_eos(self._pointer)
        self.bos = bos if bos >= 0 else None
        self.eos = eos if eos >= 0 else None
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(self._pointer)

    @property
    def _pointer(self) -> Any:
        if not getattr(self._weights.close, "alive", True):
            raise Error("The model is closed.")
        return self._weights.vocabulary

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

    def is_control(self, token: int) -> bool:
        return llama_cpp.llama_vocab_is_control(self._pointer, token)

    def ends_reply(self, token: int) -> bool:
        return llama_cpp.llama_vocab_is_eog(self._pointer, token)

    def check(self, token: int) -> None:
        if not 0 <= token < self._weights.vocabulary_size:
            raise Error(f"The model's tokens are 0 to {self._weights.vocabulary_size - 1}, not {token}.")
