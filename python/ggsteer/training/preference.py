"""From pairs of a chosen and a rejected reply to a vector, by gradient.

At strength 1 the model should write the chosen reply, and at −1 the rejected one. Both halves of a pair are in the
same step, so what they have in common cancels, and only what sets them apart is learned.
"""

import re
from dataclasses import replace
from itertools import islice

import numpy as np

from ..backends.tokenizer import Tokenizer
from ..contrast.encoding import check_sides_differ
from ..contrast.examples import Examples
from ..core.errors import Error
from ..core.prefix_tree import common_length
from ..core.prompts import Message, Prompt
from .examples import Batch, shuffled, verbatim, whole_reply
from .supervised import Supervised
from .task import Task

_STEPS = 24
_PAIRS_IN_A_STEP = 3
_MOST_EPOCHS = 4
_REPLY_TOKENS = 48  # from where a pair's replies part
_MOST_PROMPT_TOKENS = 1024
_TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's hh-rlhf
_OPTION = re.compile(r"\([A-Z]")  # of an A/B question


def are_preferences(examples: Examples) -> bool:
    """Whether each pair is two replies to one prompt."""
    pairs = (map(_chat, pair) for pair in zip(examples.positive, examples.negative, strict=False))
    return examples.paired and all(
        len(chosen) > 1
        and chosen[:-1] == rejected[:-1]
        and chosen[-1]["role"] == rejected[-1]["role"] == "assistant"
        and not _OPTION.fullmatch(chosen[-1]["content"])
        for chosen, rejected in pairs
    )


class Preference(Supervised):
    def __init__(self, task: Task, examples: Examples) -> None:
        if not are_preferences(examples):
            raise Error(
                "`preference` needs pairs of a chosen and a rejected reply to the same prompt, as in the columns "
                "prompt, chosen and rejected. Other data sets are trained by `mean`."
            )
        random = np.random.default_rng(task.seed)
        most = task.scaled(_STEPS) * _PAIRS_IN_A_STEP
        tokenizer, room = task.model.tokenizer, min(_MOST_PROMPT_TOKENS + _REPLY_TOKENS, task.model.context_length)
        pairs = (
            _pair(tokenizer, examples.positive[index], examples.negative[index])
            for index in random.permutation(len(examples.positive)).tolist()
        )
        differing = (pair for pair in pairs if pair[0].reply != pair[1].reply)
        usable = list(islice((pair for pair in differing if len(pair[0].prompt) + _REPLY_TOKENS <= room), most))
        if not usable:
            raise Error(f"No pair has two different replies to a prompt of under {room - _REPLY_TOKENS:,} tokens.")
        check_sides_differ([[*pair[side].prompt, *pair[side].reply] for side in (0, 1) for pair in usable], len(usable))
        order = shuffled(usable, random)
        batches: list[Batch] = [
            [example for pair in islice(order, _PAIRS_IN_A_STEP) for example in pair]
            for _ in range(0, min(most, _MOST_EPOCHS * len(usable)), _PAIRS_IN_A_STEP)
        ]
        super().__init__(task, batches, "Training from preferences, unless by --method mean,")


def _chat(example: Prompt) -> list[Message]:
    """Empty for a text that is no transcript."""
    if not isinstance(example, str):
        return list(example)
    before, *parts = _TRANSCRIPT.split(example)
    roles = ({"Human": "user", "Assistant": "assistant"}[speaker] for speaker in parts[::2])
    return [] if before else [{"role": role, "content": text} for role, text in zip(roles, parts[1::2], strict=True)]


def _pair(tokenizer: Tokenizer, *examples: Prompt) -> Batch:
    chats = list(map(_chat, examples))
    chosen, rejected = (whole_reply(tokenizer, tokenizer.as_text(chat[-1]["content"])) or [0] for chat in chats)
    shared = min(common_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    prompt = tokenizer.encode_chat(chats[0][:-1]) + chosen[:shared]
    return [
        replace(verbatim(prompt, reply[shared:][:_REPLY_TOKENS]), sign=sign)
        for reply, sign in [(chosen, 1), (rejected, -1)]
    ]
