"""Memory that costs nothing until it is touched."""

import contextlib
import mmap

import numpy as np
import numpy.typing as npt

from tokenloom.errors import OutOfMemoryError
from tokenloom.units import format_bytes

_HUGE_PAGE = 2 * 2**20


def reserve(size: int, purpose: str, *, huge_pages: bool = False) -> npt.NDArray[np.uint8]:
    """Zeroed and page-aligned. It is private, so a forked child cannot write into its parent's."""
    slack = _HUGE_PAGE if huge_pages else 1
    try:
        mapping = mmap.mmap(-1, size + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise OutOfMemoryError(
            f"The system refused {format_bytes(size)} of memory for {purpose}. Raise this process's memory limit, or "
            "use fewer bits, a smaller cache_bytes or a smaller model"
        ) from None
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % slack :][:size]
