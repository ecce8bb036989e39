"""Runs tests/portable on other platforms, under Wine and qemu."""

import re
import shutil

import pytest
from foreign import ROOT, arm_python, python_for, run, windows_wheel, wine

pytestmark = [pytest.mark.xdist_group("platforms"), pytest.mark.usefixtures("smol_folder")]


def on_drive(path):
    return "Z:" + str(path).replace("/", "\\")


def test_the_readmes_commands_on_windows(tmp_path, smol_folder):
    clone = tmp_path / "Zoë's clone"
    shutil.copytree(ROOT / "tests/portable", clone / "tests/portable", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "make.cmd", clone)
    with wine(tmp_path / "prefix") as (program, variables):
        variables |= {"WHEEL": on_drive(windows_wheel()), "PYTHON": on_drive(python_for("win-64") / "python.exe")}
        variables |= {"HF_HUB_CACHE": on_drive(smol_folder.parents[2]), "HF_HUB_OFFLINE": "1"}
        assert re.search("scatter|light", run(program, "cmd", "/c", r".\make demo", cwd=clone, **variables))
        assert re.search(r"\n\d+ passed in", run(program, "cmd", "/c", r".\make test", cwd=clone, **variables))


def test_the_wheel_on_arm():
    python = arm_python()
    found = run(python, "-c", "from tokenloom import _native; print(_native.instruction_sets())")
    assert found.strip() == str(dict.fromkeys(["portable", "neon", "i8mm"], True))
    assert re.search(r"\n\d+ passed, 1 skipped in", run(python, "-m", "pytest", "-q", ROOT / "tests/portable"))
