"""Iterators over a generation's pieces."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Self

from tokenloom.engine.engine import Engine
from tokenloom.pipeline.awaiting import until
from tokenloom.pipeline.generation import Generation
from tokenloom.results import Piece


class _Reader:
    def __init__(self, engine: Engine, job: Generation) -> None:
        self._engine = engine
        self._job = job
        self._closed = False
        engine.submit([job])

    def close(self) -> None:
        """Stops the generation and frees its cache. Dropping the stream does the same. Safe from any thread."""
        self._closed = True
        if not self._job.done:
            self._engine.cancel([self._job])

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ready(self) -> bool:
        return self._closed or self._job.done or bool(self._job.pieces)

    def _take(self) -> Piece | None:
        """Returns the next piece. When none is left, raises the job's error or returns None."""
        if self._closed:
            return None
        if self._job.pieces:
            return self._job.pieces.popleft()
        if self._job.error:
            raise self._job.error
        return None


class Stream(_Reader, Iterator[Piece]):
    """The pieces of one generation, computed as they are read. Get one from `Model.stream`."""

    def __next__(self) -> Piece:
        try:
            self._engine.wait(self._ready, (self._job,))
            piece = self._take()
        except BaseException:
            self.close()
            raise
        if piece is None:
            raise StopIteration
        return piece


class AsyncStream(_Reader, AsyncIterator[Piece], AbstractAsyncContextManager["AsyncStream"]):
    """A stream for asyncio. Steps run on another thread, and cancelling a read closes the stream."""

    async def __anext__(self) -> Piece:
        try:
            await until(self._engine, self._ready, (self._job,))
            piece = self._take()
        except BaseException:
            self.close()
            raise
        if piece is None:
            raise StopAsyncIteration
        return piece

    async def aclose(self) -> None:
        self.close()

    async def __aexit__(self, *exception: object) -> None:
        self.close()
