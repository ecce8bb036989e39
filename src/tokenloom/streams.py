"""Iterators over a generation's pieces."""

import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import Self

from tokenloom.engine.engine import Engine
from tokenloom.engine.generation import GenerationJob
from tokenloom.results import Piece


async def until(engine: Engine, ready: Callable[[], bool]) -> None:
    """Returns once `ready()`, which is asked after every step. Another thread runs the steps."""
    import asyncio

    loop, woken = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(woken.set)

    engine.watch(ready, wake)
    await woken.wait()


class _Reader:
    def __init__(self, engine: Engine, job: GenerationJob) -> None:
        self._engine = engine
        self._job = job
        self._closed = False

    def close(self) -> None:
        """Stops the generation and frees its cache. Dropping the stream does the same. Safe from any thread."""
        self._closed = True
        if not self._job.done:
            self._engine.cancel([self._job])

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _ready(self) -> bool:
        return self._closed or self._job.done or bool(self._job.pieces)

    def _take(self) -> Piece | None:
        """Once ready: the next piece, then any error, then None."""
        if self._closed:
            return None
        if self._job.pieces:
            return self._job.pieces.popleft()
        if self._job.error:
            raise self._job.error
        return None


class Stream(_Reader):
    """The pieces of one generation, computed as they are read. Get one from `Model.stream`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        try:
            self._engine.wait(self._ready)
            piece = self._take()
        except BaseException:
            self.close()
            raise
        if piece is None:
            raise StopIteration
        return piece


class AsyncStream(_Reader):
    """The same for asyncio. Steps run on another thread, and cancelling a read closes the stream."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Piece:
        try:
            await until(self._engine, self._ready)
            piece = self._take()
        except BaseException:
            self.close()
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
