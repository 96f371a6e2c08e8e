"""RepE's contrast vectors: steering that is worked out for each prompt, from two versions of it."""

from collections.abc import Sequence

import numpy as np

from ..backends.capture import MOST_FED_BACK, Reads
from ..backends.interface import Backend
from ..core.errors import Error
from ..core.prompts import Prompt, Tokens, are_tokens, conversation
from ..core.sampling import Sampling
from ..core.steering import Contrast, Rule, When
from ..core.vector import Vector


def contrast_rules(
    model: Backend, contrast: Contrast, prompt: Prompt | Tokens, system: str | None, raw: bool, sampling: Sampling
) -> list[Rule]:
    """What a Contrast does to this prompt. The reply keeps the difference found at the prompt's last token."""
    versions: Sequence[Prompt]
    if are_tokens(prompt):
        raise Error("A Contrast needs the text of a prompt, not its token ids.")
    if raw:
        versions = contrast.versions(str(prompt))
    else:
        messages = conversation(prompt)
        turn = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        versions = [
            [*messages[:turn], {**messages[turn], "content": text}, *messages[turn + 1 :]]
            for text in contrast.versions(messages[turn]["content"])
        ]
    texts = [model.request(version, None, system, raw, (), sampling).tokens for version in versions]
    layers = sorted(set(model.info.layers(contrast.layers or range(0, model.info.blocks, 2))))
    last = min(contrast.last, *map(len, texts), MOST_FED_BACK // 2)

    def tail(text: int, weight: float) -> Reads:
        return Reads.of(text, len(texts[text]) - last + np.arange(last), np.arange(last), weight)

    differences = tail(0, contrast.strength) + tail(1, -contrast.strength)
    shifts = model.capture(texts, differences, layers, feedback=tail(0, 1.0) + tail(1, 1.0))  # both sides are steered
    return [
        Rule(Vector(dict(zip(layers, shift, strict=True))), when=When(step, step + 1) if step else "reply")
        for step, shift in enumerate(shifts, 1 - last)
    ]
