"""A model as a PyTorch function of what is added to its layers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ..core.errors import Error
from ..core.model_info import ModelInfo
from ..core.prompts import Tokens

_NO_ADAPTERS = "An adapter is trained on a GGUF model, from `ggsteer.load`."


class Differentiable(ABC):
    """From `model.differentiable()`. Results are float32 and on `device`; the model's weights get no gradient."""

    def __init__(self, info: ModelInfo, context_length: int, vocabulary_size: int, device: torch.device) -> None:
        self.info = info
        self.vocabulary_size = vocabulary_size
        self.device = device
        self.layers = list(range(info.blocks))
        """Those that `add` takes."""
        self.parameters: dict[str, Tensor] = {}
        """The tensors of the adapter that `attach` added, by their names in a GGUF file."""
        self._context_length = context_length

    def __call__(self, tokens: Tokens, add: Mapping[int, Tensor] | None = None) -> Tensor:
        """The logits after each token, [tokens, vocabulary].

        `add` maps a layer to a direction, [width], which is added to that layer's output at every token.
        """
        if isinstance(tokens, str):
            raise Error("The forward pass takes token ids. `model.tokenizer.encode(text)` gives them.")
        listed = tokens.tolist() if hasattr(tokens, "tolist") else list(tokens)
        return self.logits([listed[:1]], [listed[1:]], add)

    def logits(
        self, prompts: Sequence[Tokens], replies: Sequence[Tokens], add: Mapping[int, Tensor] | None = None
    ) -> Tensor:
        """Several texts in one pass: for each in turn, the rows of its prompt's last token and of its reply's."""
        self._check(prompts, replies)
        return self._logits(
            prompts, replies, {layer: self._direction(layer, add[layer]) for layer in add} if add else {}
        )

    def hidden(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], layers: Sequence[int]) -> Tensor:
        """The same rows' activations, [rows, layers, width]."""
        self._check(prompts, replies)
        return self._hidden(prompts, replies, self.info.layers(layers))

    def adaptable(self) -> dict[str, tuple[int, int]]:
        """The [outputs, inputs] of each matrix in a block to which llama.cpp would apply an adapter, by name."""
        raise Error(_NO_ADAPTERS)

    def attach(self, matrices: Mapping[str, tuple[int, int]], rank: int, alpha: float) -> None:
        """Adds an adapter of zeros to these matrices, in place of an earlier one, to be trained in `parameters`."""
        raise Error(_NO_ADAPTERS)

    def settle(self) -> None:  # noqa: B027  (most have nothing to do)
        """Before a run of passes, when the model has been at other work."""

    def most_tokens(self) -> int:
        """In one pass, for its backward pass to fit in memory."""
        return 2**31

    @abstractmethod
    def _logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], add: Mapping[int, Tensor]) -> Tensor: ...

    @abstractmethod
    def _hidden(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], layers: Sequence[int]) -> Tensor: ...

    def _check(self, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> None:
        if not 0 < len(prompts) == len(replies) <= 256:
            raise Error(f"Give 1 to 256 prompts and a reply for each, not {len(prompts)} and {len(replies)}.")
        for prompt, reply in zip(prompts, replies, strict=True):
            if not prompt or len(prompt) + len(reply) > self._context_length:
                raise Error(
                    f"The model reads 1 to {self._context_length:,} tokens at a time (see -c), "
                    f"not {len(prompt) + len(reply) if prompt else 0:,}."
                )
            for token in (*prompt, *reply):
                if not isinstance(token, Integral) or not 0 <= token < self.vocabulary_size:
                    raise Error(f"The model's tokens are 0 to {self.vocabulary_size - 1}, not {token!r:.40}.")

    def _direction(self, layer: int, direction: Any) -> Tensor:
        self.info.layers([layer])
        direction = (direction if isinstance(direction, Tensor) else torch.tensor(direction)).to(
            self.device, torch.float32
        )
        if direction.shape != (self.info.width,):
            raise Error(
                f"A direction for {self.info.name} has the shape [{self.info.width}], not {[*direction.shape]}."
            )
        return direction
