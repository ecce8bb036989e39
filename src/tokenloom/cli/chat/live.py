"""Drawing Markdown while it streams."""

import sys
import time
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tokenloom.cli.chat.markdown import MarkdownLayout, last_block
from tokenloom.cli.views import TextView
from tokenloom.results import Token
from tokenloom.system.terminal import printable

FRAME_SECONDS = 0.04
DRAWING_SHARE = 0.05  # frames are spaced out so that drawing takes no more of the time than this


class MarkdownView(TextView):
    """Shows a reply as Markdown. Finished blocks are written once, and the last one's changed lines are redrawn.

    The cursor cannot reach lines that have scrolled away. Should one of those change, the block is written again from
    there, so text may repeat but is never lost. A table changes with every row, so until it is finished only as much of
    its end is shown as can be redrawn.
    """

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(file=sys.stdout, force_terminal=True, markup=False, emoji=False, highlight=False)
        self._source = ""  # from the start of the last block
        self._gone: list[str] = []  # its lines that have scrolled away
        self._shown: list[Text] = []  # and the rest, just above the cursor
        self._follows = False  # whether a block came before it
        self._next_frame = 0.0

    def add(self, text: str, tokens: Sequence[Token]) -> None:
        self._source += text
        self._tokens += tokens
        started = time.perf_counter()
        if started < self._next_frame:
            return
        if start := last_block(printable(self._source, sys.stdout)):
            *finished, self._source = self._source.split("\n", start)
            self._draw("\n".join(finished) + "\n", finished=True)
        self._draw(self._source, finished=False)
        self._next_frame = started + min(max(FRAME_SECONDS, (time.perf_counter() - started) / DRAWING_SHARE), 0.5)

    def finish(self) -> None:
        self._draw(self._source, finished=True)
        self._list_tokens()

    def _draw(self, source: str, *, finished: bool) -> None:
        width, height = self._console.size
        reach = max(1, height - 2)
        layout = MarkdownLayout(printable(source, sys.stdout), self._console, max(2, width - 1))
        lines = [Text(), *layout.lines] if self._follows and layout.lines else layout.lines

        del self._gone[_common(self._gone, [line.plain.rstrip() for line in lines]) :]
        lines = lines[len(self._gone) :]
        if layout.has_table and not finished:
            lines = lines[-reach:]
        same = _common(self._shown, lines)
        with self._console.capture() as capture:
            for line in lines[same:]:
                self._console.print(line, soft_wrap=True)
        stale = len(self._shown) - same
        sys.stdout.write((f"\x1b[{stale}A\x1b[J" if stale else "") + capture.get())
        sys.stdout.flush()

        if finished:
            self._gone, self._shown = [], []
            self._follows |= bool(layout.lines)
        else:
            self._gone += [line.plain.rstrip() for line in lines[:-reach]]
            self._shown = lines[-reach:]


def _common(old: Sequence[object], new: Sequence[object]) -> int:
    """Returns the length of the common prefix."""
    return next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
