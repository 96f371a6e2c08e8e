"""A question in its setting, and the reply that a recipe wrote for it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.errors import Error
from ..core.prompts import after_turns
from ..core.sampling import Sampling
lazy from ..backends.tokenizer import Tokenizer
lazy from ..core.prefix_tree import common_length

_THINKING = Sampling(reasoning="on")


@dataclass(frozen=True)
class Conversation:
    question: str
    answer: str = ""
    earlier: Sequence[Sequence[str]] = ()  # questions, each with its reply
    reasoning: str = ""  # the thought before the answer

    def prompt(self, tokenizer: Tokenizer, system: str | None = None) -> list[int]:
        """Up to where the thought begins, or without one, the answer."""
        chat = after_turns(self.earlier, self.question)
        if not self.reasoning:
            return tokenizer.encode_chat(chat, system)
        return tokenizer.encode(tokenizer.session(chat, system, tokenizer.options_with(_THINKING))[0])

    def reply(self, tokenizer: Tokenizer) -> str:
        """As the model would write it, with its own tags around the thought."""
        if not self.reasoning:
            return self.answer
        options = tokenizer.options_with(_THINKING)
        asked = after_turns([], self.question)
        prompt, session = tokenizer.session(asked, None, options)
        if session.part == "answer":
            raise Error("This recipe is about reasoning, and this model does not think before it answers.")
        written = {"role": "assistant", "content": self.answer, "reasoning_content": self.reasoning}
        whole, _ = tokenizer.session([*asked, written], None, options)
        # Models write these two tags on lines of their own, which llama.cpp does not.
        whole = re.sub(r"(?s)(.*)<think>\s*(.*?)\s*</think>\s*", r"\1<think>\n\2\n</think>\n\n", whole, count=1)
        return whole[common_length(prompt, whole) :]
