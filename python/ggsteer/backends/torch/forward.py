"""A transformers model as a differentiable function."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...core.prefix_tree import PrefixTree
from ...core.prompts import Tokens
from ..capture import Reads
from ..differentiable import Differentiable
from ..interface import Backend
from .hooks import StopEarly, adding, watching
from .loading import evaluating
from .packing import as_padded, as_tree

_ACTIVATION_BYTES = 2**31  # one forward pass keeps about this much for its backward pass, at most
_BYTES_PER_UNIT = 100  # of that, for each token, block and unit of width


class ModuleForward(Differentiable):
    def __init__(self, model: Backend, module: Any) -> None:
        vocabulary_size = module.get_output_embeddings().weight.shape[0]
        super().__init__(model.info, model.context_length, vocabulary_size, module.device)
        self._shares_prefixes = model.shares_prefixes
        self._module = module

    def most_tokens(self) -> int:
        return _ACTIVATION_BYTES // (_BYTES_PER_UNIT * self.info.blocks * self.info.width + 12 * self.vocabulary_size)

    def _logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], add: Mapping[int, Tensor]) -> Tensor:
        inputs, places = self._packed(prompts, replies)

        def replies_only(head: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1)[places.to(inputs[0].device)][None]

        head = self._module.get_output_embeddings()
        with evaluating(self._module), adding(self._module, add), head.register_forward_pre_hook(replies_only):
            return self._module(**inputs, use_cache=False).logits[0].to(self.device, torch.float32)

    def _hidden(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], layers: Sequence[int]) -> Tensor:
        inputs, places = self._packed(prompts, replies)
        outputs = {}

        def keep(layer: int, hidden: Tensor) -> Tensor:
            outputs[layer] = hidden.flatten(0, 1)[places.to(hidden.device)].to(self.device, torch.float32)
            if layer == max(layers):
                raise StopEarly
            return hidden

        with evaluating(self._module), watching(self._module, layers, keep), suppress(StopEarly):
            self._module(**inputs, use_cache=False)
        return torch.stack([outputs[layer] for layer in layers], 1)

    def _packed(self, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> tuple[dict[str, Any], Tensor]:
        """The inputs of one forward pass, and its flattened rows from each prompt's last token on."""
        texts = [[*prompt, *reply] for prompt, reply in zip(prompts, replies, strict=True)]
        tree = PrefixTree(texts, self._shares_prefixes(max(map(len, texts))))
        (batch,) = tree.batches(tree.size, len(texts))
        packed = (as_tree if tree.shares else as_padded)(batch, self._module)
        reads = Reads.of_replies(prompts, replies)
        return packed.inputs, packed.places[tree.rows(reads.text, reads.position)]
