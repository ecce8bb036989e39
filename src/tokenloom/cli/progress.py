"""Progress on stderr: a bar on a terminal, and an occasional line elsewhere."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenloom.system.terminal import note, printable, takes_escapes

_REDRAW_SECONDS = 0.1
_LINE_SECONDS = 15
_BAR_CELLS = 24


@contextmanager
def show_progress(unit: str = "") -> Iterator[Callable[[str, int, int], None]]:
    """Yields `progress(task, done, total)`.

    Time left is reckoned from a task's first call, so report a task as it starts, and keep its name the same.
    With a `unit`, the rate is shown too.
    """
    display = _Display(takes_escapes(sys.stderr), unit)
    try:
        yield display.update
    finally:
        display.erase()


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


class _Display:
    def __init__(self, terminal: bool, unit: str) -> None:
        self._unit = unit
        self._terminal = terminal
        self._task: str | None = None
        self._started = self._shown = time.monotonic()
        self._done_at_start = self._done = 0

    def update(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if fresh := task != self._task or done < self._done:
            self._task, self._started, self._done_at_start = task, now, done
        self._done = done
        if self._terminal and (fresh or done >= total or now - self._shown >= _REDRAW_SECONDS):
            self._draw(task, done / total if total > 0 else 1, self._status(done, total, now))
            self._shown = now
        elif not self._terminal and now - self._shown >= _LINE_SECONDS:
            note(f"{task}: {self._status(done, total, now)}")
            self._shown = now

    def erase(self) -> None:
        if self._terminal and self._task is not None:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()

    def _status(self, done: int, total: int, now: float) -> str:
        status = f"{done:,}/{total:,}"
        if self._done_at_start < done < total:
            left = (now - self._started) * (total - done) / (done - self._done_at_start)
            if self._unit and now > self._started:
                status += f", {format_rate((done - self._done_at_start) / (now - self._started))} {self._unit}/s"
            status += f", {format_duration(left)} left"
        return status

    def _draw(self, task: str, fraction: float, status: str) -> None:
        """The cursor goes back to the margin, so that a warning is written over the bar and not after it."""
        width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        cells = min(_BAR_CELLS, width - len(task) - len(status) - 4)
        bar = f" [{'#' * round(cells * min(fraction, 1)):-<{cells}}]" if cells >= 5 else ""
        sys.stderr.write(f"\r{printable(f'{task}{bar} {status}', sys.stderr)[:width]}\x1b[K\r")
        sys.stderr.flush()
