"""Times a Python process, and measures its peak memory."""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple


class Measured(NamedTuple):
    seconds: float  # to the first byte of output
    peak_bytes: int  # resident
    output: str


def measure(*arguments: object) -> Measured:
    """Runs a command under a small go-between, since a process's peak memory starts from its parent's."""
    command = [sys.executable, "-S", __file__, *map(str, arguments)]
    watcher = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if watcher.returncode:
        sys.exit(watcher.returncode)
    return Measured(*json.loads(watcher.stdout))


def _watch(arguments: list[str]) -> Measured:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read(1)
        seconds = time.perf_counter() - start
        output += process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(arguments)} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured(seconds, peak, output.decode(errors="replace"))


if __name__ == "__main__":
    print(json.dumps(_watch(sys.argv[1:])))
