"""Ctrl-C, requests to stop, and forks."""

import contextlib
import os
import queue
import signal
import sys
from collections.abc import Callable

if sys.platform == "win32":
    STOP_SIGNALS = signal.SIGTERM, signal.SIGBREAK
else:
    STOP_SIGNALS = (signal.SIGTERM,)
_WAIT_SECONDS = 0.1 if sys.platform == "win32" else None  # there, Ctrl-C does not interrupt a wait for a lock


def wait_for(wakeup: "queue.SimpleQueue[None]") -> None:
    """Takes an item from the queue, in a way that Ctrl-C interrupts."""
    while True:
        with contextlib.suppress(queue.Empty):
            return wakeup.get(timeout=_WAIT_SECONDS)


def after_fork(reset: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=reset)
