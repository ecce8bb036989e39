"""The native sampler on its own, for logits that have left the back end. It gives the same bits as in a step."""

from array import array
from typing import Any, TypeAlias

from tokenloom.backends import Choice, Sampling, Work
from tokenloom.backends.cpu import sampling
from tokenloom.backends.cpu.runtime import Runtime, choose_isa

Row: TypeAlias = "memoryview[Any]"  # of float32


class RowSampler:
    """Each call is about the token that follows `tokens`. Only one thread at a time may call it."""

    def __init__(self, vocab_size: int) -> None:
        self._row = memoryview(bytearray(4 * vocab_size)).cast("f")
        self._program = Runtime(1, choose_isa()).program()
        self._program.add("sample", {"in": {"data": self._row, "width": vocab_size, "wanted_only": True}})

    def score(self, logits: Row, token: int, top: int | None) -> Choice:
        """Returns a token's log-probability, and the `top` likeliest."""
        return self._run(logits, Work(array("i", [0, token]), array("i"), 0, 1, 1, top=top))

    def adjust(self, logits: Row, tokens: "array[int]", rules: Sampling, allowed: bytes | None, adjusted: Row) -> None:
        """Fills `adjusted` with the logits after the mask, the bias and the penalties."""
        self._run(logits, _last_row(tokens, rules, None, allowed), adjusted=adjusted)

    def draw(self, logits: Row, tokens: "array[int]", rules: Sampling, top: int | None) -> Choice:
        return self._run(logits, _last_row(tokens, rules, top, None))

    def _run(self, logits: Row, work: Work, **more: Any) -> Choice:
        self._row[:] = logits
        fields = sampling.request(work, len(self._row))
        place = {
            "tokens": work.tokens,
            "pages": work.tokens,
            "start": work.start,
            "count": 1,
            "wanted": 1,
        }  # no page is read
        self._program.run({"sequences": [place | fields | more]})
        if (outcome := sampling.read_answers(1, fields)).error:
            raise outcome.error
        return outcome.choices[0]


def _last_row(tokens: "array[int]", rules: Sampling, top: int | None, allowed: bytes | None) -> Work:
    return Work(tokens, array("i"), len(tokens) - 1, 1, 1, rules, top, allowed=allowed)
