"""The kernels compile ahead of time, and fit. `--full` takes every format and every way that tuning may choose."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
KERNELS = {"one_token", "tiled", "decode", "finish", "prepare", "attend", "merge", "normalise"}
LEAST_SHARED_MEMORY = 99 * 1024  # of any GPU since Ampere


@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile(capability, request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_kernels", capability, *["all"] * request.config.getoption("full")]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert [kernel for kernel in kernels if kernel["shared"] > LEAST_SHARED_MEMORY] == []
    assert [kernel for kernel in kernels if kernel["stack"] and kernel["name"] != "attend"] == []
