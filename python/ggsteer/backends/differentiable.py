"""A model as a PyTorch function of what is added to its layers, or put in the place of its activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ggsteer_convert import Array

from ..core.errors import Error
from ..core.model_info import ModelInfo
from ..core.prompts import Tokens
from ..core.sites import Site

type Hook = Callable[[Tensor], Tensor]
type Edit = float | Tensor | Array | Callable[[Tensor], Tensor | None]
type Edits = Mapping[Site, Edit]

_MOST_AT_ONCE = 8192
_NO_ADAPTERS = "An adapter is trained on a GGUF model, from `ggsteer.load`."


@dataclass(frozen=True)
class Writer:
    """The last matrix of a block's attention or feed-forward, through which that part adds to the residual stream."""

    matrix: str
    site: Site
    depth: float  # in blocks: 3 at the end of block 2, and 2.5 in its middle
    is_shown: bool  # its site can be read
    readers: tuple[str, ...] = ()  # matrices that read the stream after it, before its block ends, as in Gemma 4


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

    def __call__(self, tokens: Any, add: Mapping[int, Tensor] | None = None, edit: Edits | None = None) -> Tensor:
        """The logits after each token: [tokens, vocabulary], or for equally long texts [texts, tokens, vocabulary].

        `add` maps a layer to a direction, [width], which is added to that layer's output at every token. `edit` maps
        a `Site` to what replaces its activations, such as 0, or to a function that is given them and returns that.
        """
        texts, is_batch = _as_texts(tokens)
        if not edit and not is_batch:
            return self.logits([texts[0][:1]], [texts[0][1:]], add)
        return self._run(texts, is_batch, add, edit or {}, None)[0]

    def read(
        self, tokens: Any, sites: Sequence[Site], add: Mapping[int, Tensor] | None = None, edit: Edits | None = None
    ) -> list[Tensor]:
        """The activations at each site, such as [tokens, heads, size], after the edits. Later blocks do not run."""
        if isinstance(sites, Site) or not sites:
            raise Error("`read` takes a list of sites.")
        return self._run(*_as_texts(tokens), add, edit or {}, sites)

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

    def writers(self, adaptable: bool) -> list[Writer]:
        """In order: all, or only those that llama.cpp would apply an adapter to."""
        raise Error(_NO_ADAPTERS)

    def around(self, tokens: Tokens, writers: Sequence[Writer], add: Mapping[int, Tensor]) -> list[list[Tensor]]:
        """For each writer, by token: its input; then, if its site is shown, the two ends of each stretch from its
        product to that site. There are two stretches where the experts' output joins it, and otherwise one."""
        raise Error(_NO_ADAPTERS)

    def times(self, matrix: str, x: Tensor) -> Tensor:
        """The product of a matrix, by its name, with one vector."""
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

    def _hooked(
        self,
        texts: Sequence[Tokens],
        add: Mapping[int, Tensor],
        hooks: Mapping[Site, Hook],
        known: Mapping[Site, Tensor],
        read: Sequence[Site] | None,
    ) -> list[Tensor]:
        """The sites that are `read`, or else the logits. All are whole, and [texts, tokens, ...]."""
        raise Error("Sites and batches are for a GGUF model, from `ggsteer.load`. A checkpoint has PyTorch's hooks.")

    def _run(
        self,
        texts: Sequence[Tokens],
        is_batch: bool,
        add: Mapping[int, Tensor] | None,
        edits: Edits,
        read: Sequence[Site] | None,
    ) -> list[Tensor]:
        self._check(texts, [[]] * len(texts))
        if sum(map(len, texts)) > _MOST_AT_ONCE:
            raise Error(f"One pass with sites takes {_MOST_AT_ONCE:,} tokens at most. Give fewer texts at a time.")
        for site in (*edits, *(read or ())):
            if not isinstance(site, Site):
                raise Error(f'Expected a site, such as Site("head", 9, 6), not {site!r:.60}.')
            self.info.layers([site.layer])
        by_site: dict[Site, dict[Site, Edit]] = {}
        for site, change in edits.items():
            by_site.setdefault(site.whole, {})[site] = change
        # Where a block's whole output is given, what leads to it need not run.
        whole = len(texts), len(texts[0]), self.info.width
        known = {
            site: change.to(self.device, torch.float32)
            for site, change in edits.items()
            if site == Site("residual", site.layer)
            and len(by_site[site]) == 1
            and isinstance(change, Tensor)
            and change.shape == whole[not is_batch :]
        }
        hooks: dict[Site, Hook] = {
            site: partial(_edited, changes, is_batch) for site, changes in by_site.items() if site not in known
        }
        directions = {layer: self._direction(layer, direction) for layer, direction in (add or {}).items()}
        values = self._hooked(texts, directions, hooks, known, read and [site.whole for site in read])
        if read:
            values = [value[site.selection(value.shape)] for site, value in zip(read, values, strict=True)]
        return values if is_batch else [value[0] for value in values]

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


def _as_texts(tokens: Any) -> tuple[list[Tokens], bool]:
    """And whether they came as a batch."""
    listed = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(listed, str) or any(isinstance(each, str) for each in listed):
        raise Error("The forward pass takes token ids. `model.tokenizer.encode(text)` gives them.")
    if not any(isinstance(each, Sized) for each in listed):
        return [list(listed)], False
    if len({len(each) if isinstance(each, Sized) else 0 for each in listed}) > 1:
        raise Error("The texts of a batch must have equally many tokens.")
    return [each.tolist() if hasattr(each, "tolist") else list(each) for each in listed], True


def _edited(changes: Edits, is_batch: bool, value: Tensor) -> Tensor:
    value = value.clone()
    for site, change in changes.items():
        place = site.selection(value.shape)
        place = place if is_batch else (0, *place[1:])
        old = value[place].clone()
        new = change(old) if callable(change) else change
        try:
            value[place] = old if new is None else torch.as_tensor(new).to(old)  # it may have worked in place
        except (RuntimeError, TypeError, ValueError) as fault:
            given = list(getattr(new, "shape", ())) or repr(new)
            raise Error(f"{site} has the shape {list(old.shape)}, so {given!s:.60} cannot replace it.") from fault
    return value
