"""Places inside a block whose activations can be read and changed."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from .errors import Error

SiteKind = Literal["residual", "attention", "head", "mlp", "neuron"]


@dataclass(frozen=True)
class Site:
    """A `kind` of activation in one block, and for heads and neurons perhaps only the one at `index`.

    "residual" is the block's output. "attention" and "mlp" are what those parts add to the residual stream, after any
    norm of their own. "head" is each head's output before the projection that mixes them, and "neuron" each input of
    the feed-forward's last matrix. With a `position`, it is only that token's.
    """

    kind: SiteKind
    layer: int
    index: int | None = None
    position: int | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(SiteKind):
            raise Error(f"A site is {', '.join(get_args(SiteKind))}, not {self.kind!r:.40}.")
        if not all(isinstance(each, Integral) for each in (self.layer, self.index or 0, self.position or 0)):
            raise Error(f"A site's layer, index and position are whole numbers, not those of {self}.")
        if self.index is not None and self.kind not in ("head", "neuron"):
            raise Error(f"Only heads and neurons have an index, and {self.kind} has none.")

    @property
    def whole(self) -> Site:
        """The same kind and layer, with every index and position."""
        return Site(self.kind, self.layer)

    def selection(self, shape: tuple[int, ...]) -> tuple[slice | int, ...]:
        """Its part of the whole site's [texts, tokens, ...]."""
        for what, place, size in [("tokens", self.position, shape[1]), (f"{self.kind}s", self.index, shape[2])]:
            if place is not None and not -size <= place < size:
                raise Error(f"There are {size:,} {what}, so none is number {place:,}.")
        return slice(None), *(slice(None) if place is None else place for place in (self.position, self.index))
