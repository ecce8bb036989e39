"""Waits for jobs from an event loop, and reads their pieces."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

from tokenloom.engine.engine import Engine
from tokenloom.engine.generation import MAX_UNREAD
from tokenloom.engine.job import Job
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.pipeline import Pipeline
from tokenloom.results import Piece

if TYPE_CHECKING:
    import asyncio

# Waking the event loop takes a core from the compute threads. So pieces that come faster than this go out together,
# and those of all requests at the same moment.
TICK_SECONDS = 0.025


async def until(engine: Engine, ready: Callable[[], bool], jobs: Collection[Job]) -> None:
    """Like `Engine.wait`, but another thread runs the steps."""
    import asyncio

    woken = asyncio.get_running_loop().create_future()
    engine.watch(ready, partial(_wake, woken), jobs)
    await woken


def _wake(woken: "asyncio.Future[None]") -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        woken.get_loop().call_soon_threadsafe(_settle, woken)


def _settle(woken: "asyncio.Future[None]") -> None:
    if not woken.done():  # it may have been cancelled, or woken twice
        woken.set_result(None)


async def finish(pipeline: Pipeline, jobs: Sequence[Job]) -> None:
    """Runs the jobs to their end, and then raises the first one's error, if any failed."""
    with pipeline.running(jobs):
        await until(pipeline.engine, lambda: all(job.done for job in jobs), jobs)
    for job in jobs:
        if job.error:
            raise job.error


class PieceReader:
    """Reads the pieces of several jobs, a tick's worth at a time. The first and the last are read at once."""

    def __init__(self, engine: Engine, jobs: Sequence[Generation]) -> None:
        self._engine = engine
        self.unfinished = dict(enumerate(jobs))
        self._due = 0.0

    def _ready(self) -> bool:
        enough = 1 if time.monotonic() >= self._due else MAX_UNREAD // 2
        for job in self.unfinished.values():  # noqa: SIM110 (it runs after every step)
            if job.done or len(job.pieces) >= enough:
                return True
        return False

    async def read(self) -> list[tuple[int, Piece]]:
        """Waits for new pieces, and returns each with its job's index. A job's error comes after its pieces."""
        jobs = list(self.unfinished.values())
        await until(self._engine, self._ready, jobs)
        self._due = (time.monotonic() // TICK_SECONDS + 1) * TICK_SECONDS
        pieces: list[tuple[int, Piece]] = []
        for index, job in list(self.unfinished.items()):
            done = job.done
            pieces += [(index, job.pieces.popleft()) for _ in range(len(job.pieces))]
            if done and not job.error:
                del self.unfinished[index]
            elif job.error and not pieces:
                raise job.error
        return pieces
