"""Which job's tokens each of a context's sequences holds."""

from dataclasses import dataclass
from typing import Any

from ....core.prefix_tree import common_length
from ..batch import ScaledTerms
from ..context import Context
from .job import Job

_WORTH_WAITING = 12  # tokens of a prefix that another job is about to evaluate
_CHECKPOINTS_EACH = 2  # for the next turn, and for the last message written anew
_CHECKPOINT_BYTES = 2**30


@dataclass
class Slot:
    sequence: int
    tokens: list[int]
    terms: list[ScaledTerms]
    length: int  # how many of them are in the cache

    def common_with(self, job: Job) -> int:
        """A token is reused only if it, and all before it, would be steered the same way now."""
        if not job.may_reuse:
            return 0
        steered_alike = common_length(self.terms, job.terms[: common_length(self.tokens, job.tokens)])
        return min(steered_alike, job.next_output)


class Slots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.held: dict[Job, Slot] = {}
        self._idle: list[Slot] = []  # of finished jobs, oldest first
        self._checkpoints: dict[tuple[int, int], Any] = {}  # by sequence and length, oldest first

    def admit(self, job: Job) -> bool:
        """Gives the job a sequence that starts with as much of it as is cached. False if it should wait."""
        if len(self.held) == self._context.sequences:
            return False
        source, reused = self._best_source(job)
        coming = [(slot, slot.common_with(job)) for other, slot in self.held.items() if other.wanted]
        if not self._context.regroups and any(n > slot.length and n >= reused + _WORTH_WAITING for slot, n in coming):
            return False
        is_full = len(self.held) + len(self._idle) == self._context.sequences
        must_restore = source is not None and not self._can_cut(source, reused)
        is_worth_taking = source and (is_full or must_restore or 2 * reused >= source.length)
        if source and is_worth_taking and any(source is slot for slot in self._idle):
            self._idle = [slot for slot in self._idle if slot is not source]
            sequence = source.sequence
            if must_restore and not self._context.restore(sequence, self._checkpoints[sequence, reused], reused):
                reused = 0
            if reused < source.length:
                self._truncate(sequence, reused)
        else:
            if is_full:
                self.drop_idle()
            taken = {slot.sequence for slot in [*self.held.values(), *self._idle]}
            sequence = min(set(range(self._context.sequences)) - taken)
            if source:
                self._context.share(source.sequence, sequence, reused)
        self.held[job] = Slot(sequence, job.tokens, job.terms, reused)
        if not job.progress:
            job.cached_tokens = min(reused, job.prompt_length)
        job.note_read(reused)
        return True

    def advance(self, job: Job, count: int) -> None:
        """Notes that so many more of its tokens are in the cache."""
        slot = self.held[job]
        slot.length += count
        job.note_read(slot.length)
        if slot.length == job.checkpoint_at:
            checkpoints = self._checkpoints
            checkpoints[slot.sequence, slot.length] = self._context.checkpoint(slot.sequence)
            for key in [key for key in checkpoints if key[0] == slot.sequence][:-_CHECKPOINTS_EACH]:
                del checkpoints[key]
            while len(checkpoints) > 1 and sum(map(len, checkpoints.values())) > _CHECKPOINT_BYTES:
                del checkpoints[next(iter(checkpoints))]

    def release(self, job: Job) -> None:
        """Its tokens stay cached until the room is needed."""
        if slot := self.held.pop(job, None):
            self._idle.append(slot)

    def evict(self, job: Job) -> None:
        self._truncate(self.held.pop(job).sequence, 0)

    def drop_idle(self) -> bool:
        if not self._idle:
            return False
        self._truncate(self._idle.pop(0).sequence, 0)
        return True

    def clear(self, wipe: bool = False) -> None:
        self.held.clear()
        self._idle.clear()
        self._checkpoints.clear()
        self._context.clear(wipe)

    def _truncate(self, sequence: int, length: int) -> None:
        self._context.truncate(sequence, length)
        self._checkpoints = {
            (s, n): state for (s, n), state in self._checkpoints.items() if s != sequence or n <= length
        }

    def _can_cut(self, slot: Slot, length: int) -> bool:
        """A recurrent state can be carried on, but neither cut short nor shared."""
        return (length == slot.length or not self._context.regroups) and self._context.can_resume(slot.sequence, length)

    def _best_source(self, job: Job) -> tuple[Slot | None, int]:
        best, most = None, 0
        for index, slot in enumerate(self._idle if self._context.regroups else [*self._idle, *self.held.values()]):
            common = min(slot.common_with(job), slot.length)
            if common > most and not self._can_cut(slot, common):
                saved = [n for s, n in self._checkpoints if s == slot.sequence and n <= common]
                common = max(saved, default=0) if index < len(self._idle) else 0
            if common > most:
                best, most = slot, common
        return best, most
