"""The options of a reply, for the API and the command line alike."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from .errors import Error, finite

Reasoning = Literal["auto", "on", "off"]
ToolChoice = Literal["auto", "required", "none"]
USUAL_ANSWER = 1024  # tokens; the limit where `max_tokens` is not given, for which a thought does not count


class Sampling(TypedDict, total=False):
    """An option that is left out is the model's own if its file has one, and otherwise llama.cpp's default."""

    max_tokens: int | None  # None: until the model stops or the context is full
    seed: int | None
    stop: str | Sequence[str]
    ignore_end: bool  # never choose the token that ends the reply
    logprobs: int | None  # each token carries its log-probability, and those of this many likeliest tokens
    post_sampling_probs: bool  # those are as the samplers left them
    prompt_logprobs: bool  # the prompt's tokens get them too
    cache_prompt: bool  # False: read the whole prompt again
    json_schema: Mapping[str, Any] | None  # the answer is JSON that fits it
    grammar: str | None  # the reply follows these GBNF rules
    reasoning: Reasoning
    reasoning_budget: int
    reasoning_effort: str  # such as "low", for a template that has levels
    chat_template_kwargs: Mapping[str, Any]
    tools: Sequence[Mapping[str, Any]] | None  # as in OpenAI's API
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    add_generation_prompt: bool  # True: a last assistant turn is answered, not continued. False: no reply is opened.
    samplers: Sequence[str]  # their order
    dry_sequence_breakers: Sequence[str]
    # NUMBERS describes the rest.
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    min_keep: int
    typical_p: float
    top_n_sigma: float
    repeat_last_n: int
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    xtc_probability: float
    xtc_threshold: float
    dynatemp_range: float
    dynatemp_exponent: float
    mirostat: int
    mirostat_tau: float
    mirostat_eta: float
    adaptive_target: float
    adaptive_decay: float


class Number(NamedTuple):
    low: float
    high: float  # an int, where the option is a whole number
    meaning: str
    flag: str = ""  # llama.cpp's, where that is not the option's name
    key: str = ""  # under general.sampling, where a GGUF may carry it


_LONGEST = 2**20  # tokens that a penalty looks back
NUMBERS = {
    "temperature": Number(0, 100.0, "0 takes the likeliest token", "--temp", "temp"),
    "top_k": Number(0, 2**31 - 1, "keep the N likeliest tokens; 0: all", key="top_k"),
    "top_p": Number(0, 1.0, "keep the likeliest tokens up to this share; 1: all", key="top_p"),
    "min_p": Number(0, 1.0, "drop tokens below this share of the likeliest; 0: none", key="min_p"),
    "min_keep": Number(0, 2**31 - 1, "the fewest tokens that those samplers keep"),
    "typical_p": Number(0, 1.0, "keep the most typical tokens up to this share; 1: all", "--typical"),
    "top_n_sigma": Number(-1, 100.0, "keep logits within N deviations of the highest; -1: all", "--top-nsigma"),
    "repeat_last_n": Number(0, _LONGEST, "how many recent tokens the three penalties count", key="penalty_last_n"),
    "repeat_penalty": Number(0.01, 100.0, "divides the logits of recent tokens; 1: off", key="penalty_repeat"),
    "frequency_penalty": Number(-100, 100.0, "lowers a token for each recent use"),
    "presence_penalty": Number(-100, 100.0, "lowers a token that was used recently"),
    "dry_multiplier": Number(0, 100.0, "DRY lowers a token that would go on repeating a passage; 0: off"),
    "dry_base": Number(1, 100.0, "how fast DRY's penalty grows with the passage"),
    "dry_allowed_length": Number(0, _LONGEST, "how many tokens DRY lets a reply repeat"),
    "dry_penalty_last_n": Number(0, _LONGEST, "how many recent tokens DRY searches"),
    "xtc_probability": Number(0, 1.0, "how often XTC drops the likeliest tokens; 0: never", key="xtc_probability"),
    "xtc_threshold": Number(0, 1.0, "the probability above which XTC drops a token", key="xtc_threshold"),
    "dynatemp_range": Number(0, 100.0, "how far the temperature moves with the entropy; 0: off"),
    "dynatemp_exponent": Number(0, 100.0, "the curve by which it moves", "--dynatemp-exp"),
    "mirostat": Number(0, 2, "sample by Mirostat 1 or 2, in place of the other samplers; 0: off", key="mirostat"),
    "mirostat_tau": Number(0, 100.0, "the entropy that Mirostat aims at", "--mirostat-ent", "mirostat_tau"),
    "mirostat_eta": Number(0, 100.0, "Mirostat's learning rate", "--mirostat-lr", "mirostat_eta"),
    "adaptive_target": Number(-1, 1.0, "the probability that adaptive_p aims at, if it is among the samplers"),
    "adaptive_decay": Number(0, 0.99, "how slowly adaptive_p forgets"),
}
_RANGES = {name: number[:2] for name, number in NUMBERS.items()} | {
    "max_tokens": (0, 2**31 - 1),
    "reasoning_budget": (-1, 2**31 - 1),
    "logprobs": (0, 100),
    "seed": (-(2**63), 2**64),
}
_CHOICES = {"reasoning": get_args(Reasoning), "tool_choice": get_args(ToolChoice)}
_UNSET: tuple[object, ...] = ((), [], False)
_KINDS: dict[str, Any] = {
    "grammar": str,
    "reasoning_effort": str,
    "chat_template_kwargs": Mapping,
    "json_schema": Mapping,
}
_KINDS |= dict.fromkeys(["tools", "samplers", "dry_sequence_breakers"], list | tuple)


def checked(options: Mapping[str, Any]) -> Sampling:
    """Those that are set. None leaves an option out, but for `max_tokens`."""
    given: Any = {name: value for name, value in options.items() if value is not None or name == "max_tokens"}
    for name, value in options.items():
        if name not in Sampling.__optional_keys__:
            raise Error(f"There is no option {name!r}; there are {', '.join(Sampling.__annotations__)}.")
        if value is None:
            continue
        if name in _RANGES:
            low, high = _RANGES[name]
            if isinstance(high, int) and not isinstance(value, Integral):
                raise Error(f"{name} must be a whole number, not {value!r}.")
            if not low <= finite(value, name) <= high:
                raise Error(f"{name} must be from {low:g} to {high:g}, not {value}.")
            given[name] = type(high)(value)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise Error(f"{name} is {' or '.join(map(repr, _CHOICES[name]))}, not {value!r:.60}.")
        if not isinstance(value, _KINDS.get(name, object)):
            raise Error(f"{name} cannot be {value!r:.60}.")
    constraints = [
        name for name in ("json_schema", "grammar", "tools", "ignore_end") if given.get(name, ()) not in _UNSET
    ]
    if given.get("tool_choice") == "none":
        constraints = [name for name in constraints if name != "tools"]
    if len(constraints) > 1:
        raise Error(f"{constraints[0]} does not go with {constraints[1]}.")
    return given
