"""Fields that clients send and that the server has no use for: which are harmless, and under which value."""

from collections.abc import Collection
from typing import Any

_SYNONYMS = {  # of several in one request, the first counts; the server's own name, unless it is listed too
    "max_tokens": "n_predict max_completion_tokens max_tokens max_output_tokens max_new_tokens num_predict",
    "n": "n_cmpl",
    "seed": "sampler_seed",
    "stop": "stop_sequences stopping_strings",
    "ignore_eos": "ban_eos_token",
    "grammar": "grammar_string",
    "reasoning_budget": "reasoning_budget_tokens thinking_budget_tokens",
    "typical_p": "typical",
    "top_n_sigma": "nsigma",
    "repeat_penalty": "repetition_penalty rep_pen",
    "repeat_last_n": "repetition_penalty_range rep_pen_range",
    "mirostat": "mirostat_mode",
}
_OWN_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
# About billing, storage, caches and scheduling; or what a client sends again under llama.cpp's name.
_INERT_NAMES = """user metadata store include service_tier safety_identifier prediction speed inference_geo
prompt_cache_key prompt_cache_retention prompt_cache_options cache_control keep_alive id_slot n_keep n_discard
n_cache_reuse backend_sampling sse_ping_interval t_max_prompt_ms reasoning_control api_type api_server legacy_api
truncation_length num_ctx max_tokens_second include_reasoning dynamic_temperature dynatemp_low dynatemp_high
client_metadata custom_token_bans smoothing_curve rep_pen_slope"""
_INERT = frozenset(_INERT_NAMES.split())
# These would change the answer under any other value.
_WHEN_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        ["n_indent", "min_tokens", "min_length", "top_a", "skew", "smoothing_factor", "top_logprobs"], (0,)
    ),
    **dict.fromkeys(["best_of", "tfs", "tfs_z", "guidance_scale", "length_penalty"], (1,)),
    **dict.fromkeys(["add_bos_token", "skip_special_tokens"], (True,)),
    **dict.fromkeys(["background", "grammar_lazy", "early_stopping"], (False,)),
    "t_max_predict_ms": (0, -1),
    "reasoning_budget": (-1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "truncation": ("disabled",),
    "reasoning_format": ("auto", "deepseek"),
    "context_management": ({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},),
}
_EMPTY: tuple[object, ...] = ("", [], {})


def understood(given: dict[str, Any], known: Collection[str], ignored: Collection[str]) -> dict[str, Any]:
    """Under the server's own names, and without those that ask for nothing. The rest is for the caller to refuse."""
    given = {name: value for name, value in given.items() if value is not None and name not in ignored}
    fields = {_OWN_NAMES[name]: given[name] for name in reversed(_OWN_NAMES) if name in given}
    fields |= {name: value for name, value in given.items() if name not in _OWN_NAMES}
    return {
        name: value
        for name, value in fields.items()
        if name in known or not (name in _INERT or value in _EMPTY or value in _WHEN_OFF.get(name, ()))
    }
