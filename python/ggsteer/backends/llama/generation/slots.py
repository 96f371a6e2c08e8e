"""Which job's tokens each of a context's sequences holds."""

from dataclasses import dataclass

from ....core.prefix_tree import common_length
from ..batch import ScaledTerms
from ..context import Context
from .job import Job

_WORTH_WAITING = 12  # tokens of a prefix that another job is about to evaluate


@dataclass
class Slot:
    sequence: int
    tokens: list[int]
    terms: list[ScaledTerms]
    length: int  # how many of them are in the cache

    def common_with(self, job: Job) -> int:
        """A token is reused only if it, and all before it, would be steered the same way now."""
        steered_alike = common_length(self.terms, job.terms[: common_length(self.tokens, job.tokens)])
        return min(steered_alike, job.next_output)


class Slots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.held: dict[Job, Slot] = {}
        self._idle: list[Slot] = []  # of finished jobs, oldest first

    def admit(self, job: Job) -> bool:
        """Gives the job a sequence that starts with as much of it as is cached. False if it should wait."""
        if len(self.held) == self._context.sequences:
            return False
        source, reused = self._best_source(job)
        coming = [(slot, slot.common_with(job)) for other, slot in self.held.items() if other.wanted]
        if not self._context.regroups and any(n > slot.length and n >= reused + _WORTH_WAITING for slot, n in coming):
            return False
        is_full = len(self.held) + len(self._idle) == self._context.sequences
        if source and any(source is slot for slot in self._idle) and (is_full or 2 * reused >= source.length):
            self._idle = [slot for slot in self._idle if slot is not source]
            sequence = source.sequence
            if reused < source.length:
                self._context.truncate(sequence, reused)
        else:
            if is_full:
                self.drop_idle()
            taken = {slot.sequence for slot in [*self.held.values(), *self._idle]}
            sequence = min(set(range(self._context.sequences)) - taken)
            if source:
                self._context.share(source.sequence, sequence, reused)
        self.held[job] = Slot(sequence, job.tokens, job.terms, reused)
        job.cached_tokens = min(reused, job.prompt_length)
        return True

    def release(self, job: Job) -> None:
        """Its tokens stay cached until the room is needed."""
        if slot := self.held.pop(job, None):
            self._idle.append(slot)

    def evict(self, job: Job) -> None:
        self._context.truncate(self.held.pop(job).sequence, 0)

    def drop_idle(self) -> bool:
        if not self._idle:
            return False
        self._context.truncate(self._idle.pop(0).sequence, 0)
        return True

    def clear(self, wipe: bool = False) -> None:
        self.held.clear()
        self._idle.clear()
        self._context.clear(wipe)

    def _best_source(self, job: Job) -> tuple[Slot | None, int]:
        best, most = None, 0
        # A recurrent state can be carried on, but neither cut short nor shared.
        for slot in self._idle if self._context.regroups else [*self._idle, *self.held.values()]:
            common = min(slot.common_with(job), slot.length)
            is_usable = common == slot.length or not self._context.regroups
            if common > most and is_usable and self._context.can_resume(slot.sequence, common):
                best, most = slot, common
        return best, most
