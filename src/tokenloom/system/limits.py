"""The limits that the system sets on this process."""

import contextlib
import sys
from typing import Literal

if sys.platform == "win32":
    from tokenloom.system import windows
else:
    import resource

_AMPLE_FILES = 10_240  # the most that macOS grants
_WINDOWS_SOCKETS = 512  # that Python's select() takes


def soft_limit(kind: Literal["AS", "DATA", "STACK"]) -> int | None:
    """Returns the bytes that `ulimit` allows, if it sets a limit."""
    if sys.platform == "win32":
        return None
    else:
        most: int = resource.getrlimit(getattr(resource, f"RLIMIT_{kind}"))[0]
        return None if most == resource.RLIM_INFINITY else most


def raise_file_limit() -> int:
    """Raises the number of files and sockets that may be open as far as is of use and allowed, and returns it."""
    if sys.platform == "win32":
        return _WINDOWS_SOCKETS
    else:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        ample = _AMPLE_FILES if hard == resource.RLIM_INFINITY else min(hard, _AMPLE_FILES)
        if 0 <= soft < ample:
            resource.setrlimit(resource.RLIMIT_NOFILE, (ample, hard))
        return max(soft, ample)


def confine(seconds: int, size: int) -> None:
    """Makes this process end, leaving no dump, when it has used so much CPU time or memory."""
    if sys.platform == "win32":
        windows.confine(seconds, size)
    else:
        for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_DATA, size):
            with contextlib.suppress(ValueError, OSError):  # the limit is lower already
                resource.setrlimit(kind, (most, most))
