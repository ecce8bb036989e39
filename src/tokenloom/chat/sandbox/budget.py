"""What one rendering of a chat template may spend. Work is counted and not timed, so the outcome never varies."""

from collections.abc import Iterable, Mapping, MappingView, Sequence, Set
from itertools import chain
from types import MethodType
from typing import TypeVar

from tokenloom.chat.sandbox.errors import exceeded

ITEM = 16  # a value's size is its characters, and this many more for each value in it
CHARACTERS_PER_STEP = 64  # a step is about one node of the template's syntax tree
MAX_DEPTH = 64  # of calls, and of values inside values
MAX_BITS = 64

# Both allowances grow with the size of the messages and variables.
_STEPS, _STEPS_PER_CHARACTER, _MOST_STEPS = 1_000_000, 100, 20_000_000
# For each message, real templates look through all the others, or copy all that they have written so far.
_STEPS_PER_PAIR, _CHARACTERS_PER_COPY_STEP = 32, 16
_SIZE, _SIZE_PER_CHARACTER = 2_000_000, 8
_MOST_KNOWN = 2**16

T = TypeVar("T")


class Budget:
    def __init__(self, inputs: Iterable[object], messages: int) -> None:
        # Templates cannot change a list or dict, so its size is remembered. The entry keeps the id from being reused.
        self._known: dict[int, tuple[int, int, object]] = {}
        self._spent, self._most_steps = 0, _MOST_STEPS
        given = sum(map(self.size, inputs))
        self._spent, self._most_steps = 0, min(_STEPS + _STEPS_PER_CHARACTER * given, _MOST_STEPS)
        self._most_steps += messages * (messages * _STEPS_PER_PAIR + given // _CHARACTERS_PER_COPY_STEP)
        self._most_size = _SIZE + _SIZE_PER_CHARACTER * given
        self.depth = 0

    def spend(self, steps: int) -> None:
        self._spent += steps
        if self._spent > self._most_steps:
            exceeded(f"it ran for more than {self._most_steps} steps")

    def check_size(self, size: int) -> None:
        if size > self._most_size:
            exceeded(f"it builds a value of more than {self._most_size} characters")

    def allow(self, size: int) -> None:
        """Checks and pays for making or reading a value of this size."""
        self.check_size(size)
        self.spend(1 + size // CHARACTERS_PER_STEP)

    def use(self, value: T) -> T:
        self.allow(self.size(value))
        return value

    def size(self, value: object) -> int:
        """Returns a value's size. A part that appears twice counts twice, as it would when printed or compared."""
        return ITEM + len(value) if isinstance(value, str) else self.measure(value)[0]

    def measure(self, value: object) -> tuple[int, int]:
        """Returns a value's size and depth. Each value is measured as it is made, so this never recurses far."""
        if isinstance(value, str):
            return ITEM + len(value), 0
        if value is None or isinstance(value, int | float):
            return ITEM, 0
        if known := self._known.get(id(value)):
            return known[:2]
        parts: Iterable[object]
        if isinstance(value, range):
            return ITEM * (1 + len(value)), 0
        if isinstance(value, Mapping):
            parts = chain(value.keys(), value.values())
        elif isinstance(value, Sequence | Set | MappingView):
            parts = value  # type: ignore[assignment]
        elif isinstance(value, MethodType):
            parts = [value.__self__]
        else:
            return ITEM, 0
        size, depth = ITEM, 0
        for part in parts:
            self.spend(1)
            part_size, part_depth = self.measure(part)
            size, depth = size + part_size, max(depth, part_depth + 1)
        if depth > MAX_DEPTH:
            exceeded(f"a value is nested more than {MAX_DEPTH} deep")
        if len(self._known) == _MOST_KNOWN:
            self._known.clear()
        self._known[id(value)] = size, depth, value
        return size, depth
