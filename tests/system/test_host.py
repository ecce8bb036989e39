"""Threads, memory and instruction sets, on described machines."""

import os
import resource
import sys
from pathlib import Path
from types import SimpleNamespace

import platformdirs
import pytest
from platformdirs.macos import MacOS
from platformdirs.unix import Unix

import tokenloom
from tokenloom import _native
from tokenloom.backends.cpu.runtime import choose_isa
from tokenloom.system import host, macos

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
        (V2 | {"pod/memory.max": "max", "pod/memory.high": "3000", "pod/memory.stat": "anon 1000\n"}, 2000),
        (V2 | {"pod/memory.max": "5000", "pod/box/memory.high": "6000", "pod/memory.high": "max"}, 5000),
        (V2 | {"pod/memory.high": "3000", "pod/memory.stat": "anon 3500\n"}, 0),
        (V2 | {"pod/memory.max": "5000", "pod/memory.stat": "anon 1000\nfile 3000\nshmem 500\n"}, 3500),
        (V1 | {"memory/box/memory.limit_in_bytes": "5000", "memory/box/memory.stat": "total_rss 0 shmem 9"}, 5000),
    ],
)
def test_available_memory(tmp_path, files, available):
    meminfo = {"proc/meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n"}
    assert host.available_memory(machine(tmp_path, files | meminfo)) == available


@pytest.mark.parametrize(
    ("free", "files", "available", "short"), [(4_000, 300_000, 305_000, False), (4_000, 9_000, 14_000, True)]
)
def test_a_macs_cached_files_are_available(tmp_path, monkeypatch, free, files, available, short):
    values = {"hw.memsize": 2**34, "vm.pagesize": 2**14, "vm.page_free_count": free, "vm.page_purgeable_count": 1_000}
    values |= {"vm.page_pageable_external_count": files, "vm.page_pageable_internal_count": 500_000}
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(macos, "text", lambda name: values[name].to_bytes(8, "little").rstrip(b"\0"))
    assert (host.available_memory(tmp_path), host.is_short_of_memory(tmp_path)) == (available * 2**14, short)


@pytest.mark.parametrize(("commit", "available"), [(2**35, 2**33), (2**20, 2**20)])
def test_windows_has_no_more_available_than_it_will_commit(tmp_path, monkeypatch, commit, available):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(host, "soft_limit", lambda kind: None)
    monkeypatch.setattr(host, "windows", SimpleNamespace(memory_status=lambda: (2**34, 2**33, commit)), raising=False)
    assert (host.available_memory(tmp_path), host.is_short_of_memory(tmp_path)) == (available, False)


@pytest.mark.parametrize(("system", "folder"), [("unix", ".cache/tokenloom"), ("macos", "Library/Caches/tokenloom")])
def test_the_cache_is_where_the_system_keeps_caches(monkeypatch, system, folder):
    described = {"unix": Unix, "macos": MacOS}[system]
    monkeypatch.setattr(platformdirs, "PlatformDirs", described)
    for name in "TOKENLOOM_CACHE", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    assert host.cache_folder() == Path.home() / folder


def group(limit, size, **held):
    statistics = "".join(f"{name} {int(gigabytes * 1e9)}\n" for name, gigabytes in held.items())
    return V2 | {f"pod/memory.{limit}": str(int(size * 1e9)), "pod/memory.stat": statistics}


@pytest.mark.parametrize(
    ("total", "available", "files", "short"),
    [
        (21, 1.2, {}, False),
        (21, 0.9, {}, True),
        (4, 0.4, {}, True),
        (1000, 5, {}, False),
        (1000, 4, {}, True),
        (21, 20, group("max", 0.25, anon=0.2), False),
        (21, 20, group("max", 0.25, anon=0.23), True),
        (21, 20, group("high", 8, anon=7.6), True),
        (21, 20, group("max", 8, anon=1, file=7, file_mapped=7), False),  # the weights are a mapped file
        (21, 20, group("max", 8, anon=1, file=7, shmem=7), True),
        (21, 0.9, group("max", 8, anon=1), True),
    ],
)
def test_memory_is_short_by_the_size_of_the_machine_or_group(tmp_path, total, available, files, short):
    meminfo = f"MemTotal: {int(total * 1e6)} kB\nMemFree: 9 kB\nMemAvailable: {int(available * 1e6)} kB\n"
    assert host.is_short_of_memory(machine(tmp_path, files | {"proc/meminfo": meminfo})) == short


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_reserved_address_space_is_not_available_and_is_no_shortage(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**30 if kind == limit else resource.RLIM_INFINITY,) * 2)
    files = {"proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB\n"}
    root = machine(tmp_path, files | {"proc/self/status": "VmSize: 1048576 kB\nVmData: 1048576 kB\n"})
    assert (host.available_memory(root), host.is_short_of_memory(root)) == (0, False)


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
