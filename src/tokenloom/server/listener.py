"""Opens the listening socket and runs uvicorn on it, with timeouts for stalled clients and a graceful shutdown."""

import asyncio
import errno
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import ClassVar

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from tokenloom.errors import ArgumentError
from tokenloom.model import Model
from tokenloom.server.app import create_app
from tokenloom.server.config import ServerConfig

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients' pools keep a connection, so that none is closed just as it is reused


def listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # a TypeError is a name that cannot be encoded
        code = getattr(error, "errno", None) or 0
        if code == errno.EADDRINUSE:
            raise ArgumentError(f"Port {config.port} is in use. Choose another with --port, or 0 for any") from None
        reason = os.strerror(code) if code > 0 else "no such host"
        raise ArgumentError(
            f"Cannot listen on {config.host}:{config.port}: {reason}. Check --host and --port"
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """Drops a client that stops reading, or sends without getting to a request. To the app, it has hung up."""

    client_timeout: ClassVar[float]
    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reading = self.loop.call_later(self.client_timeout, transport.close)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            self._reading = self._reading or self.loop.call_later(self.client_timeout, self.transport.close)
        elif self._reading:
            self._reading.cancel()
            self._reading = None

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
        for timer in (self._reading, self._writing):
            if timer:
                timer.cancel()
        super().connection_lost(exc)


def run(model: Model, name: str, config: ServerConfig, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Serves until SIGTERM or Ctrl-C, and then lets open requests finish."""

    class Connection(_Connection):
        client_timeout = config.client_timeout

    settings = uvicorn.Config(
        create_app(model, name, config),
        http=Connection,
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=config.drain_timeout,  # type: ignore[arg-type]
    )
    server = uvicorn.Server(settings)
    # uvicorn raises the signal again when it has drained, and the default handler would make that a failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    # Each step takes the GIL back from whatever is reading a request, and a full collection stops them all.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    announce()
    server.run([listener])
