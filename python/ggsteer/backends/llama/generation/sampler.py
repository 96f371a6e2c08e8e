"""Choosing the next token, with llama.cpp's samplers."""

import ctypes
import math
import secrets
import weakref

import llama_cpp
import numpy as np

from ggsteer_convert import Array

from ....core.errors import Error
from ....core.sampling import Sampling
from ....core.tokenizer import Tokens
from .. import _tap
from ..native import address
from ..weights import Weights
from .grammar import Grammar

_PENALTY_WINDOW = 64


class Sampler:
    def __init__(self, options: Sampling, weights: Weights, prompt: Tokens) -> None:
        vocabulary_size, schema = weights.vocabulary_size, options["json_schema"]
        if schema is not None and options["ignore_end"]:
            raise Error("A JSON reply has to end, so json_schema does not go with ignore_end.")
        self._grammar = None if schema is None else Grammar(weights, schema)
        penalties = (options["repeat_penalty"], options["frequency_penalty"], options["presence_penalty"])
        penalises = penalties != (1, 0, 0)
        greedy = options["temperature"] < 1e-6
        self._chain = self._penalties = None
        self._head = (not penalises and options["top_k"]) or vocabulary_size
        if greedy and not penalises:
            return
        stages = (
            [llama_cpp.llama_sampler_init_penalties(vocabulary_size, _PENALTY_WINDOW, *penalties)] if penalises else []
        )
        if greedy:
            stages.append(llama_cpp.llama_sampler_init_greedy())
        else:
            seed = secrets.randbits(32) if options["seed"] is None else options["seed"]
            stages += [
                llama_cpp.llama_sampler_init_top_k(options["top_k"]),
                llama_cpp.llama_sampler_init_top_p(options["top_p"], 1),
                llama_cpp.llama_sampler_init_min_p(options["min_p"], 1),
                llama_cpp.llama_sampler_init_temp(options["temperature"]),
                llama_cpp.llama_sampler_init_dist(seed % llama_cpp.LLAMA_DEFAULT_SEED),  # that one means random
            ]
        self._chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        self._address = ctypes.cast(self._chain, ctypes.c_void_p).value or 0
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain)
        for stage in stages:
            llama_cpp.llama_sampler_chain_add(self._chain, stage)
        if penalises:
            self._penalties = stages[0]
            for token in prompt[-_PENALTY_WINDOW:]:
                llama_cpp.llama_sampler_accept(self._penalties, token)

    def choose(self, logits: Array, likeliest: int) -> int:
        token = self._draw(logits, likeliest)
        # Testing the whole vocabulary is slow, and most draws fit the grammar as they are.
        if self._grammar and not self._grammar.allows([token])[0]:
            allowed = self._grammar.allows(range(len(logits)))
            if not allowed.any():
                raise Error("No token can continue the reply as the JSON schema demands.")
            logits = np.where(allowed, logits, np.float32(-math.inf))
            token = self._draw(logits, int(logits.argmax()))
        return token

    def accept(self, token: int) -> None:
        if self._penalties:
            llama_cpp.llama_sampler_accept(self._penalties, token)
        if self._grammar:
            self._grammar.accept(token)

    def _draw(self, logits: Array, likeliest: int) -> int:
        if self._chain is None:
            return likeliest
        return _tap.sample_head(address("llama_sampler_apply"), self._address, logits, self._head)
