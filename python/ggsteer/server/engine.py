"""The thread that steps the generation loop for all requests."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..backends.llama.generation.replies import Generation
from ..model import Model
from .faults import Refusal

QUIET_SECONDS = 10.0  # after which a stream shows that it is alive
_SLICE_SECONDS = 0.25  # of one long prompt, between other clients' tokens

Build = Callable[[], list[Generation]]


async def in_own_thread[T](work: Callable[[], T]) -> T:
    """A thread that has run the model keeps a team of OpenMP threads, and a second team slows the engine's down."""
    passing = ThreadPoolExecutor(1)
    done = passing.submit(work)
    passing.shutdown(wait=False)
    return await asyncio.wrap_future(done)


class Ticket:
    """One request's replies. The engine's thread writes them, and the request's task reads."""

    def __init__(self, count: int, streams: bool) -> None:
        self.count = count
        self.jobs: list[Generation] = []
        self.abandoned = False
        self._streams = streams
        self._seen = 0
        self._changed = asyncio.Event()
        self._event_loop = asyncio.get_running_loop()

    @property
    def finished(self) -> bool:
        return all(job.finished for job in self.jobs)

    async def changes(self) -> AsyncIterator[None]:
        """Yields when there is more to read or all has been quiet, and a last time when all replies have ended."""
        while True:
            self._changed.clear()
            finished = self.finished
            yield
            if finished:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(QUIET_SECONDS):
                    await self._changed.wait()

    async def finish(self) -> None:
        async for _ in self.changes():
            pass

    def notify(self, finished: bool) -> None:
        written = sum(len(job.progress) + len(job.written) + job.finished for job in self.jobs)
        if finished or (self._streams and written != self._seen):
            self._seen = written
            with suppress(RuntimeError):  # the server has stopped
                self._event_loop.call_soon_threadsafe(self._changed.set)


class Engine:
    def __init__(self, model: Model, waiting: int) -> None:
        model.backend.turns.limit(_SLICE_SECONDS)
        self._wanted = model.backend.turns.wanted
        self._capacity = model.backend.parallel + waiting
        self._arrivals: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._tickets: set[Ticket] = set()
        with ThreadPoolExecutor(1) as passing:  # see `in_own_thread`
            self._loop = passing.submit(lambda: model.backend.loop).result()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def replies(self) -> int:
        """Being written or waiting."""
        return sum(ticket.count for ticket in self._tickets)

    @property
    def writing(self) -> int:
        return sum(bool(job.progress) and not job.finished for ticket in self._tickets for job in ticket.jobs)

    async def start(self, build: Build, count: int, streams: bool) -> Ticket:
        """The caller must `release` the ticket."""
        if count > self._capacity:
            raise Refusal(400, f"This server takes {self._capacity} replies at once, so it cannot give {count}.", "n")
        if self.replies + count > self._capacity:
            raise Refusal(429, f"The server is busy with {self.replies} replies. Try again shortly.", code="queue_full")
        ticket = Ticket(count, streams)
        self._tickets.add(ticket)
        building = asyncio.ensure_future(in_own_thread(build))  # a contrast reads the whole prompt twice
        try:
            ticket.jobs = await asyncio.shield(building)
        except BaseException:
            # Not before its work ends, or clients that leave could pile it up.
            building.add_done_callback(lambda built: self._drop(ticket, built))
            raise
        self._arrivals.put(ticket)
        if len(self._tickets) > 1:
            self._wanted.set()
        return ticket

    def release(self, ticket: Ticket) -> None:
        ticket.abandoned = True
        if not ticket.finished:
            self._wanted.set()
        self._tickets.discard(ticket)

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _drop(self, ticket: Ticket, built: asyncio.Future[list[Generation]]) -> None:
        self.release(ticket)
        if not built.cancelled():
            built.exception()  # so that asyncio does not log it as unheard

    def _run(self) -> None:
        running: list[Ticket] = []
        while True:
            arrived: list[Generation] = []
            self._wanted.clear()
            while not running or not self._arrivals.empty():
                if (arrival := self._arrivals.get()) is None:
                    return
                running.append(arrival)
                arrived += arrival.jobs
            try:
                if arrived:
                    self._loop.add(arrived)
                self._loop.step()
            except Exception as fault:  # this thread must outlive any one request
                for job in (job for ticket in running for job in ticket.jobs):
                    job.fail(fault)
            running = [ticket for ticket in running if self._goes_on(ticket)]

    def _goes_on(self, ticket: Ticket) -> bool:
        for job in ticket.jobs if ticket.abandoned else ():
            job.finished = True
        finished = ticket.finished
        ticket.notify(finished)
        return not finished
