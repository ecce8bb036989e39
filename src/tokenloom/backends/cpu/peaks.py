"""Measures the machine's memory bandwidth, which bounds decoding."""

import time
from array import array

from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.system import host
from tokenloom.system.mapping import prefer_huge_pages, reserve

_MIB = 2**20


def read_bandwidth(runtime: Runtime) -> float:
    """Measures bytes read a second, over a buffer too large for any cache, with the best number of streams."""
    data = reserve(max(1, min(1024, host.available_memory() // 4 // _MIB)) * _MIB, "the bandwidth test")
    prefer_huge_pages(data)
    data[::4096] = b"\1" * (len(data) // 4096)  # untouched pages would all be one page of zeros
    best = float("inf")
    for streams in (1, 4, 8) * 4:
        start = time.perf_counter()
        runtime.run("read_memory", {"data": data, "streams": streams, "sum": array("I", [0])})
        best = min(best, time.perf_counter() - start)
    return len(data) / best
