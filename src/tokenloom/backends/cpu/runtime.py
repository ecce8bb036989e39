"""The native thread pool and the choice of instruction set."""

import os
from array import array
from collections.abc import Sequence
from typing import Any

from tokenloom import _native
from tokenloom.errors import ArgumentError
from tokenloom.system.cores import WorkerGroup, worker_groups

_LADDERS = (
    ("portable", "avx2", "avxvnni", "avx512bw", "avx512vnni", "avx512vbmi", "avx512bf16", "amx"),
    ("portable", "neon", "i8mm"),
)
_ALIASES = {"avx512": "avx512bf16"}


def choose_isa() -> str:
    """Returns the best instruction set that this CPU runs, no higher than TOKENLOOM_ISA."""
    supported = _native.instruction_sets()
    allowed: Sequence[str] = list(supported)
    if cap := os.environ.get("TOKENLOOM_ISA", "").strip().lower():
        top = _ALIASES.get(cap, cap)
        ladder = next((ladder for ladder in _LADDERS if top in ladder), None)
        if ladder is None:
            names = sorted({*_ALIASES, *(name for ladder in _LADDERS for name in ladder)})
            raise ArgumentError(f"TOKENLOOM_ISA is {cap!r}, but must be one of {', '.join(names)}")
        allowed = ladder[: ladder.index(top) + 1]
    return next(name for name in reversed(allowed) if supported.get(name) and (name == cap or _native.pays(name)))


class Runtime:
    """A thread pool, and the native programs that share it. Arguments are scalars, arrays, dicts and lists of dicts."""

    groups: Sequence[WorkerGroup] = ()

    def __init__(self, threads: int, isa: str) -> None:
        self.threads = threads
        self.isa = isa
        self.groups = worker_groups(threads)
        self._pool = _native.Pool(threads, self.groups)
        try:
            self.program().run({})  # starts the workers
        except RuntimeError as error:
            raise ArgumentError(
                f"The system would not start {threads} threads ({error}). Lower <opt:threads>"
            ) from None

    def program(self) -> _native.Program:
        return _native.Program(self._pool, self.isa)

    def run(self, op: str, args: dict[str, Any]) -> None:
        program = self.program()
        program.add(op, args)
        program.run({})

    def powers(self, base: float, exponents: Sequence[float]) -> Sequence[float]:
        out = array("d", exponents)
        self.run("powers", {"base": base, "exponents": array("d", exponents), "out": out})
        return out
