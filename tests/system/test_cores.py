"""The choice of threads and their CPUs on described machines, and its effects on this one."""

import ctypes
import itertools
import mmap
import os
import struct
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tokenloom
from tokenloom import _native
from tokenloom.backends.cpu import packing, runtime
from tokenloom.loading.options import check_threads
from tokenloom.system import cores, host, mapping
from tokenloom.system.cores import WorkerGroup

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def siblings(lists):
    return {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(lists)}


def server(nodes, each):
    """Numbered as Linux numbers a Xeon or an EPYC: every core's first thread, and then every second one."""
    total = nodes * each
    files = siblings([f"{core},{core + total}" for core in range(total)] * 2) | {"system/node/online": f"0-{nodes - 1}"}
    for node, first in enumerate(range(0, total, each)):
        files[f"system/node/node{node}/cpulist"] = (
            f"{first}-{first + each - 1},{total + first}-{total + first + each - 1}"
        )
    return files


def hybrid(performance, efficient, low_power=0):
    lists = [f"{cpu & ~1}-{cpu | 1}" for cpu in range(2 * performance)]
    lists += map(str, range(len(lists), len(lists) + efficient + low_power))
    caches = {f"system/cpu/cpu{cpu}/cache/index3/level": "3" for cpu in range(len(lists) - low_power)}
    return siblings(lists) | caches | {"cpu_core/cpus": f"0-{2 * performance - 1}"}


def arm(capacities):
    files = {f"system/cpu/cpu{cpu}/cpu_capacity": str(capacity) for cpu, capacity in enumerate(capacities)}
    return siblings(map(str, range(len(capacities)))) | files


RYZEN = server(1, 8)
TWO_XEONS = server(2, 16)
EPYC_IN_FOUR_NODES = server(4, 6)
I9_13900K = hybrid(8, 16)
ULTRA_165U = hybrid(2, 8, low_power=2)
RK3588 = arm([414] * 4 + [1024] * 4)
SNAPDRAGON_8_GEN_2 = arm([280] * 3 + [811] * 4 + [1024])
TENSOR = arm([160] * 4 + [498] * 2 + [1024] * 2)


@pytest.fixture
def describe(tmp_path, monkeypatch):
    def describe(files, allowed=None, quota=1024):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        cpus = set(allowed or range(sum("siblings" in name for name in files)))
        monkeypatch.setattr(cores, "_DEVICES", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus)
        monkeypatch.setattr(host, "usable_cpus", lambda: min(quota, len(cpus)))

    return describe


def cpus(*spans):
    return [cpu for first, last in spans for cpu in range(first, last + 1)]


@pytest.mark.parametrize(
    ("files", "allowed", "threads", "groups"),
    [
        (RYZEN, None, 8, []),
        (RYZEN, [0, 1, 8, 9], 2, []),
        (RYZEN, [0, 1, 10, 11], 4, []),
        (TWO_XEONS, None, 32, [(16, cpus((0, 15), (32, 47))), (16, cpus((16, 31), (48, 63)))]),
        (TWO_XEONS, cpus((16, 31), (48, 63)), 16, []),
        (TWO_XEONS, cpus((10, 17)), 8, [(6, cpus((10, 15))), (2, [16, 17])]),
        (I9_13900K, None, 8, [(8, cpus((0, 15)))]),
        (I9_13900K, cpus((16, 31)), 16, []),
        (ULTRA_165U, None, 10, [(10, cpus((0, 11)))]),
        (RK3588, None, 4, [(4, cpus((4, 7)))]),
        (SNAPDRAGON_8_GEN_2, None, 5, [(5, cpus((3, 7)))]),
        (TENSOR, None, 4, [(4, cpus((4, 7)))]),
        (arm([1024] * 16), None, 16, []),
        ({}, range(6), 6, []),
        (siblings(["", "x", "1-", "9"]) | {"system/node/online": "0-1"}, None, 4, []),
    ],
)
def test_the_default_is_a_thread_on_each_performance_core(describe, files, allowed, threads, groups):
    describe(files, allowed)
    assert cores.performance_cores() == threads
    assert cores.worker_groups(threads) == groups


@pytest.mark.parametrize(
    ("files", "sizes"),
    [
        (TWO_XEONS, {1: [], 16: [], 17: [9, 8], 64: [32, 32]}),
        (EPYC_IN_FOUR_NODES, {6: [], 7: [2, 2, 2, 1], 24: [6] * 4}),
        (server(8, 2), {3: [1, 1, 1]}),
        (I9_13900K, {4: [], 9: [], 24: [], 32: []}),
    ],
)
def test_other_numbers_of_threads_are_confined_only_if_they_span_nodes(describe, files, sizes):
    describe(files)
    assert {threads: [group.workers for group in cores.worker_groups(threads)] for threads in sizes} == sizes


@pytest.mark.parametrize(("quota", "threads"), [(1024, 8), (3, 3)])
def test_a_model_takes_that_many_threads_within_its_quota(describe, toy, quota, threads):
    describe(RYZEN, quota=quota)
    assert check_threads(None) == tokenloom.load(toy("llama")).info.threads == threads


@pytest.mark.parametrize(
    ("physical", "levels", "threads"),
    [
        (10, {"Performance": 8, "Efficiency": 2}, 8),
        (6, {"Performance": 2, "Efficiency": 4}, 6),
        (10, {"Super": 4, "Efficiency": 6}, 4),
        (18, {"Super": 6, "Performance": 12}, 18),
        (4, {}, 4),
    ],
)
def test_macos(monkeypatch, physical, levels, threads):
    values = {"hw.physicalcpu": struct.pack("i", physical)}
    for level, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = f"{name}\0".encode()
        values[f"hw.perflevel{level}.physicalcpu"] = struct.pack("i", count)

    def sysctlbyname(name, out, *others):
        ctypes.memmove(out, value := values.get(name.decode(), b""), len(value))

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert cores.performance_cores() == threads


