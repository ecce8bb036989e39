"""A model as a chain of stages, each a run of its parts on one device."""

from collections.abc import Sequence
from typing import Protocol

from tokenloom.backends import Limits, Outcome, Step


class Stage(Protocol):
    """Making one only works out sizes. Hidden states pass as float32 rows, valid until the stage's next step."""

    backend: str
    kernels: str
    weight_bytes: int
    decode_bytes: int
    working_bytes: int
    page_bytes: int
    window: int
    window_page_bytes: int
    state_bytes: int
    step_tokens: int
    step_rows: int
    limits: Limits

    def load(self, limits: Limits) -> None: ...

    def advance(self, batch: Step, hidden: memoryview | None) -> memoryview:
        """For a stage without the head."""

    def step(self, batch: Step, hidden: memoryview | None = None) -> list[Outcome]:
        """For the stage with the head."""

    def copy_page(self, source: int, target: int) -> None: ...

    def copy_window_page(self, source: int, target: int) -> None: ...


class Chain:
    """The back end of a split model. A page's number stands for a page in every stage."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = stages
        self.limits = stages[0].limits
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
