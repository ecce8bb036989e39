"""What the engine asks of a back end. A back end runs the model, owns the cache's tensors and samples."""

import sys
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from tokenloom.errors import GenerationError


@dataclass(frozen=True, eq=False)
class Sampling:
    """How to draw a token. The order is bias, penalties, temperature, top-k, top-p, min-p."""

    seed: int
    prompt_tokens: int = 0  # the presence and frequency penalties count only what follows these
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    # Back ends keep their own forms of it here. A weak mapping's callback could swallow Ctrl-C.
    prepared: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)


class InsetRows(NamedTuple):
    """Float32 rows for the tokens from `start` on: those in place of their embeddings, then any to add at ports."""

    start: int
    tokens: int
    read: Callable[[], Sequence[memoryview]]  # it may run a vision tower


@dataclass(slots=True)
class Extras:
    """What a step needs for pictures, encoders and hidden states."""

    blocks: "array[int] | None" = None  # the start and end of each run of tokens that may see one another
    insets: Sequence[InsetRows] = ()
    positions: "array[int] | None" = None  # for M-RoPE: each new token's place in time, its row and its column
    second_segment: int | None = None  # where a pair's second text starts
    pooled_from: int | None = None
    tap: int | None = None  # the port whose hidden states it wants
    tapped: memoryview | None = None  # takes those of the wanted rows


@dataclass(slots=True)
class Work:
    """One sequence's part in a step: `count` tokens from position `start`, with results for the last `wanted`.

    A wanted row gives its logits if `raw`, and otherwise a Choice: a sampled token if there is a `sampling`, or else
    the next one in `tokens`. Log-probabilities are computed if `top` is set. The last `drafted` tokens are speculative,
    and a back end computes them like any others.
    """

    tokens: "array[int]"  # from position 0
    pages: "array[int]"
    start: int
    count: int
    wanted: int
    sampling: Sampling | None = None
    top: int | None = None
    raw: bool = False
    drafted: int = 0
    allowed: bytes | None = None  # for each wanted row, equally many 32-bit words: a bit for each token to allow
    # A bit for each token, as in a row of `allowed`. A back end may leave out the others' logits: for drafters.
    shortlist: bytes | bytearray | None = None
    hidden: bytes | None = None  # for a drafting head: the float32 hidden state before the first token
    # Windowed layers have pages of their own. These go by position too, but those that no query sees mean nothing.
    window_pages: "array[int] | None" = None
    # Recurrent layers start from one state, or from zeros at position 0, and leave another as it is after `state_after`
    # of the step's tokens (1 to `count`). The two differ, so a step can be run again.
    state_from: int = 0
    state_to: int = 0
    state_after: int = 0
    replayed: int = 0  # the first so many tokens were in an earlier step too. Back ends need not care
    adapter: int | None = None  # its place among the model's named LoRA adapters
    extras: Extras | None = None


@dataclass(slots=True)
class Choice:
    """A token, with the likeliest of the model's own distribution and of the one that it was sampled from."""

    id: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()
    sampled_from: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Outcome:
    """The results for one Work's wanted rows. `logits` is their float32 bytes, valid until the next step.

    With an `error`, `choices` are those of the rows before the one that failed.
    """

    choices: Sequence[Choice] = ()
    logits: memoryview | None = None
    error: Exception | None = None
    hidden: bytes | None = None  # the rows' final hidden states in float32, if the back end was built to give them


def not_finite() -> GenerationError:
    return GenerationError(
        "The model produced NaN or infinite logits. "
        "Its weights may be damaged, or may overflow: try <opt:precision='exact'>",
        code="not_finite",
    )


def all_banned() -> GenerationError:
    return GenerationError(
        "<opt:logit_bias>, <opt:min_tokens>, <opt:bad_words_ids>, <opt:no_repeat_ngram_size> and any grammar "
        "together rule out every token",
        code="no_token_allowed",
    )


@dataclass(frozen=True)
class Limits:
    """How much one step can take, and how large the cache is."""

    step_tokens: int
    step_rows: int  # of logits
    pages: int
    page_tokens: int
    drafting_sequences: int = sys.maxsize  # a step with more takes no drafts
    window: int = 0  # the widest of any windowed layer
    window_pages: int = 0
    states: int = 0  # of the recurrent layers
    longest_block: int = 0  # of tokens that must be in one step. Two such may each take a step past `step_tokens`

    @property
    def most_tokens(self) -> int:
        return self.step_tokens + 2 * self.longest_block

    @property
    def window_span(self) -> int:
        """The most window pages that one query attends to."""
        return -(-(self.window - 1) // self.page_tokens) + 1

    @property
    def longest_text(self) -> int:
        short = self.window and self.window_pages < self.window_span
        return (min(self.pages, self.window_pages) if short else self.pages) * self.page_tokens


Step: TypeAlias = Sequence[Work]
SlotKind: TypeAlias = Literal["paged", "windowed", "recurrent"]  # a page, a window page or a state


class Backend(Protocol):
    limits: Limits
    decode_bytes: int  # of weights, read by each step

    def step(self, batch: Step) -> list[Outcome]:
        """Writes the new tokens to their pages and computes the wanted rows. Running it again does no harm."""

    def copy_page(self, source: int, target: int) -> None: ...

    def release(self, kind: SlotKind, slots: range) -> None:
        """Gives the memory of unused slots back to the system, if it can. They may be used again."""


class WindowedBackend(Backend, Protocol):
    """A back end whose model may have sliding-window or recurrent layers."""

    def copy_window_page(self, source: int, target: int) -> None: ...


class StoringBackend(WindowedBackend, Protocol):
    """A back end whose cache can be copied out and in, a slot at a time."""

    def slot_bytes(self, kind: SlotKind) -> int: ...

    def read_slot(self, kind: SlotKind, slot: int) -> bytes: ...

    def write_slot(self, kind: SlotKind, slot: int, data: memoryview) -> None: ...


class States(Protocol):
    """The cache of a back end that keeps one state for each sequence, not pages. A key is the sequence's first page."""

    most: int  # states at once

    def open(self, key: int, prefix: Sequence[int]) -> int:
        """Starts a sequence, and says how much of `prefix` it already holds."""

    def close(self, key: int) -> None:
        """Ends a sequence. Its state goes idle, and a later one may resume it."""

    def trim(self, pages: int, count: int) -> None:
        """Frees idle states until at most `count` are left, in at most `pages` pages."""

    def clear(self) -> None: ...
