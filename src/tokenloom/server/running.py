"""Runs a request's jobs, and hands their pieces to the event loop."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tokenloom.engine.engine import Engine
from tokenloom.engine.generation import MAX_UNREAD, GenerationJob
from tokenloom.engine.job import Job
from tokenloom.results import Piece
from tokenloom.streams import until

# Waking the event loop takes a core from the compute threads. So pieces that come faster than this go out together,
# and those of all requests at the same moment.
TICK_SECONDS = 0.025


@contextmanager
def submitted(engine: Engine, jobs: Sequence[Job]) -> Iterator[None]:
    try:
        engine.submit(jobs)
        yield
    finally:
        engine.cancel(jobs)


async def finish(engine: Engine, jobs: Sequence[Job]) -> None:
    with submitted(engine, jobs):
        await until(engine, lambda: all(job.done for job in jobs))
    for job in jobs:
        if job.error:
            raise job.error


class PieceReader:
    """The first pieces and the last are read at once."""

    def __init__(self, engine: Engine, jobs: Sequence[GenerationJob]) -> None:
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
        """New pieces, each with its job's index. A job's error comes after its pieces."""
        await until(self._engine, self._ready)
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
