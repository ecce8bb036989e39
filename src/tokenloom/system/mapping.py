"""Mapped memory and mapped files, which cost nothing until they are touched."""

import contextlib
import errno
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any, BinaryIO

from tokenloom.errors import OutOfMemoryError, literal
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system import address_space, host

if sys.platform == "win32":
    from tokenloom.system import windows

    _PRIVATE: dict[str, Any] = {}
else:
    _PRIVATE = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS}
_ACCESS = {"read": mmap.ACCESS_READ, "write": mmap.ACCESS_WRITE, "copy": mmap.ACCESS_COPY}


def reserve(size: int, purpose: str) -> memoryview:
    """Reserves zeroed, page-aligned memory. It is private, so a forked child cannot write into its parent's."""
    try:
        return memoryview(mmap.mmap(-1, size, **_PRIVATE))
    except (OSError, OverflowError):
        advice = address_space.advice() if address_space.limit() else "Raise this process's memory limit"
        raise OutOfMemoryError(
            f"The system refused {format_bytes(size)} of memory for {purpose}. {advice}, or use fewer bits, a smaller "
            "<opt:cache_bytes> or a smaller model"
        ) from None


def prefer_huge_pages(memory: memoryview) -> None:
    """Asks for huge pages for a whole reservation. Linux gives them at first touch, or gradually if it is in use."""
    if sys.platform == "linux" and isinstance(memory.obj, mmap.mmap):
        with contextlib.suppress(OSError):
            memory.obj.madvise(mmap.MADV_HUGEPAGE)


def avoid_huge_pages(memory: memoryview) -> None:
    """Keeps a whole reservation in small pages, even where Linux gives huge ones unasked."""
    if sys.platform == "linux" and isinstance(memory.obj, mmap.mmap):
        with contextlib.suppress(OSError):
            memory.obj.madvise(mmap.MADV_NOHUGEPAGE)


def touch_from(cpus: Sequence[int], parts: Sequence[memoryview], threads: int) -> None:
    """Zeroes untouched memory from threads on `cpus`, so that Linux takes its pages from their NUMA node.

    Unlike mbind, this works in a container, gives way when the node is full, and leaves numactl's policy in force.
    """
    import ctypes
    from concurrent.futures import ThreadPoolExecutor

    def confine() -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cpus)  # of this thread alone

    def touch(part: memoryview) -> None:
        ctypes.memset(ctypes.byref(ctypes.c_char.from_buffer(part)), 0, len(part))  # it releases the GIL

    with ThreadPoolExecutor(threads, "tokenloom-touch", confine) as pool:
        list(pool.map(touch, filter(len, parts)))


def map_file(file: BinaryIO, access: str = "read", start: int = 0, size: int = 0) -> mmap.mmap:
    """Maps `size` bytes of a file, or all the rest. `start` must be a multiple of the system's allocation unit."""
    try:
        return mmap.mmap(file.fileno(), size, access=_ACCESS[access], offset=start)
    except OSError as error:
        if error.errno != errno.ENOMEM or not address_space.limit():
            raise
        size = size or os.fstat(file.fileno()).st_size - start
        raise OutOfMemoryError(
            f"Mapping {literal(str(file.name))} needs {format_bytes(size)} of address space, but only "
            f"{format_bytes(host.free_address_space())} is available. {address_space.advice()}"
        ) from None


def prefetch(mapping: mmap.mmap, start: int, size: int) -> None:
    """Starts reading just the pages of these bytes. A page fault would wait, and read many pages around its own."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE)


def release(mapping: mmap.mmap) -> None:
    """Gives back the memory of a file's pages that have been read. They can be read again."""
    if sys.platform != "win32":  # which takes them back by itself
        mapping.madvise(mmap.MADV_DONTNEED)


def give_back(part: memoryview) -> None:
    """Frees the whole pages within a part of a reservation. Each then holds either zeros or what it held."""
    import ctypes

    if part and isinstance(mapping := part.obj, mmap.mmap):
        base = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        start = ctypes.addressof(ctypes.c_char.from_buffer(part)) - base
        first, end = start + -start % mmap.PAGESIZE, (start + len(part)) // mmap.PAGESIZE * mmap.PAGESIZE
        if first >= end:
            return
        if sys.platform == "win32":
            windows.discard(base + first, end - first)
        else:  # on macOS, MADV_DONTNEED would keep the contents, and compress or swap them
            mapping.madvise(mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED, first, end - first)
