"""The machine's physical cores and NUMA nodes, and where a thread pool's workers should run."""

import os
import sys
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from tokenloom.system import macos

if sys.platform == "win32":
    from tokenloom.system import windows

_DEVICES = Path("/sys/devices")
_FULL_CAPACITY = 1024  # Linux's figure for the fastest core
# With fewer performance cores than this, as in a laptop with two and eight others, most of the machine would be idle.
_FEW_CORES = 4


class WorkerGroup(NamedTuple):
    """Consecutive workers of a pool, which share a NUMA node and may each run on any of `cpus`."""

    workers: int
    cpus: Sequence[int]


class _Core(NamedTuple):
    cpus: frozenset[int]  # its SMT siblings that this process may use
    node: str
    capacity: int


def _numbers(path: Path) -> set[int]:
    """Reads a list such as 0-3,8. It is empty if the file is missing or holds anything else."""
    try:
        spans = [part.split("-") for part in path.read_text().split(",")]
        return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()


@lru_cache(maxsize=1)
def _read_cores(devices: Path, allowed: frozenset[int]) -> Sequence[_Core]:
    """Without a description, every CPU counts as a core like any other."""
    nodes = {
        cpu: f"node{node}"
        for node in _numbers(devices / "system/node/online")
        for cpu in _numbers(devices / f"system/node/node{node}/cpulist")
    }
    p_cores = _numbers(devices / "cpu_core/cpus")  # only a hybrid Intel CPU has this
    cores, left = [], set(allowed)
    for cpu in sorted(allowed):
        if cpu not in left:
            continue
        folder = devices / f"system/cpu/cpu{cpu}"
        siblings = (_numbers(folder / "topology/thread_siblings_list") | {cpu}) & left
        left -= siblings
        if not p_cores:
            capacity = max(_numbers(folder / "cpu_capacity"), default=_FULL_CAPACITY)
        elif cpu in p_cores:
            capacity = _FULL_CAPACITY
        else:  # an E-core has half the vector width, and a low-power one has no L3 cache either
            capacity = _FULL_CAPACITY // (2 if (folder / "cache/index3").exists() else 4)
        cores.append(_Core(frozenset(siblings), nodes.get(cpu, ""), capacity))
    return cores


def _classed_cores(cpus: Iterable[tuple[Hashable, int]]) -> Sequence[_Core]:
    """Takes each CPU's core and efficiency class, from Windows. A class counts as half as fast as the one above."""
    classes = dict(cpus).values()
    ranks = sorted(set(classes), reverse=True)
    return [_Core(frozenset(), "", _FULL_CAPACITY >> ranks.index(each)) for each in classes]


def _cores() -> Sequence[_Core]:
    if sys.platform == "win32":
        return _classed_cores(windows.cpus())
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return _read_cores(_DEVICES, frozenset(allowed))


def _fast(cores: Sequence[_Core]) -> Sequence[_Core]:
    """Every operation waits for its last task, so the slowest cores are left out even when fast ones are few."""
    best = max(core.capacity for core in cores)
    fast = [core for core in cores if 4 * core.capacity >= 3 * best]
    return fast if len(fast) >= _FEW_CORES else [core for core in cores if 3 * core.capacity >= best]


def _mac_cores(name: str) -> int:
    return macos.number(f"{name}.physicalcpu")


def performance_cores() -> int:
    """Counts the physical performance cores in this thread's affinity mask, and the next fastest if those are few."""
    if sys.platform == "darwin":
        fast = _mac_cores("hw.perflevel0")
        if macos.text("hw.perflevel1.name") == b"Performance":  # as in the M5 Pro, whose first level is super cores
            fast += _mac_cores("hw.perflevel1")
        return fast if fast >= _FEW_CORES else _mac_cores("hw") or len(_cores())
    return len(_fast(_cores()))


def _cpus(cores: Iterable[_Core]) -> list[int]:
    return sorted(cpu for core in cores for cpu in core.cpus)


def worker_groups(threads: int) -> list[WorkerGroup]:
    """Divides a pool between NUMA nodes, or keeps it to the performance cores. With no groups, the system chooses.

    A worker gets a set of CPUs and never a core of its own, which another pool or process might choose too. For the
    same reason a pool that takes only a part of the machine, and fits in one node, is left alone.
    """
    if threads == 1 or sys.platform != "linux":
        return []
    cores = _cores()
    used = fast if threads <= len(fast := _fast(cores)) else cores
    nodes: dict[str, list[_Core]] = {}
    for core in used:
        nodes.setdefault(core.node, []).append(core)
    if len(nodes) == 1 or threads <= max(map(len, nodes.values())):
        return [WorkerGroup(threads, _cpus(used))] if threads == len(used) < len(cores) else []
    ends = [-(-threads * count // len(used)) for count in accumulate(map(len, nodes.values()), initial=0)]
    groups = (WorkerGroup(ends[i + 1] - ends[i], _cpus(node)) for i, node in enumerate(nodes.values()))
    return [group for group in groups if group.workers]
