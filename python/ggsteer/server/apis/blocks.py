"""What the Responses and Messages APIs share: one reply as a series of thoughts, texts and calls."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ...core.replies import PartialCall, Token
from .answer import Answer, CallPiece, Json, new_id, text_of
from .conversing import Conversing, tool_call

type Kind = Literal["thought", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: PartialCall | None = None
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Blocks[Asked: Conversing](Answer[Asked]):
    names_events = True

    @cached_property
    def blocks(self) -> list[Block]:
        return []

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: Block, piece: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    def fill(self) -> None:
        """With the whole reply, where none of it was streamed."""
        reply = self.jobs[0].reply()
        texts: dict[Kind, str] = {"thought": reply.reasoning, "text": reply.text}
        for kind, text in texts.items():
            if text:
                self.blocks.append(Block(kind, len(self.blocks), None, [text]))
        for call in reply.tool_calls:
            arguments = tool_call(call.id, call.name, call.arguments)["function"]["arguments"]
            self.blocks.append(Block("call", len(self.blocks), PartialCall(call.name, "", call.id), [arguments]))

    def writing(self, index: int, tokens: Sequence[Token], calls: Sequence[CallPiece]) -> Iterator[Json]:
        pieces: list[tuple[Kind, str, PartialCall | None]] = [
            ("thought", "".join(token.reasoning for token in tokens), None),
            ("text", text_of(tokens), None),
        ]
        pieces = [each for each in pieces if each[1]]
        called: list[tuple[Kind, str, PartialCall | None]] = [("call", each.arguments, each.call) for each in calls]
        # A call that is under way ends before any text that came with its last piece.
        for kind, piece, call in called + pieces if calls and not calls[0].is_first else pieces + called:
            last = self.blocks[-1] if self.blocks else None
            if not last or last.kind != kind or (call and last.call and call.id != last.call.id):
                yield from self.closed(last) if last else ()
                self.blocks.append(last := Block(kind, len(self.blocks), call))
                yield from self.opened(last)
            last.pieces.append(piece)
            yield self.grown(last, piece)

    def ending(self, index: int) -> Iterable[Json]:
        if not self.blocks:
            return ()
        self.blocks[-1].is_cut = self.jobs[0].finish != "stop"
        return self.closed(self.blocks[-1])
