"""What the APIs that continue a text share: prompts as texts, as token ids, or as a mixture."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, StrictInt

from ...core.prompts import Tokens
from ..bodies import Body
from ..faults import Refusal
from ..service import Service
from .generating import Generating


class Wrapped(Body):
    prompt_string: str


type Mixed = list[StrictInt | str]


class Raw(Generating):
    is_raw = True

    prompt: str | Wrapped | list[StrictInt | str | Mixed | Wrapped]
    logprobs: int | None = Field(default=None, ge=0, le=100)

    def prompts(self, service: Service) -> Sequence[str | Tokens]:
        """A list is one prompt if it holds a token id itself, and otherwise several."""
        is_several = isinstance(self.prompt, list) and not any(isinstance(each, int) for each in self.prompt)
        given: list[Any] = self.prompt if is_several and self.prompt else [self.prompt]  # type: ignore[assignment]
        texts = [each.prompt_string if isinstance(each, Wrapped) else each for each in given]
        service.check_size(max(len(str(text)) for text in texts))
        return [text if isinstance(text, str) else mixed_tokens(text, service) for text in texts]

    def own_options(self) -> dict[str, Any]:
        return super().own_options() | {"logprobs": self.logprobs}


def mixed_tokens(parts: Sequence[object], service: Service, starts: bool = True) -> list[int]:
    """If it `starts` a prompt with a text, that gets the model's BOS."""
    tokenizer, tokens = service.model.tokenizer, []
    for place, part in enumerate(parts):
        if isinstance(part, int):
            tokenizer.check(part)
            tokens.append(part)
        elif isinstance(part, str):
            tokens += tokenizer.encode(part) if starts and not place else tokenizer.encode_part(part)
        else:
            raise Refusal(400, "prompt: a list with token ids holds only ids and texts.", "prompt")
    return tokens
