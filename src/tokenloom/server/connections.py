"""Keeps stalled and idle clients from using up the server."""

import asyncio
import contextlib
import socket
import sys
from collections import OrderedDict
from typing import ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

# The kernel would take megabytes, and a slow reader's progress would not show until it had read a third of them.
_UNSENT_BYTES = 2**14


class Connection(H11Protocol):
    """Drops a client that stops reading, or sends without getting to a request. To the app, it has hung up.

    When connections would use up the process's files, the longest idle makes way for a new one.
    """

    client_timeout: ClassVar[float]
    most: ClassVar[int]  # connections
    idle: ClassVar["OrderedDict[Connection, None]"]  # those with no request open, the longest idle first
    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        own = transport.get_extra_info("socket")
        own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            with contextlib.suppress(OSError):  # an emulator may not have it
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        self._reading = self.loop.call_later(self.client_timeout, transport.close)
        self.idle[self] = None
        if len(self.connections) > self.most:
            self.idle.popitem(last=False)[0].transport.abort()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            self._reading = self._reading or self.loop.call_later(self.client_timeout, self.transport.close)
        elif self._reading:
            self._reading.cancel()
            self._reading = None

    def on_response_complete(self) -> None:
        if not (self.transport.is_closing() or self.transport.get_write_buffer_size()):
            self.idle[self] = None
        super().on_response_complete()

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle and not self.cycle.response_complete:  # a request may have been waiting behind the last
            self.idle.pop(self, None)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_progress(sys.maxsize)

    def _expect_progress(self, unsent_before: int) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._writing = self.loop.call_later(self.client_timeout, self._expect_progress, unsent)
        else:
            self.transport.abort()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        self.idle.pop(self, None)
        for timer in (self._reading, self._writing):
            if timer:
                timer.cancel()
        super().connection_lost(exc)
