"""Choosing the next token, with llama.cpp's samplers."""

import ctypes
import secrets
import weakref

import llama_cpp

from ggsteer_convert import Array

from ..sampling import Sampling
from ..tokenizer import Tokens
from . import _tap
from .context import Context
from .native import address

_PENALTY_WINDOW = 64


class Sampler:
    def __init__(self, options: Sampling, vocabulary_size: int, prompt: Tokens) -> None:
        penalties = (options["repeat_penalty"], options["frequency_penalty"], options["presence_penalty"])
        penalises = penalties != (1, 0, 0)
        greedy = options["temperature"] < 1e-6
        self._chain = None
        self._top_k = 0 if penalises else options["top_k"]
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
        for token in prompt[-_PENALTY_WINDOW:] if penalises else ():
            llama_cpp.llama_sampler_accept(stages[0], token)

    def choose(self, context: Context, row: int, logits: Array, likeliest: int) -> int:
        if self._chain is None:
            return likeliest
        if self._top_k:
            return _tap.sample_head(address("llama_sampler_apply"), self._address, logits, self._top_k)
        return llama_cpp.llama_sampler_sample(self._chain, context.pointer, row)
