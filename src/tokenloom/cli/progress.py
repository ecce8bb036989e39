"""Progress on stderr: a bar on a terminal, and an occasional line elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from tokenloom.system.terminal import note, takes_escapes

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 15


class ProgressReporter(ExitStack):
    """A `progress(task, done, total)` callback, for use in a `with` block. With a `unit`, the rate is shown too.

    Time left is reckoned from a task's first call, so report a task as it starts, and keep its name the same.
    """

    def __init__(self, unit: str = "") -> None:
        super().__init__()
        self._unit = unit
        self._terminal = takes_escapes(sys.stderr)
        self._draw: Callable[..., None] | None = None
        self._task: str | None = None
        self._started = self._shown = time.monotonic()
        self._done_at_start = self._done = 0

    def __call__(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if is_new := task != self._task or done < self._done:
            self._task, self._started, self._done_at_start = task, now, done
        self._done = done
        pause = _LINE_SECONDS if not self._terminal else 0 if is_new or done >= total else _REDRAW_SECONDS
        if now - self._shown < pause:
            return
        self._shown, status = now, f"{done:,}/{total:,}"
        if self._done_at_start < done < total and now > self._started:
            rate = (done - self._done_at_start) / (now - self._started)
            status += f", {format_rate(rate)} {self._unit}/s" if self._unit else ""
            status += f", {format_duration((total - done) / rate)} left"
        if self._terminal:
            self._draw = self._draw or self.enter_context(_bar())
            self._draw(description=task, completed=done, total=total, status=status, refresh=True)
        else:
            note(f"{task}: {status}")


@contextmanager
def _bar() -> Iterator[Callable[..., None]]:
    """Yields a function that redraws a bar. Meanwhile, whatever else goes to stderr is shown above it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)
    columns = "{task.description}", BarColumn(24), "{task.fields[status]}"
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        console.show_cursor()  # or a kill would leave it hidden
        yield partial(bar.update, bar.add_task("", status=""))


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
