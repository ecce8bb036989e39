"""Ways to show a reply while it streams."""

import math
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenloom.system.terminal import DIM, GREEN, MAGENTA, RED, YELLOW, printable, takes_colour, write

if TYPE_CHECKING:  # its dataclasses would add a tenth to the time of --help
    from tokenloom.results import Completion, Piece, Token

# The least probability for each colour.
_BANDS = [(0.7, GREEN, "70% or more"), (0.3, YELLOW, "30-70%"), (0.1, MAGENTA, "10-30%"), (0.0, RED, "under 10%")]
_TOKEN_COLUMNS = 14
CANDIDATES = 3  # listed for each token, unless `logprobs` is set


class ReasoningView:
    """Streams split-off reasoning to stderr. Any that follows the answer's start is held until `close`."""

    def __init__(self) -> None:
        self._open = self._answering = False
        self._late = ""

    def add(self, piece: "Piece") -> None:
        if self._answering:
            self._late += piece.reasoning
        else:
            self._show(piece.reasoning)
        if piece.text or piece.completion:
            self._answering = True
            self._end()

    def close(self) -> None:
        self._show(self._late)
        self._end()

    def _show(self, text: str) -> None:
        if text:
            write("Thinking: " + text if sys.stderr.isatty() and not self._open else text, sys.stderr, DIM)
            self._open = True

    def _end(self) -> None:
        if self._open:
            write("\n\n" if sys.stderr.isatty() else "\n", sys.stderr)
        self._open = False


class TextView:
    """Shows a reply's text as it is, then a line for each token that has a probability."""

    def __init__(self) -> None:
        self._tokens: list[Token] = []

    def add(self, text: str, tokens: Sequence["Token"]) -> None:
        self._tokens += tokens
        write(text)

    def finish(self) -> None:
        """Shows whatever is still held, and leaves the cursor on a new line."""
        write("\n")
        self._list_tokens()

    def _list_tokens(self) -> None:
        def show(token: "Token") -> str:
            return f"{token.text!r} {math.exp(token.logprob):.4f}"

        if tokens := self._tokens:
            write("\n" + "".join(f"{show(t):<24}  {', '.join(map(show, t.top))}".rstrip() + "\n" for t in tokens))


class ProbabilityView(TextView):
    """Shows a reply coloured by probability, then each token's candidates. The colours only repeat the numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[Token] = []  # those whose text the stream has not yet let go

    def add(self, text: str, tokens: Sequence["Token"]) -> None:
        self._tokens += tokens
        self._held += tokens
        while self._held and text.startswith(self._held[0].text):
            token = self._held.pop(0)
            write(token.text, colour=_colour(token))
            text = text[len(token.text) :]
        if text:  # a character made of several tokens is as unlikely as its least likely one
            write(text, colour=_colour(min(self._held or self._tokens[-1:], key=lambda token: token.logprob)))
            self._held.clear()

    def finish(self) -> None:
        write("\n")
        if not self._tokens:
            return
        write("\n")
        if takes_colour(sys.stdout):
            write("Probability:")
            for _, colour, label in _BANDS:
                write(f"  {label}", colour=colour)
            write("\n")
        candidates = "  Likeliest before and after the sampler" if self._tokens[0].top else ""
        write(f"{'Token':<{_TOKEN_COLUMNS}} {'Model':>6}{candidates}\n")
        for token in self._tokens:
            _write_row(token)


def describe_speed(completion: "Completion", *, cached: bool = False) -> str:
    usage, timings = completion.usage, completion.timings
    reused = f" ({usage.cached_tokens} cached)" if cached else ""
    prefill = f" at {timings.prefill_rate:.0f}/s" if timings.prefill_rate else ""
    decode = f" at {timings.decode_rate:.1f}/s" if timings.decode_rate else ""
    return f"{usage.prompt_tokens} prompt tokens{reused}{prefill}, {usage.completion_tokens} new{decode}"


def _colour(token: "Token") -> str:
    return next(colour for least, colour, _ in _BANDS if math.exp(token.logprob) >= least)


def _percent(token: "Token") -> str:
    share = math.exp(token.logprob)
    return "<0.1%" if share < 0.001 else f"{share:.1%}"


def _name(token: "Token") -> str:
    """Quotes a token's text, or its bytes if it is part of a character."""
    return printable(repr(token.text if token.text.encode() == token.bytes else token.bytes), sys.stdout)


def _write_row(token: "Token") -> None:
    from rich.cells import cell_len

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    margin = " " * (_TOKEN_COLUMNS + 7)
    name = _name(token)
    head = f"{name}{' ' * (_TOKEN_COLUMNS - cell_len(name))} {_percent(token):>6}"
    lines: list[str] = []
    for label, candidates in (("before", token.top), ("after", token.sampled_from)):
        for index, candidate in enumerate(candidates):
            entry = f"  {_name(candidate)} {_percent(candidate)}"
            if not index or max(cell_len(head), len(margin)) + cell_len(lines[-1] + entry) > width:
                lines.append(f"  {'' if index else label:<6}")
            lines[-1] += entry
    write(head, colour=_colour(token))
    write(f"\n{margin}".join(lines) + "\n")
