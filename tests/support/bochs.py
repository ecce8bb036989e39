"""Runs a static, single-threaded Linux program in Bochs 3, which emulates what qemu cannot: AVX-512 and AMX.

usage: python bochs.py ROM CPU PROGRAM [ARGUMENT ...]

The emulated PC has no operating system. Its firmware, tests/native/bochs_rom.S, stops in Bochs's debugger at every
system call, and this script serves the few that the replay driver needs.
"""

import errno
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

UNPACKED = Path(__file__).resolve().parents[2] / "build/bochs/bochs"  # by tests/native/unpack_bochs.sh
MEMORY = 1 << 30
STACK = 8 << 20
PAGE = 4096
READ, WRITE, MPROTECT, BRK, GETPID, ARCH_PRCTL, FUTEX, EXIT_GROUP = 0, 1, 10, 12, 39, 158, 202, 231
SETTINGS = """
romimage: file={rom}
vgaromimage: file={rom}
cpu: model={cpu}, reset_on_triple_fault=0
memory: guest=1024, host=1024
display_library: term
sound: driver=dummy
magic_break: enabled=1
log: log
info: action=ignore
panic: action=fatal
"""


class Machine:
    def __init__(self, rom, cpu, folder):
        self._folder = folder
        self._commands = []
        (folder / "settings").write_text(SETTINGS.format(rom=rom, cpu=cpu))
        self.bochs = subprocess.Popen(
            [UNPACKED if UNPACKED.exists() else "bochs", "-q", "-debugger", "-f", "settings"],
            cwd=folder,
            env=os.environ | {"TERM": "dumb"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _put(self, name, data):
        (self._folder / name).unlink(missing_ok=True)  # Bochs may still have the old one open
        (self._folder / name).write_bytes(data)

    def _ask(self, command):
        """Runs the waiting commands and this one, and returns the registers."""
        self._put("script", "\n".join([*self._commands, command, "r", ""]).encode())
        self._commands.clear()
        print("source script", file=self.bochs.stdin, flush=True)
        output = ""
        for line in self.bochs.stdout:
            output += line
            if "flags" in line and "rip:" in output:
                return {name: int(value, 16) for name, value in re.findall(r"(r\w+) ?: (\w{8}_\w{8})", output)}
        log = self._folder / "log"
        sys.exit(f"Bochs stopped:\n{output}{log.read_text() if log.exists() else ''}")

    def run(self, **registers):
        self._commands += [f"set {name} = {value % 2**64:#x}" for name, value in registers.items()]
        return self._ask("c")

    def read(self, address, count):
        (self._folder / "out").unlink(missing_ok=True)
        self._ask(f'writemem "out" {address:#x} {count}')
        return (self._folder / "out").read_bytes()

    def write(self, address, data):
        for start in range(0, len(data), PAGE):  # loadmem puts every page of a longer file at the same address
            name = f"in{len(self._commands)}"
            self._put(name, data[start : start + PAGE])
            self._commands.append(f'loadmem "{name}" {address + start:#x}')


def load(machine, arguments):
    """Does what execve does. Returns the entry point, the stack pointer and the start of the heap."""
    image = Path(arguments[0]).read_bytes()
    entry, table, count = struct.unpack_from("<QQ16xH", image, 24)
    headers = [struct.unpack_from("<I4xQQ8xQQ", image, table + 56 * i) for i in range(count)]
    segments = [header[1:] for header in headers if header[0] == 1]
    for offset, address, stored, _ in segments:
        machine.write(address, image[offset : offset + stored])

    strings = [MEMORY - PAGE * (i + 1) for i in range(len(arguments))]
    for address, argument in zip(strings, arguments, strict=True):
        machine.write(address, os.fsencode(argument))
    # The auxiliary vector: where the program's headers are, their number, the page size and some "random" bytes.
    facts = [3, segments[0][1] + table, 5, count, 6, PAGE, 25, entry, 0, 0]
    words = [len(arguments), *strings, 0, 0, *facts]
    stack = strings[-1] - PAGE
    machine.write(stack, struct.pack(f"<{len(words)}Q", *words))
    end = max(address + size for _, address, _, size in segments)
    return entry, stack, end + -end % PAGE


def serve(machine, arguments):
    breakpoint_address = machine.run()["rip"]
    entry, stack, heap_end = load(machine, arguments)
    registers = machine.run(rcx=entry, rsp=stack, r11=2, rdx=0)
    while registers["rip"] == breakpoint_address:
        call, first, address, count = (registers[name] for name in ("rax", "rdi", "rsi", "rdx"))
        if call == READ:
            data = os.read(first, count)
            machine.write(address, data)
            result = len(data)
        elif call == WRITE:
            result = os.write(first, machine.read(address, count))
        elif call == BRK:  # it never shrinks, so new memory is always zero
            result = heap_end = first if heap_end < first < MEMORY - STACK else heap_end
        elif call == EXIT_GROUP:
            return first
        else:  # without mmap, malloc falls back on brk
            result = 0 if call in (MPROTECT, GETPID, ARCH_PRCTL, FUTEX) else -errno.ENOSYS
        registers = machine.run(rax=result)
    return f"{arguments[0]} faulted at {registers['rip']:#x}"


def main(rom, cpu, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(rom).resolve(), cpu, Path(folder))
        with machine.bochs:
            try:
                return serve(machine, arguments)
            finally:
                machine.bochs.kill()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
