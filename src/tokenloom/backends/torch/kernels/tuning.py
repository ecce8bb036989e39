"""Times the ways to run a kernel, once for each kind of GPU, and keeps the winners on disk.

Triton's own tuner chooses among one kernel's settings. The choice here is also between kernels, some of two launches.
"""

import contextlib
import hashlib
import math
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
import triton.testing

from tokenloom.host import cache_folder

T = TypeVar("T")
_chosen: dict[Hashable, Any] = {}


def card_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def seconds(call: Callable[[], object]) -> float:
    """Each run starts with a cold L2, as a layer's weights do."""
    return float(triton.testing.do_bench(call, warmup=2, rep=10, return_mode="median")) / 1000


@cache
def _kernels_digest() -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    ).hexdigest()


def _time(way: T, run: Callable[[T], object]) -> float:
    try:
        run(way)  # compiles
        return seconds(lambda: run(way))
    except (triton.OutOfResources, torch.OutOfMemoryError):
        return math.inf


def _choose(card: str, key: Hashable, ways: Sequence[T], run: Callable[[T], object]) -> T:
    name = hashlib.sha256(repr((card, triton.__version__, _kernels_digest(), key)).encode()).hexdigest()[:32]
    path = cache_folder() / "tuning" / name
    with contextlib.suppress(OSError, ValueError):
        return ways[[repr(way) for way in ways].index(path.read_text())]
    times = [_time(way, run) for way in ways]
    winner = ways[times.index(min(times))]
    if min(times) < math.inf:
        with contextlib.suppress(OSError):  # then it is tuned again next time
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            partial.write_text(repr(winner))
            partial.replace(path)
    return winner


def best(device: torch.device, key: Hashable, ways: Callable[[], Sequence[T]], run: Callable[[T], object]) -> T:
    """`key` is all that the ways and their speeds depend on. Running one must do no harm."""
    if (device, key) not in _chosen:
        card = card_name(device)
        _chosen[device, key] = ways()[0] if card is None else _choose(card, key, ways(), run)
    way: T = _chosen[device, key]
    return way
