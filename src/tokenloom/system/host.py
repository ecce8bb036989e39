"""What this process may use of the machine, containers' limits included."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from tokenloom.system import macos
from tokenloom.system.limits import soft_limit

if sys.platform == "win32":
    from tokenloom.system import windows


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(words: list[str], after: str | None = None) -> int | None:
    """The first word, or the one after a label, if it is a number. "max" and -1, which mean no limit, are not."""
    if after is not None:
        words = words[words.index(after) + 1 :] if after in words else []
    return int(words[0]) if words and words[0].isdecimal() else None


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, under version 2 and version 1."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            parts = Path(path).parts[1:]
            for depth in range(len(parts) + 1):
                yield root.joinpath("sys/fs/cgroup", controller if controllers else "", *parts[:depth])


@contextmanager
def with_variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable until the block ends."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def cache_folder() -> Path:
    """Returns Tokenloom's folder for files that can always be made again."""
    from platformdirs import user_cache_dir

    chosen = os.environ.get("TOKENLOOM_CACHE") or user_cache_dir("tokenloom", appauthor=False)
    return Path(os.path.expanduser(chosen))


def visible_cpus() -> int:
    if sys.platform == "win32":
        return len(list(windows.cpus()))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cpus(root: Path = Path("/")) -> int:
    """Counts the CPUs that the affinity mask and the quota allow, rounding down. Spinning past a quota is ruinous."""
    limits = [visible_cpus()]
    for group in _control_groups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota, period = _number(words), _number(words[1:])
        if quota and period:
            limits.append(quota // period)
    return max(1, min(limits))


def _machine_memory(root: Path) -> tuple[int, int]:
    if sys.platform == "win32":
        return windows.memory_status()[:2]
    elif sys.platform == "darwin":
        return macos.memory()
    else:
        words = _words(root / "proc/meminfo")
        total = 1024 * (_number(words, "MemTotal:") or 0) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        free = _number(words, "MemAvailable:")
        return total, total if free is None else 1024 * free


def _memory_pools(root: Path) -> Iterator[tuple[int, int]]:
    """The size and the available bytes of the machine's memory, and of each control group that has less."""
    total, free = _machine_memory(root)
    yield total, free
    for group in _control_groups(root, "memory"):
        limits = (_number(_words(group / name)) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        if (limit := min((each for each in limits if each is not None), default=total)) < total:
            words = _words(group / "memory.stat")  # cached files give way, unless they live only in memory
            held = ("total_rss", "total_shmem") if "total_rss" in words else ("anon", "shmem")
            yield limit, limit - sum(_number(words, name) or 0 for name in held)


def _left_under(kind: Literal["AS", "DATA"], used: str, root: Path) -> int:
    if (most := soft_limit(kind)) is None:
        return sys.maxsize
    return max(0, most - 1024 * (_number(_words(root / "proc/self/status"), used) or 0))


def free_address_space(root: Path = Path("/")) -> int:
    """Bytes that can still be mapped or reserved under `ulimit -v`."""
    return _left_under("AS", "VmSize:", root)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping or meeting a limit of this process or its control group."""
    limits = [free for _, free in _memory_pools(root)]
    if sys.platform == "win32":  # it commits memory when that is reserved
        limits.append(windows.memory_status()[2])
    return max(0, min(*limits, _left_under("DATA", "VmData:", root), free_address_space(root)))


def is_short_of_memory(root: Path = Path("/")) -> bool:
    """Whether the machine or a control group is nearly full, so that this process should give back what it can.

    That is within a twentieth of its size, kept between 512 MiB and 4 GiB, but never more than an eighth. Limits on
    address space do not count: they are met by reserving, and giving pages back would not help.
    """
    return any(free < min(size // 8, max(size // 20, 2**29), 2**32) for size, free in _memory_pools(root))
