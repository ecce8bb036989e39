"""Folders that each format's own library wrote, against the weights that it decodes from them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.upstream_writers import CASES, IDS, LIBRARIES

import tokenloom

pytestmark = pytest.mark.xdist_group("upstream-writers")


@pytest.fixture(scope="module")
def written(request, tmp_path_factory):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    site, folder = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("written")
    install = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install, "--target", site, *LIBRARIES], check=True)
    settings = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TORCHDYNAMO_DISABLE": "1"}
    settings["PYTHONPATH"] = os.pathsep.join(map(str, [Path(__file__).parents[1], site]))
    subprocess.run([sys.executable, "-m", "support.upstream_writers", folder], env=os.environ | settings, check=True)
    return folder


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("name", CASES)
def test_logits_match_the_librarys_own(written, name):
    with tokenloom.load(written / name, precision="exact") as model:
        np.testing.assert_allclose(model.logits(IDS), np.load(written / f"{name}.npy"), atol=1e-3)
