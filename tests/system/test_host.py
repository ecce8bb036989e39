"""Threads, memory and instruction sets, on described machines."""

import os

import pytest

import tokenloom
from tokenloom import _native
from tokenloom.backends.cpu.runtime import choose_isa
from tokenloom.system import host

V2 = {"proc/self/cgroup": "0::/pod/box\n"}
V1 = {"proc/self/cgroup": "4:memory:/box\n3:cpu,cpuacct:/box\n"}


def machine(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 8),
        (V2 | {"pod/box/cpu.max": "max 100000"}, 8),
        (V2 | {"pod/box/cpu.max": "400000 100000"}, 4),
        (V2 | {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "290000 100000"}, 2),
        (V2 | {"cpu.max": "50000 100000"}, 1),
        (V2 | {"cpu.max": "6400000 100000"}, 8),
        (V1 | {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1 | {"cpu/box/cpu.cfs_quota_us": "-1", "cpu/box/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_are_the_least_of_affinity_and_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert host.usable_cpus(machine(tmp_path, files)) == cpus


@pytest.mark.parametrize(
    ("files", "available"),
    [
        (V2 | {"pod/memory.max": "max"}, 8192),
        (V2 | {"pod/memory.max": "5000", "pod/memory.stat": "anon 1000\nfile 3000\n"}, 4000),
        (V1 | {"memory/box/memory.limit_in_bytes": "5000", "memory/box/memory.stat": "total_rss 2000\n"}, 3000),
    ],
)
def test_available_memory(tmp_path, files, available):
    meminfo = {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n"}
    assert host.available_memory(machine(tmp_path, files | meminfo)) == available


@pytest.mark.parametrize(
    ("runs", "cap", "chosen"),
    [
        (5, "", "avx512vnni"),
        (5, "avx512bf16", "avx512bf16"),
        (5, "AVX2", "avx2"),
        (4, "avx512", "avx512vnni"),
        (3, "avx512", "avx512bw"),
        (2, "avx512bf16", "avx2"),
        (1, "", "portable"),
        (4, "neon", "portable"),
    ],
)
def test_the_best_kernels_that_run_and_pay_are_chosen(monkeypatch, runs, cap, chosen):
    names = ["portable", "avx2", "avx512bw", "avx512vnni", "avx512bf16"]
    monkeypatch.setattr(_native, "instruction_sets", lambda: {name: i < runs for i, name in enumerate(names)})
    monkeypatch.setattr(_native, "pays", lambda name: name != "avx512bf16")
    monkeypatch.setenv("TOKENLOOM_ISA", cap)
    assert choose_isa() == chosen


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_ISA", "sse9")
    with pytest.raises(tokenloom.ArgumentError, match=r"'sse9', but must be one of .*avx2"):
        choose_isa()


@pytest.mark.parametrize("before", [None, "", "old"])
def test_a_variable_is_put_back(monkeypatch, before):
    monkeypatch.delenv("LOOM", raising=False) if before is None else monkeypatch.setenv("LOOM", before)
    with host.with_variable("LOOM", "new"):
        assert os.environ["LOOM"] == "new"
    assert os.environ.get("LOOM") == before
