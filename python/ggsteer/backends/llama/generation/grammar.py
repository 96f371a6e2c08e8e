"""Keeping a reply to a JSON schema, with llama.cpp's grammars."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import llama_cpp
import numpy as np

from ggsteer_convert import Array

from ....core.errors import Error
from ..native import Quiet
from ..weights import Weights
from .json_grammar import json_grammar

_CANDIDATE = np.dtype([("token", np.int32), ("logit", np.float32), ("probability", np.float32)])


class Grammar:
    def __init__(self, weights: Weights, schema: Mapping[str, Any]) -> None:
        rules = json_grammar(schema)
        with Quiet() as log:
            self._sampler = llama_cpp.llama_sampler_init_grammar(
                weights.vocabulary, rules.encode(errors="replace"), b"root"
            )
        if not self._sampler:
            raise Error(f"llama.cpp cannot follow this JSON schema: {log.reason}.")
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._sampler)

    def allows(self, tokens: Sequence[int]) -> Array:
        candidates = np.zeros(len(tokens), _CANDIDATE)
        candidates["token"] = tokens
        listed = llama_cpp.llama_token_data_array(
            candidates.ctypes.data_as(llama_cpp.llama_token_data_p), len(candidates), -1, False
        )
        llama_cpp.llama_sampler_apply(self._sampler, ctypes.byref(listed))
        return candidates["logit"] == 0

    def accept(self, token: int) -> None:
        llama_cpp.llama_sampler_accept(self._sampler, token)
