"""What macOS says of the machine."""


def text(name: str) -> bytes:
    """Reads a short text or a little-endian number with sysctl, without the zeros at its end. It may be empty."""
    import ctypes

    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.raw.rstrip(b"\0")


def number(name: str) -> int:
    return int.from_bytes(text(name), "little")


def memory() -> tuple[int, int]:
    """Returns the bytes of memory, and of those that can be had without compressing or swapping another program's.

    Those are the free pages and what Activity Monitor calls cached files: the file-backed and the purgeable ones.
    """
    pages = sum(number(f"vm.page_{kind}_count") for kind in ("free", "pageable_external", "purgeable"))
    total = number("hw.memsize")
    return total, min(total, pages * number("vm.pagesize")) or total