@pytest.mark.parametrize(
    ("classes", "threads"),
    [
        ({0: (8, 2)}, 8),  # a Ryzen 7
        ({1: (6, 2), 0: (8, 1)}, 6),  # a Core i7-12700H
        ({1: (2, 2), 0: (8, 1)}, 10),  # a Core i5-1235U
        ({2: (2, 2), 1: (8, 1), 0: (2, 1)}, 10),  # and two low-power cores
    ],
)
def test_windows(monkeypatch, classes, threads):
    """Each efficiency class has some cores, of so many CPUs each."""
    cpus = [((rank, core), rank) for rank, (count, each) in classes.items() for core in [*range(count)] * each]
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(cores, "windows", SimpleNamespace(cpus=lambda: cpus), raising=False)
    assert (cores.performance_cores(), cores.worker_groups(threads)) == (threads, [])


@pytest.fixture
def two_nodes(monkeypatch):
    """Takes two of this machine's CPUs for NUMA nodes, each with two workers."""
    if len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two CPUs")
    groups = [WorkerGroup(2, [cpu]) for cpu in allowed[:2]]
    monkeypatch.setattr(runtime, "worker_groups", lambda threads: groups if threads == 4 else [])
    return allowed[:2]


# Prints the affinities of the caller and the workers, once these have all gone to sleep.
AFFINITIES = """
import os, sys, time
from tokenloom import _native

def show(pool):
    _native.Program(pool, "portable").run({})
    main, *workers = sorted(map(int, os.listdir("/proc/self/task")), key=lambda id: (id != os.getpid(), id))
    while any(open(f"/proc/self/task/{id}/stat").read().rpartition(")")[2].split()[0] != "S" for id in workers):
        time.sleep(0.01)
    print(sorted(os.sched_getaffinity(main)), sorted(sorted(os.sched_getaffinity(id)) for id in workers), flush=True)

a, b = map(int, sys.argv[1:])
os.sched_setaffinity(0, [a, b])
show(pool := _native.Pool(5, [(2, [a]), (2, [b, 99999]), (1, [-1])]))
if not os.fork():
    os.sched_setaffinity(0, [b])
    show(pool)
    os._exit(0)
os.wait()
"""


def test_workers_keep_to_their_cpus_and_within_a_forked_childs(two_nodes):
    a, b = two_nodes
    output = subprocess.check_output([sys.executable, "-c", AFFINITIES, str(a), str(b)], text=True)
    assert output.splitlines() == [f"{[a, b]} {[[a], [a, b], [b], [b]]}", f"{[b]} {[[b]] * 4}"]


@pytest.mark.parametrize("groups", [[(1, [])], [(3, [])], [(2, []), (0, [])], [(3, []), (-1, [])]])
def test_groups_must_add_up(groups):
    with pytest.raises(ValueError, match="groups"):
        _native.Pool(2, groups)


def test_memory_is_touched_from_the_nodes_cpus(two_nodes):
    class Part(bytearray):
        def __len__(self):
            if threading.current_thread() is not threading.main_thread():
                seen.append(os.sched_getaffinity(0))
            return 8

    seen, part, before = [], Part(b"\1" * 8), os.sched_getaffinity(0)
    mapping.touch_from(two_nodes[1:], [part, memoryview(b"")], 2)
    assert (part, seen, os.sched_getaffinity(0)) == (bytes(8), [{two_nodes[1]}], before)


def test_rows_are_placed_with_their_readers_and_no_bit_changes(two_nodes, smol_folder, monkeypatch):
    def touch_from(cpus, parts, threads):
        placed.append((cpus, parts))
        mapping.touch_from(cpus, parts, threads)

    def address(part):
        return np.frombuffer(part, np.uint8).ctypes.data

    placed = []
    monkeypatch.setattr(packing, "touch_from", touch_from)
    logits = [tokenloom.load(smol_folder, threads=threads).logits([5, 6, 7]).tobytes() for threads in (4, 1)]
    assert logits[0] == logits[1]
    (first_cpus, firsts), (second_cpus, seconds) = placed
    assert first_cpus + second_cpus == two_nodes
    parts = [part for pair in zip(firsts, seconds, strict=True) for part in pair if len(part)]
    assert address(parts[0]) % mmap.PAGESIZE == 0
    assert all(address(a) + len(a) == address(b) for a, b in itertools.pairwise(parts))
    # After the embedding come q, k and v, which are one product of 576, 192 and 192 rows, and then the output matrix.
    rows = [(len(a) // (2 * 576), len(b) // (2 * 576)) for a, b in zip(firsts[:5], seconds, strict=False)]
    assert rows == [(24576, 24576), (480, 96), (0, 192), (0, 192), (288, 288)]


def test_a_worker_helps_its_own_node_first(tmp_path, request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    native, program = Path(__file__).parents[2] / "native", tmp_path / "steal_order"
    sources = [Path(__file__).with_name("steal_order.cpp"), native / "pool.cpp"]
    subprocess.run(["c++", "-std=c++20", "-pthread", f"-I{native}", *sources, "-o", program], check=True)
    orders = [subprocess.check_output([program, worker], text=True, timeout=60).split() for worker in "014"]
    assert ["".join(order) for order in orders] == ["013579", "231579", "895713"]
