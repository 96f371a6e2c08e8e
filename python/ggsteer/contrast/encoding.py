"""Examples as tokens, with the span of each that is read."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ggsteer_convert import Array

from ..backends.tokenizer import Tokenizer
from ..core.errors import Error, warn
from ..core.prefix_tree import common_length
from ..core.prompts import Tokens, conversation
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
    _point_out_markers(tokenizer, examples, raw)
    prompts = [rendered(tokenizer, example, raw) for example in examples]
    texts = tokenizer.encode_many([text for text, _ in prompts])
    stops = np.array([len(tokens) for tokens in texts])
    if read == "last":
        return Encoded(texts, stops - 1, stops)
    before = tokenizer.encode_many([text[:reply_start] for text, reply_start in prompts])
    # The first token draws attention from all others and has huge activations, whatever it is.
    starts = np.maximum(list(map(common_length, before, texts, strict=True)), 1)
    return Encoded(texts, np.minimum(starts, stops - 1), stops)


def check_sides_differ(texts: Sequence[Tokens], positives: int) -> None:
    """Equal sides would leave the kernels' rounding as their difference, and calibration would scale that up."""
    positive, negative = (Counter(map(tuple, side)) for side in (texts[:positives], texts[positives:]))
    negatives = len(texts) - positives
    if all(count * negatives == negative[text] * positives for text, count in positive.items()):
        raise Error(
            "The two sides hold the same texts, as the model reads them, so there is no direction between them."
        )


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


def _point_out_markers(tokenizer: Tokenizer, examples: Sequence[Example], raw: bool) -> None:
    plain = {example for example in examples if isinstance(example, str)}
    in_chats = {turn["content"] for chat in examples if not isinstance(chat, str) for turn in conversation(chat)}
    found = {marker for text in plain | in_chats for marker in _TEMPLATE_MARKER.findall(text)}
    foreign = sorted(m for m in found if not tokenizer.markers(m) and m not in (tokenizer.template or ""))
    if foreign:
        warn(f"The texts hold another model's template markers ({', '.join(foreign)}), which this one reads as text.")
    elif found and not raw:
        warn("The texts hold this model's template markers, which count as text unless you give --raw.")
