"""Times a kernel's tilings, once for each kind of GPU, and keeps the winners on disk.

Triton's own tuner chooses among one kernel's settings. The choice here is also between kernels, some of two launches.
"""

import contextlib
import hashlib
import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton

from tokenloom.system.files import write_whole
from tokenloom.system.host import cache_folder

T = TypeVar("T")
_RUNS = 9
_HEAD_START = 10**6  # cycles: longer than Python takes to launch a tiling
_chosen: dict[Hashable, Any] = {}


def gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def seconds(call: Callable[[], object]) -> float:
    """Times a call as a graph would run it: L2 is cold, and the device never waits for Python between launches."""
    l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    filler = torch.empty(2 * l2_bytes, dtype=torch.uint8, device="cuda")
    cuda: Any = torch.cuda
    marks = [(cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)) for _ in range(_RUNS)]
    for begin, end in marks:
        cuda._sleep(_HEAD_START)
        filler.zero_()
        begin.record()
        call()
        end.record()
    end.synchronize()  # waiting for the whole device would spoil another thread's capture
    return statistics.median(float(begin.elapsed_time(end)) for begin, end in marks) / 1000


@cache
def _kernels_digest() -> str:
    paths = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


def _time(tiling: T, run: Callable[[T], object]) -> float | None:
    """Returns the seconds that a tiling takes, or None if memory is short just now."""
    try:
        run(tiling)  # compiles
        return seconds(lambda: run(tiling))
    except triton.OutOfResources:
        return math.inf
    except torch.OutOfMemoryError:
        return None


def _choose(gpu: str, key: Hashable, tilings: Sequence[T], run: Callable[[T], object]) -> T:
    name = hashlib.sha256(repr((gpu, triton.__version__, _kernels_digest(), key)).encode()).hexdigest()[:32]
    path = cache_folder() / "tuning" / name
    with contextlib.suppress(OSError, ValueError):
        return tilings[[repr(tiling) for tiling in tilings].index(path.read_text())]
    found = [_time(tiling, run) for tiling in tilings]
    times = [math.inf if each is None else each for each in found]
    winner = tilings[times.index(min(times))]
    if min(times) < math.inf and None not in found:
        with contextlib.suppress(OSError):  # then it is tuned again next time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, [repr(winner).encode()])
    return winner


def best(device: torch.device, key: Hashable, tilings: Callable[[], Sequence[T]], run: Callable[[T], object]) -> T:
    """Returns the fastest tiling. `key` is all that they and their speeds depend on. Running one must do no harm."""
    if (device, key) not in _chosen:
        gpu = gpu_name(device)
        _chosen[device, key] = tilings()[0] if gpu is None else _choose(gpu, key, tilings(), run)
    tiling: T = _chosen[device, key]
    return tiling
