"""Measures how fast the CPU can multiply, which bounds prefill."""

import time
from array import array

from tokenloom.backends.cpu.runtime import Runtime


def multiply_rate(runtime: Runtime, integers: bool) -> float:
    """Measures multiply-adds a second on all threads, of bytes or of float32, with the operands in registers."""
    best, count = float("inf"), array("q", [0])
    for _ in range(12):
        start = time.perf_counter()
        runtime.run("exercise", {"integers": integers, "rounds": 2**19, "count": count})
        best = min(best, time.perf_counter() - start)
    return count[0] / best
