"""Examples as tokens, with the span of each that is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ggsteer_convert import Array

from ..errors import Error, warn
from ..prefix_tree import common_length
from ..tokenizer import Tokenizer, Tokens, conversation
from .examples import Example

Read = Literal["last", "reply"]
_TEMPLATE_MARKER = re.compile(r"<\|[a-z_]+\|>|\[/?INST\]|<(?:start|end)_of_turn>")


@dataclass(frozen=True)
class Encoded:
    texts: list[Tokens]
    starts: Array
    stops: Array


def encode(tokenizer: Tokenizer, examples: Sequence[Example], read: Read, raw: bool) -> Encoded:
    """With `raw`, plain texts are complete prompts."""
    if read not in ("last", "reply"):
        raise Error(f"Read at the 'last' token or over the 'reply', not {read!r}.")
    _point_out_markers(tokenizer, [examples[0], examples[-1]], raw)
    prompts = [rendered(tokenizer, example, raw) for example in examples]
    texts = tokenizer.encode_many([text for text, _ in prompts])
    stops = np.array([len(tokens) for tokens in texts])
    if read == "last":
        return Encoded(texts, stops - 1, stops)
    before = tokenizer.encode_many([text[:reply_start] for text, reply_start in prompts])
    # The first token draws attention from all others and has huge activations, whatever it is.
    starts = np.maximum(list(map(common_length, before, texts, strict=True)), 1)
    return Encoded(texts, np.minimum(starts, stops - 1), stops)


def rendered(tokenizer: Tokenizer, example: Example, raw: bool) -> tuple[str, int]:
    """The whole prompt, and the character at which its reply starts."""
    if isinstance(example, str) and (raw or tokenizer.template is None):
        return example, 0
    messages = conversation(example)
    said = tokenizer.as_text(messages[-1]["content"])
    if raw or tokenizer.template is None:
        text = "\n".join(tokenizer.as_text(message["content"]) for message in messages)
    else:
        text = tokenizer.render(messages)
    return text, max(0, text.rfind(said.strip()))  # without a reply, the mean starts at the last message


def _point_out_markers(tokenizer: Tokenizer, examples: list[Example], raw: bool) -> None:
    found = {marker for example in examples if isinstance(example, str) for marker in _TEMPLATE_MARKER.findall(example)}
    foreign = sorted(m for m in found if not tokenizer.markers(m) and m not in (tokenizer.template or ""))
    if foreign:
        warn(f"The texts hold another model's template markers ({', '.join(foreign)}), which this one reads as text.")
    elif found and not raw:
        warn("The texts hold this model's template markers, which count as text unless you give --raw.")
