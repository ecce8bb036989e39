import functools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"

from hypothesis import HealthCheck, settings
from support import encoder_toys, picture_toys, replay, toys
from support.gpu import DEVICE, ON_GPU

import tokenloom
from benchmarks.models import SMALL
from tokenloom import _native
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint import hub

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C ignored

NATIVE_ISAS = [name for name, runs in _native.instruction_sets().items() if runs]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run native code under emulators, sanitizers and Clang")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("backends"):
        metafunc.parametrize("backend_in_use", marker.args, indirect=True)
    if "runtime" in metafunc.fixturenames:
        replayed = list(replay.TARGETS) if metafunc.config.getoption("full") else []
        metafunc.parametrize("runtime", NATIVE_ISAS + replayed, indirect=True, scope="session")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps packed weights out of the user's own folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENLOOM_CACHE", str(tmp_path_factory.mktemp("tokenloom-cache")))
        yield


@pytest.fixture(autouse=True)
def backend_in_use(request, monkeypatch):
    """Makes `tokenloom.load` use each back end that a `backends` marker names, on a GPU if there is one."""
    if (name := getattr(request, "param", "native")) != "native":
        load = functools.partial(tokenloom.load, backend=name, device=DEVICE, threads=1)
        monkeypatch.setattr(tokenloom, "load", load)
        if ON_GPU:  # tuning every toy's shapes would take too long
            monkeypatch.setattr("tokenloom.backends.torch.kernels.tuning.gpu_name", lambda device: None)
    return name


@pytest.fixture(scope="session")
def runtime(request):
    """Three threads, on each instruction set that can be run."""
    if request.param in NATIVE_ISAS:
        yield Runtime(3, request.param)
    else:
        replayed = replay.ReplayRuntime(request.param, 3)
        yield replayed
        replayed.close()


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """The folder of a toy model, by name. Do not change it."""
    return _written_once(toys.write_toy, tmp_path_factory)


def _written_once(write, tmp_path_factory):
    @functools.cache
    def folder(name):
        write(name, path := tmp_path_factory.mktemp(name))
        return path

    return folder


@pytest.fixture(scope="session")
def encoder_toy(tmp_path_factory):
    return _written_once(encoder_toys.write, tmp_path_factory)


@pytest.fixture(scope="session")
def picture_toy(tmp_path_factory):
    return _written_once(picture_toys.write, tmp_path_factory)


@pytest.fixture
def copy_of(toy, tmp_path):
    return lambda name: Path(shutil.copytree(toy(name), tmp_path / name))


@pytest.fixture
def model(toy):
    with tokenloom.load(toy("llama")) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def smol_folder():
    return hub.fetch(SMALL, None, weights=True, vet=lambda folder: None)


@pytest.fixture(scope="session")
def gpt2_folder():
    return hub.fetch("openai-community/gpt2", None, weights=True, vet=lambda folder: None)


@pytest.fixture(scope="session")
def smol(smol_folder):
    return tokenloom.load(smol_folder, precision="exact")


@pytest.fixture(scope="session")
def gpt2(gpt2_folder):
    return tokenloom.load(gpt2_folder, precision="exact")


@pytest.fixture(scope="session")
def shared():
    """Outside test material, kept beside the repository."""
    path = Path(__file__).parents[2] / "shared"
    if not (path / "checkpoints").exists():
        pytest.skip("no outside test material")
    return path
