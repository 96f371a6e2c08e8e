"""llama.cpp's chat layer, samplers and fitting to memory. The contract is in cpp/bridge. Pointers are addresses."""

from collections.abc import Mapping, Sequence
from typing import Any

def silence() -> None: ...
def build_info() -> str: ...
def schema_grammar(schema: str) -> str: ...
def experts_pattern(block: int) -> str: ...
def fit(
    paths: Sequence[str],
    model_params: int,
    context_params: int,
    split: int,
    overrides: int,
    margin: int,
    least_context: int,
) -> None: ...

class Template:
    can_think: bool
    capabilities: str  # JSON
    def __init__(self, model: int, source: str, is_jinja: bool, bos: str, eos: str) -> None: ...

class Session:
    prompt: list[tuple[str, bool]]  # its parts, and whether each came from a message
    opening: str  # the prompt's end, which opens the reply
    stops: list[str]
    thinking_start: str
    thinking_ends: list[str]
    markup: set[int]  # the tokens that the parser must see, even if they are control tokens
    tool_calls: list[tuple[str, str, str]]  # name, arguments, id
    def __init__(
        self,
        template: Template,
        messages: str,
        tools: str,
        tool_choice: str,
        json_schema: str,
        variables: Mapping[str, str],
        thinks: bool,
        continues: bool,
        opens_reply: bool,
        calls_in_parallel: bool,
    ) -> None: ...
    def feed(self, text: str, token: int) -> tuple[str, str]: ...
    def finish(self) -> tuple[str, str]: ...

class Options:
    """Has llama.cpp's defaults, under the names of `Sampling`."""

    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: Any) -> None: ...
    def follow(self, session: Session) -> None: ...

class Sampler:
    chain: int
    def __init__(self, model: int, options: Options, prompt: Sequence[int]) -> None: ...
    def sample(self, context: int, row: int) -> int: ...
    def candidates(self, most: int) -> list[tuple[int, float]]: ...
    def accept(self, token: int) -> None: ...
