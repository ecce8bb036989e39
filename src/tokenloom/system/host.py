"""What this process may use of the machine, containers' limits included."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
    chosen = os.environ.get("TOKENLOOM_CACHE") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenloom"
    )
    return Path(os.path.expanduser(chosen))


def usable_cpus(root: Path = Path("/")) -> int:
    """Counts the CPUs that the affinity mask and the quota allow, rounding down. Spinning past a quota is ruinous."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota, period = _number(words), _number(words[1:])
        if quota and period:
            limits.append(quota // period)
    return max(1, min(limits))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping or meeting a limit of this process or its control group."""
    free = _number(_words(root / "proc/meminfo"), "MemAvailable:")
    limits = [free * 1024 if free is not None else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups(root, "memory"):
        limit = _number(_words(group / "memory.max") or _words(group / "memory.limit_in_bytes"))
        if limit is not None:
            statistics = _words(group / "memory.stat")  # cached files give way, so only anonymous memory counts
            limits.append(limit - (_number(statistics, "anon") or _number(statistics, "total_rss") or 0))
    data_limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if data_limit != resource.RLIM_INFINITY:
        limits.append(data_limit - 1024 * (_number(_words(root / "proc/self/status"), "VmData:") or 0))
    return max(0, min(limits))


def is_short_of_memory() -> bool:
    """Whether this process should give back what it can do without."""
    return available_memory() < 256 * 2**20
