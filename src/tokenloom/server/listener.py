"""Opens the listening socket and runs uvicorn on it, with a graceful shutdown."""

import asyncio
import errno
import gc
import signal
import socket
import sys
from collections import OrderedDict
from collections.abc import Callable

import uvicorn

from tokenloom.errors import ArgumentError
from tokenloom.server.app import create_app
from tokenloom.server.config import ServerConfig
from tokenloom.server.connections import Connection
from tokenloom.server.models import ServedModels
from tokenloom.system.limits import raise_file_limit
from tokenloom.system.signals import STOP_SIGNALS

_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 8  # idle connections are closed a few turns of the event loop after new ones take their files
_KEEP_ALIVE_SECONDS = 75  # longer than clients' pools keep a connection, so that none is closed just as it is reused


class _Listener(socket.socket):
    def listen(self, backlog: int = 0, /) -> None:
        """asyncio takes one number for the queue's length and for how many it accepts at once."""
        super().listen(_BACKLOG)


def listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        plain = socket.create_server((config.host, config.port), family=family, backlog=_BACKLOG)
        return _Listener(fileno=plain.detach())
    except (OSError, TypeError) as error:  # a TypeError is a name that cannot be encoded
        code = getattr(error, "errno", None) or 0
        if code == errno.EADDRINUSE:
            raise ArgumentError(f"Port {config.port} is in use. Choose another with --port, or 0 for any") from None
        reason = str(error).partition("] ")[2].partition(" (while")[0] if code > 0 else "no such host"
        raise ArgumentError(
            f"Cannot listen on {config.host}:{config.port}: {reason}. Check --host and --port"
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(models: ServedModels, config: ServerConfig, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Serves until SIGTERM or Ctrl-C, and then lets open requests finish."""

    class OwnConnection(Connection):
        client_timeout = config.client_timeout
        most = raise_file_limit() * 3 // 4  # the rest are for models, and for connections on their way out
        idle = OrderedDict()  # noqa: RUF012

    settings = uvicorn.Config(
        create_app(models, config),
        http=OwnConnection,
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_ACCEPTED_AT_ONCE,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=config.drain_timeout,  # type: ignore[arg-type]
    )
    server = uvicorn.Server(settings)
    # uvicorn raises the signal again when it has drained, and the default handler would make that a failure.
    for each in STOP_SIGNALS:
        signal.signal(each, server.handle_exit)
    # Each step takes the GIL back from whatever is reading a request, and a full collection stops them all.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    announce()
    # The usual loop of Windows closes the listener for good when a client hangs up as it is accepted.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(server.serve([listener]))
