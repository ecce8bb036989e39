"""Memory that costs nothing until it is touched."""

import contextlib
import mmap

from tokenloom.errors import OutOfMemoryError
from tokenloom.inputs.sizes import format_bytes


def reserve(size: int, purpose: str) -> memoryview:
    """Zeroed and page-aligned. It is private, so a forked child cannot write into its parent's."""
    try:
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    except (OSError, OverflowError):
        raise OutOfMemoryError(
            f"The system refused {format_bytes(size)} of memory for {purpose}. Raise this process's memory limit, or "
            "use fewer bits, a smaller <opt:cache_bytes> or a smaller model"
        ) from None


def prefer_huge_pages(memory: memoryview) -> None:
    """For the whole reservation. Linux gives them at first touch, or gradually for pages already in use."""
    if isinstance(memory.obj, mmap.mmap) and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.obj.madvise(mmap.MADV_HUGEPAGE)
