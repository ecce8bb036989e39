"""A model as a chain of stages, each a run of its parts on one device."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from tokenloom import _native
from tokenloom.backends import Limits, Outcome, SlotKind, Step, StoringBackend

PAGE_TOKENS = _native.PAGE_TOKENS
LOGIT_BYTES = 24 * 2**20  # bounds the wanted rows of a step, so memory has no prompt x vocabulary term


def step_rows(vocab_size: int, most: int, logit_bytes: int = LOGIT_BYTES) -> int:
    """Returns how many rows of logits one step may compute."""
    return min(max(logit_bytes // (4 * vocab_size), 16), most)


class Stage(StoringBackend, Protocol):
    """A run of a model's parts on one device. A stage with all the parts is a whole back end.

    Making one only works out its sizes. Hidden states pass as float32 rows, valid until the stage's next step.
    """

    name: str
    device: str
    kernels: str
    weight_bytes: int
    working_bytes: int
    page_bytes: int
    window: int
    window_page_bytes: int
    state_bytes: int
    step_tokens: int
    step_rows: int
    mapped: bool = False  # its weights are read from a file
    states: None = None  # its cache is in pages

    @property
    def cache_bytes(self) -> int:
        paged = self.limits.pages * self.page_bytes + self.limits.window_pages * self.window_page_bytes
        return paged + self.limits.states * self.state_bytes

    def slot_bytes(self, kind: SlotKind) -> int:
        return {"paged": self.page_bytes, "windowed": self.window_page_bytes, "recurrent": self.state_bytes}[kind]

    def load(self, limits: Limits) -> None:
        """Reads the weights, and allocates a cache of the size that `limits` gives."""

    def advance(self, batch: Step, hidden: memoryview | None) -> memoryview:
        """Runs a step on a stage without the head, and returns its hidden states."""

    def step(self, batch: Step, hidden: memoryview | None = None) -> list[Outcome]:
        """Runs a step on the stage with the head."""


def _joined(names: Iterable[str]) -> str:
    return "+".join(dict.fromkeys(names))


class Chain:
    """The back end of a split model. A page's number stands for a page in every stage."""

    states = None

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self.limits = stages[0].limits
        self.name = _joined(stage.name for stage in stages)
        self.device = _joined(stage.device for stage in stages)
        self.kernels = _joined(stage.kernels for stage in stages)
        self.weight_bytes = sum(stage.weight_bytes for stage in stages)
        self.cache_bytes = sum(stage.cache_bytes for stage in stages)
        self.decode_bytes = sum(stage.decode_bytes for stage in stages)

    def step(self, batch: Step) -> list[Outcome]:
        hidden = None
        for stage in self._stages[:-1]:
            hidden = stage.advance(batch, hidden)
        return self._stages[-1].step(batch, hidden)

    def copy_page(self, source: int, target: int) -> None:
        for stage in self._stages:
            stage.copy_page(source, target)

    def copy_window_page(self, source: int, target: int) -> None:
        for stage in self._stages:
            stage.copy_window_page(source, target)

    def release(self, kind: SlotKind, slots: range) -> None:
        for stage in self._stages:
            stage.release(kind, slots)

    def slot_bytes(self, kind: SlotKind) -> int:
        return sum(stage.slot_bytes(kind) for stage in self._stages)

    def read_slot(self, kind: SlotKind, slot: int) -> bytes:
        return b"".join(stage.read_slot(kind, slot) for stage in self._stages)

    def write_slot(self, kind: SlotKind, slot: int, data: memoryview) -> None:
        for stage in self._stages:
            stage.write_slot(kind, slot, data[: stage.slot_bytes(kind)])
            data = data[stage.slot_bytes(kind) :]
