"""Markdown as it streams onto an emulated screen."""

import contextlib
import io
import os
import re
from unittest import mock

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom.cli.chat import live

WIDTH = 30
DOCUMENT = """\
# Title

Some **bold** and `code`, in a line that has to wrap.
Next line

9. nine
10. ten
    - inner

> quoted

```python
def f():

    return 1
```
| a | b |
|---|--:|
| x | 100 |

See [it](http://a.b).
"""
RENDERED = """\
Title

Some bold and code, in a line
that has to wrap.
Next line

9. nine
10. ten
    • inner

▌ quoted

  def f():

      return 1

a     b
───────
x   100

See it (http://a.b)."""


class _Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def draw(pieces, rows=50):
    """The cells of the scrollback and screen, after a frame for every piece."""
    variables = {"TERM": "xterm", "COLUMNS": str(WIDTH), "LINES": str(rows)}
    with mock.patch.dict(os.environ, variables, clear=True), contextlib.redirect_stdout(_Terminal()) as out:
        view = live.MarkdownView()
        for piece in pieces:
            view._next_frame = 0
            view.add(piece, ())
        view.finish()
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", re.sub(r"\x1b\[[\d;]*[mAJ]", "", out.getvalue()))
    screen = pyte.HistoryScreen(WIDTH, rows, history=10_000)
    pyte.Stream(screen).feed(out.getvalue().replace("\n", "\r\n"))
    return [*screen.history.top, *(screen.buffer[y] for y in range(rows))]


def text(cells):
    return "\n".join("".join(row[x].data for x in range(WIDTH)).rstrip() for row in cells).rstrip()


@pytest.mark.parametrize("rows", [50, 7])
@pytest.mark.parametrize("size", [1, 5, 1000])
def test_a_document_looks_the_same_however_it_arrives(size, rows):
    cells = draw([DOCUMENT[at : at + size] for at in range(0, len(DOCUMENT), size)], rows)
    assert text(cells) == RENDERED
    assert (cells[0][0].bold, cells[2][0].bold, cells[2][5].bold, cells[2][14].fg) == (True, False, True, "cyan")
    assert cells[12][2].fg != "default"


@pytest.mark.parametrize(
    "source",
    [
        "List<int> <think>",
        "2*3*4",
        "x**2 + (y)**2",
        "call __init__ on a_b_c",
        r"C:\* and \(x\)",
        "[bold]a[/bold] :smile:",
        "&#27;[2J &amp;",
    ],
)
def test_text_that_is_not_markup_stays(source):
    assert text(draw(source)) == source


def test_control_characters_are_spelled_out():
    assert text(draw("\x1b[2J\x9b\x07")) == r"\x1b[2J\x9b\x07"


@pytest.mark.parametrize("opener", ["> ", "- ", "*", "["])
def test_deep_nesting_loses_nothing(opener):
    assert "deep" in text(draw([opener * 2000 + "deep"])).replace("\n", "")


MARKUP = [" ", "\n", "\n\n", "\r\n", "\r", "\t", "    ", "# ", "- ", "1. ", "> ", "**", "_", "`", "\n```\n", "\n---\n"]
MARKUP += ["|", "\n|-|-|\n", "[", "](a)", "\x1b", "茶"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*MARKUP, *"QQQQQQQQ"]), max_size=25))
def test_streaming_ends_as_drawing_at_once_does_and_keeps_every_word(pieces):
    shown = text(draw(pieces))
    assert shown == text(draw(["".join(pieces)]))
    assert shown.count("Q") == pieces.count("Q")


@pytest.mark.parametrize(
    "source",
    ["```a Q\nb\n```", "```Q```x\n", "```print(Q)\n```", "a|b\n-|-\nc|d|Q", '[a](b "Q")', "[Q]: a", "![Q](a)"],
)
def test_words_that_markdown_would_hide(source):
    assert "Q" in text(draw([source]))
