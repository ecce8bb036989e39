"""Working under `ulimit -v`, which counts all that is mapped or reserved, whether or not it is ever touched."""

import contextlib
import os
import sys

from tokenloom.errors import OutOfMemoryError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system import host
from tokenloom.system.limits import soft_limit

_MIB = 2**20
_M_ARENA_MAX = -8  # from glibc's malloc.h
_LATER_THREADS = 8  # that read requests, drive the engine and load models
_REQUEST_BYTES = 64 * _MIB
_NUMPY_BYTES, _BLAS_BUFFER_BYTES, _MOST_BLAS_THREADS = 88 * _MIB, 32 * _MIB, 64
_TOKENIZER_STACK_BYTES = 2 * _MIB  # the tokenizers library starts a thread for each CPU


def limit() -> int | None:
    return soft_limit("AS")


def advice() -> str:
    """Ends an error about the limit."""
    return f"Raise `ulimit -v`, which is {format_bytes(limit() or 0)}"


def headroom() -> int:
    """Bytes to leave for the threads and libraries that come after loading. Some of those abort if they find none."""
    stack = soft_limit("STACK") or 8 * _MIB
    size = _REQUEST_BYTES + _LATER_THREADS * stack + host.usable_cpus() * _TOKENIZER_STACK_BYTES
    if "numpy" not in sys.modules:
        asked = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or ""
        threads = min(int(asked if asked.isdecimal() else 0) or sys.maxsize, host.visible_cpus(), _MOST_BLAS_THREADS)
        size += _NUMPY_BYTES + (threads - 1) * (_BLAS_BUFFER_BYTES + stack)
    return size


def prepare() -> None:
    """Under a limit, stops glibc from reserving 64 MiB for each thread, and refuses if no model could run."""
    if limit() is None:
        return
    if (left := host.free_address_space()) < (need := headroom()):
        raise OutOfMemoryError(
            f"Tokenloom needs {format_bytes(need)} of address space beside a model, but only {format_bytes(left)} is "
            f"available. {advice()}"
        )
    if "MALLOC_ARENA_MAX" not in os.environ:
        import ctypes

        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
