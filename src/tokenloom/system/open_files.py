"""How many files and sockets this process may have open."""

import resource

_AMPLE = 10_240  # the most that macOS grants


def raise_file_limit() -> int:
    """Raises the limit as far as is of use and allowed, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ample = _AMPLE if hard == resource.RLIM_INFINITY else min(hard, _AMPLE)
    if 0 <= soft < ample:
        resource.setrlimit(resource.RLIMIT_NOFILE, (ample, hard))
    return max(soft, ample)
