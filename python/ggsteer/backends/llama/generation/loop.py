"""The one generation loop. Jobs join and leave between steps, and each has its own steering."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import groupby

from ....core.errors import Error
from ..batch import Aborted, Rows
from ..context import Context
from ..placement import PASS_ROWS
from ..turns import Turns
from .job import Job
from .slots import Slots

_Run = tuple[Job, int]  # a job, and how many of its tokens go into a pass
_QUIET_SECONDS = 5.0  # without company, after which a long prompt is read in whole passes again


class Loop:
    """Has no thread of its own: whoever waits for a job steps it, and so advances all the jobs that are wanted."""

    def __init__(self, context: Context, turns: Turns) -> None:
        self.context = context
        self.slots = Slots(context)
        self._turns = turns
        self._jobs: list[Job] = []
        self._crowded = False  # the cache overflowed, so admit nothing until a job ends
        self._last_company = -math.inf  # when a job last shared the model
        self._closed = False

    def add(self, jobs: Iterable[Job]) -> None:
        with self._turns:
            if self._closed:
                raise Error("The model is closed.")
            self._jobs += jobs

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            with self._turns:
                if not done():  # another thread may have stepped it meanwhile
                    self.step()

    def close(self) -> None:
        self._closed = True
        for job in self._jobs:
            if not job.finished:
                job.fail(Error("The model is closed."))
        self._jobs.clear()
        self.slots.clear()
        self.context.close()

    def step(self) -> None:
        with self._turns:
            try:
                for runs in self._passes(self._admit()):
                    if not self._evaluate(runs):
                        break
            except BaseException:
                # Ctrl-C can land between llama.cpp's bookkeeping and ours. The jobs can rebuild what is dropped.
                self.slots.clear()
                raise

    def _admit(self) -> list[Job]:
        for job in [job for job in self._jobs if job.finished]:
            self._jobs.remove(job)
            self.slots.release(job)
            self._crowded = False
        held = self.slots.held
        running = [job for job in held if job.wanted]
        for job in running:
            job.settle_terms()
        for job in self._jobs:
            if job in held or not job.wanted:
                continue
            if running and (self._crowded or len(held) == self.context.sequences):
                break
            if len(held) == self.context.sequences:
                self.slots.evict(next(iter(held)))  # all of them are paused
            job.settle_terms()
            if self.slots.admit(job):
                running.append(job)
        return running

    def _passes(self, jobs: list[Job]) -> list[list[_Run]]:
        held = self.slots.held
        stops = {job: job.checkpoint_at if held[job].length < job.checkpoint_at else len(job.terms) for job in jobs}
        runs = [(job, min(stop - held[job].length, PASS_ROWS)) for job, stop in stops.items()]
        runs = [run for run in runs if run[1] > 0]
        if self.context.regroups:
            singles = sorted((run for run in runs if run[1] == 1), key=lambda run: held[run[0]].sequence)
            neighbours = groupby(enumerate(singles), lambda entry: held[entry[1][0]].sequence - entry[0])
            prompts = sorted((run for run in runs if run[1] > 1), key=lambda run: run[1])[:1]
            sliced = [[(job, min(count, self._turns.slice_rows))] for job, count in prompts]
            return [[run for _, run in group] for _, group in neighbours] + sliced
        if len(runs) > 1:
            self._last_company = time.monotonic()
        elif runs and time.monotonic() - self._last_company > _QUIET_SECONDS and not self.context.weights.on_device:
            return [runs]  # much faster than slices, and broken off if someone comes
        # Replies go first and then the shortest prompts, so that a long one stalls nobody.
        room = min(PASS_ROWS, self._turns.slice_rows + sum(count == 1 for _, count in runs))
        chosen: list[_Run] = []
        for job, count in sorted(runs, key=lambda run: run[1]):
            would_delay_a_prompt = count > room and self._turns.slice_rows < PASS_ROWS and chosen and chosen[-1][1] > 1
            if room and not would_delay_a_prompt:
                chosen.append((job, min(count, room)))
                room -= chosen[-1][1]
        return [chosen] if chosen else []

    def _evaluate(self, runs: list[_Run]) -> bool:
        """False if the cache changed under the passes that were planned."""
        rows = Rows()
        for job, count in runs:
            slot = self.slots.held[job]
            positions = range(slot.length, slot.length + count)
            rows.tokens += job.tokens[positions.start : positions.stop]
            rows.terms += job.terms[positions.start : positions.stop]
            rows.positions += positions
            rows.sequence += [slot.sequence] * count
            rows.sequence_count += [1] * count
            outputs = [position >= job.next_output for position in positions]
            rows.outputs += outputs
            rows.projections += [job.projections if output else [] for output in outputs]
        try:
            start = time.perf_counter()
            is_long = len(runs) == 1 and len(rows.tokens) > self._turns.slice_rows
            with self.context.aborting_if(self._turns.wanted.is_set) if is_long else nullcontext():
                has_room = self.context.evaluate(rows)
            if not has_room:
                self._make_room()
                return False
            self._turns.took(len(rows.tokens), time.perf_counter() - start)
        except Aborted:
            self._last_company = time.monotonic()
            return False
        except Error as fault:
            for job, _ in runs:
                job.fail(fault)
            self.slots.clear()
            return False

        first_row = 0
        sound = True
        for job, count in runs:
            self.slots.advance(job, count)
            for row in range(first_row, first_row + count):
                if rows.outputs[row] and not job.finished:
                    sound &= self._deliver(job, row)
            first_row += count
        if not sound:
            self.slots.clear(wipe=True)
        return sound

    def _deliver(self, job: Job, row: int) -> bool:
        logits = self.context.logits(row)
        is_of_reply = job.next_output >= job.prompt_length - 1  # else it scores a token of the prompt
        if is_of_reply:
            job.plan.shift(logits)
        likeliest = int(logits.argmax())  # a NaN counts as the largest
        best = float(logits[likeliest])
        if not math.isfinite(best) or (best == 0 and not logits.any()):  # a norm that overflows gives zeros
            job.fail(Error("The model's output overflowed or became NaN. If it is steered, lower the strength."))
            return False
        if job.plan.is_gated and is_of_reply:
            job.plan.observe(job.terms[job.next_output], self.context.tap.open_gates(row))
        job.next_output += 1
        try:
            job.receive(self.context, row, logits, likeliest)
        except Error as fault:
            job.fail(fault)
        return True

    def _make_room(self) -> None:
        if self.slots.drop_idle():
            return
        held = list(self.slots.held)
        if len(held) == 1:
            held[0].fail(Error(f"The context of {self.context.cells:,} tokens is full. Raise it with -c."))
            return
        paused = [job for job in held if not job.wanted]
        self.slots.evict((paused or held)[-1])
        self._crowded = not paused
