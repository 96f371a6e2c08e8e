"""Keeping a reply to a JSON schema, with llama.cpp's grammars."""

import ctypes
import json
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import llama_cpp
import numpy as np

from ggsteer_convert import Array

from ..errors import Error
from .native import Quiet
from .weights import Weights

_LONGEST_SCHEMA = 2**16
# The converter spells out each repetition, so a count of 1,000 or more would take it minutes.
_LARGE_COUNT = re.compile(r'"(?:min|max)(?:Items|Length)": \d{4}|[{,]\d{4,},?\d*\}(?=[^"]*"\s*[,}])')
_UNENFORCED = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems", "not", "if"}
_CANDIDATE = np.dtype([("token", np.int32), ("logit", np.float32), ("probability", np.float32)])


class Grammar:
    def __init__(self, weights: Weights, schema: Mapping[str, Any]) -> None:
        rules = _rules(schema)
        with Quiet() as log:
            self._sampler = llama_cpp.llama_sampler_init_grammar(weights.vocabulary, rules.encode(), b"root")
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


def _rules(schema: Mapping[str, Any]) -> str:
    from llama_cpp.llama_grammar import json_schema_to_gbnf

    try:
        text = json.dumps(schema)
        if len(text) > _LONGEST_SCHEMA or _LARGE_COUNT.search(text):
            raise Error(f"it may have {_LONGEST_SCHEMA:,} characters, and lengths and counts up to 999")
        _check_enforceable(schema)
        return json_schema_to_gbnf(text)
    except Exception as fault:  # the converter refuses with assertions and failed look-ups
        raise Error(
            f"The JSON schema is not usable: {str(fault)[:200].rstrip('.') or type(fault).__name__}."
        ) from fault


def _check_enforceable(schema: Any) -> None:
    """The converter skips these keywords in silence."""
    if isinstance(schema, list):
        for part in schema:
            _check_enforceable(part)
    elif isinstance(schema, Mapping):
        if found := _UNENFORCED & set(schema):
            raise Error(f"a grammar cannot enforce {min(found)!r}")
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions"):
                _check_enforceable(list(value.values()))
            elif key in ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"):
                _check_enforceable(value)
