"""Pythons of other platforms, run by Wine and qemu, and wheels that are cross-compiled for them.

All is kept in build/foreign, so that a second run compiles only what has changed.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
STORE = ROOT / "build/foreign"
BUILD_TOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, **pipes)
    output = result.stdout.decode(errors="replace")
    assert result.returncode == 0, output[-12000:]
    return output


def python_for(platform):
    if not (folder := STORE / platform).exists():
        run("micromamba", "create", "-qyp", folder, "--platform", platform, "-c", "conda-forge", "python=3.12", "pip")
    return folder


def cross_compile(platform, suffix, *definitions):
    tools, folder = python_for("linux-64") / "bin", STORE / f"{platform}-build"
    pip = [tools / "python", "-m", "pip", "--quiet"]
    run(*pip, "install", "cmake", "ninja", *(each.partition(";")[0] for each in BUILD_TOOLS))
    shutil.rmtree(folder / "dist", ignore_errors=True)
    run(
        *(*pip, "wheel", "--no-deps", "--no-build-isolation", "-C", f"build-dir={folder}", "-w", folder / "dist", ROOT),
        PATH=f"{tools}{os.pathsep}{os.environ['PATH']}",
        CMAKE_ARGS=" ".join(f"-D{each}" for each in definitions),
        SETUPTOOLS_EXT_SUFFIX=suffix,
        _PYTHON_HOST_PLATFORM=platform,
    )
    (wheel,) = (folder / "dist").iterdir()
    return wheel


def windows_wheel():
    """Zig's cache needs a kind of lock that Wine 10 lacks, so its Linux build compiles, by the same toolchain file."""
    python = python_for("win-64")
    return cross_compile(
        *("win-amd64", ".cp312-win_amd64.pyd", "CMAKE_SYSTEM_NAME=Windows", "CMAKE_SYSTEM_PROCESSOR=AMD64"),
        "CMAKE_TOOLCHAIN_FILE=native/zig.cmake",
        f"Python_INCLUDE_DIR={python}/include",
        f"Python_LIBRARY={python}/libs/python312.lib",
        f"Python_SABI_LIBRARY={python}/libs/python3.lib",
    )


@contextlib.contextmanager
def wine(prefix):
    """Yields the program, and the variables that it needs."""
    programs = (folder := ROOT / "build/wine") / "usr/lib/wine"
    if not (folder / "unpacked").exists():
        run(ROOT / "tests/install/unpack_wine.sh")
    # NumPy needs Microsoft's own C library, which conda's Python brings.
    variables = {"WINEPREFIX": str(prefix), "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=", "WINEDEBUG": "-all"}
    variables["LC_ALL"] = "C.UTF-8"
    quiet = {"env": os.environ | variables, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    prefix.mkdir(exist_ok=True)
    subprocess.run([programs / "wineserver", "--persistent"], check=True, **quiet)
    try:
        subprocess.run([programs / "wine64", "wineboot"], check=True, **quiet)  # its services would hold a pipe open
        yield programs / "wine64", variables
    finally:
        subprocess.run([programs / "wineserver", "--kill"], **quiet)


def arm_python():
    """Returns a script that acts as an Arm Python, in its own subprocesses too, with a new wheel installed."""
    folder = python_for("linux-aarch64")
    (python := folder / "bin/emulated").write_text(
        f'#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0" "{folder}/bin/python3.12" "$@"\n'
    )
    python.chmod(0o755)
    wheel = cross_compile(
        *("linux-aarch64", ".cpython-312-aarch64-linux-gnu.so", "CMAKE_SYSTEM_NAME=Linux"),
        *("CMAKE_SYSTEM_PROCESSOR=aarch64", "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"),
        f"Python_INCLUDE_DIR={folder}/include/python3.12",
    )
    wanted = "--reinstall-package=tokenloom", f"{wheel}[server]", "pytest", "pytest-timeout"
    run(sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", python, *wanted)
    run(STORE / "linux-64/bin/python", "-m", "compileall", "-qq", folder / "lib/python3.12/site-packages/tokenloom")
    return python
