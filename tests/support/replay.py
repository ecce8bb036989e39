"""A Runtime whose programs run in tests/native/replay.cpp, built for another CPU or with sanitizers."""

import fcntl
import functools
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

from tokenloom import _native
from tokenloom.backends.cpu.runtime import Runtime

ROOT = Path(__file__).parents[2]
_HERE = [name for name, runs in _native.instruction_sets().items() if runs]
_MISSING = [name for name, runs in _native.instruction_sets().items() if not runs]

_SKIP = "-DUNSANITIZED=" + "|".join(_MISSING).replace("avx512bw", "avx512|avx512bw")
_SANITIZE = "-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize"
_STATIC = "-DCMAKE_EXE_LINKER_FLAGS=-static"
_CROSS = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", _STATIC]
BUILDS = {
    "x86": ["-DCMAKE_BUILD_TYPE=Release", "-DBOCHS_ROM=ON", _STATIC],
    "clang": ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_COMPILER=clang++"],
    "arm": ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++", *_CROSS],
    "asan": [_SKIP, f"{_SANITIZE}=address,undefined,float-cast-overflow -fno-sanitize-recover=all"],
    "tsan": [_SKIP, f"{_SANITIZE}=thread"],
}

_BOCHS = [sys.executable, str(ROOT / "tests/support/bochs.py"), str(ROOT / "build/replay-x86/bochs_rom")]
# The plainest CPU that has a set, so that an instruction from outside the set faults. Sapphire Rapids has them all.
_CPUS = {"avx512bw": "corei7_skylake_x", "avxvnni": "arrow_lake"}
_CPUS |= dict.fromkeys(["avx512vnni", "avx512vbmi"], "corei7_icelake_u")
# Sets that add one instruction to another, which tests/native/emulate_instructions.cpp can stand in for.
_TRAPPED = {"avx512bf16": "avx512vnni", "avxvnni": "avx2"}

# name: (build, emulator, instruction set)
TARGETS = {
    "arm-neon": ("arm", ["qemu-aarch64", "-cpu", "neoverse-n1"], "neon"),
    "arm-i8mm": ("arm", ["qemu-aarch64", "-cpu", "max,sve=off"], "i8mm"),
    "arm-without-dot-products": ("arm", ["qemu-aarch64", "-cpu", "cortex-a53"], "portable"),
    "x86-without-avx": ("x86", ["qemu-x86_64", "-cpu", "Nehalem"], "portable"),
    # Not qemu, whose conversions flush float16 subnormals in our float mode, as no CPU does.
    "x86-without-avx512": ("x86", [*_BOCHS, "corei7_haswell_4770"], "avx2"),
    **{f"bochs-{isa}": ("x86", [*_BOCHS, _CPUS.get(isa, "sapphire_rapids")], isa) for isa in _MISSING},
    **{f"{isa}-emulated": ("x86", [], f"{isa}-emulated") for isa in _MISSING if _TRAPPED.get(isa) in _HERE},
    **{f"asan-{isa}": ("asan", [], isa) for isa in _HERE},
    **{f"clang-{isa}": ("clang", [], isa) for isa in _HERE},
    "tsan": ("tsan", [], _HERE[-1]),
}


@functools.cache
def driver(build):
    folder = ROOT / "build" / f"replay-{build}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the tests run in several processes
        for command in (
            ["-S", ROOT, "-B", folder, "-G", "Ninja", *BUILDS[build]],
            ["--build", folder, "-j", os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", os.cpu_count())],
        ):
            result = subprocess.run(["cmake", *map(str, command)], capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
    return str(folder / "replay")


def supported_on(target):
    build, emulator, _ = TARGETS[target]
    return subprocess.check_output([*emulator, driver(build), "--list"], text=True).split()


def _text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def _arrays(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays(item)
    elif not isinstance(value, int | float | str | None):
        yield np.frombuffer(value, np.uint8)


class _Memory:
    """The arrays of a request, with overlapping ones merged into blocks, so that they overlap in the driver too."""

    def __init__(self, request):
        self.blocks = []  # [start address, end address, arrays]
        for array in sorted(_arrays(request), key=lambda a: (a.ctypes.data, -a.size)):
            start = array.ctypes.data
            if not self.blocks or start >= self.blocks[-1][1]:
                self.blocks.append([start, start, []])
            self.blocks[-1][1] = max(self.blocks[-1][1], start + array.size)
            self.blocks[-1][2].append(array)

    def encode(self):
        yield struct.pack("<Q", len(self.blocks))
        for start, end, arrays in self.blocks:
            data = np.empty(end - start, np.uint8)
            for array in arrays:
                data[array.ctypes.data - start :][: array.size] = array
            yield struct.pack("<QQ", end - start, any(a.flags.writeable for a in arrays)) + data.tobytes()

    def encode_args(self, args):
        fields = {name: value for name, value in args.items() if value is not None}
        yield struct.pack("<Q", len(fields))
        for name, value in fields.items():
            yield _text(name)
            if isinstance(value, int | float):
                yield b"i" + struct.pack("<q", value) if isinstance(value, int) else b"f" + struct.pack("<d", value)
            elif isinstance(value, str):
                yield b"s" + _text(value)
            elif isinstance(value, dict | list):
                items = [value] if isinstance(value, dict) else value
                yield b"l" + struct.pack("<Q", len(items))
                for item in items:
                    yield from self.encode_args(item)
            else:
                array = np.frombuffer(value, np.uint8)
                start = array.ctypes.data
                index = next(i for i, b in enumerate(self.blocks) if b[0] <= start and start + array.size <= b[1])
                yield b"m" + struct.pack("<4Q", index, start - self.blocks[index][0], array.size, array.flags.writeable)

    def update(self, read):
        for start, end, arrays in self.blocks:
            if writable := [array for array in arrays if array.flags.writeable]:
                data = np.frombuffer(read(end - start), np.uint8)
                for array in writable:
                    array[:] = data[array.ctypes.data - start :][: array.size]


class _Program:
    def __init__(self, runtime):
        self._runtime = runtime
        self._ops = []

    def add(self, op, args):
        self._ops.append((op, args))

    def run(self, step):
        self._runtime.replay(self._ops, step)


class ReplayRuntime(Runtime):
    def __init__(self, target, threads):
        build, emulator, self.isa = TARGETS[target]
        self.threads = 1 if emulator[:-1] == _BOCHS else threads
        self._command = [*emulator, driver(build), str(self.threads), self.isa]
        self._process = None

    def program(self):
        return _Program(self)

    def replay(self, ops, step):
        self._process = self._process or subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        request = {"ops": [args for _, args in ops], "step": step}
        memory = _Memory(request)
        self._process.stdin.write(
            b"".join([*memory.encode(), *memory.encode_args(request), *(_text(op) for op, _ in ops)])
        )
        self._process.stdin.flush()
        error = self._read(struct.unpack("<Q", self._read(8))[0])
        memory.update(self._read)
        if error:
            raise ValueError(error.decode())

    def _read(self, count):
        data = self._process.stdout.read(count)
        if len(data) < count:
            status, self._process = self._process.wait(), None
            raise AssertionError(f"the driver died with status {status}")
        return data

    def close(self):
        if self._process:
            self._process.communicate()
            assert self._process.returncode == 0  # sanitizers report leaks and races here
