"""A release, built from a clean clone and installed as users install it. It compiles three times."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from support import vocabularies
from support.format_cases import case, source

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
VERSION = PROJECT["project"]["version"]
UV = [sys.executable, "-m", "uv", "--quiet"]
COMMAND_TESTS = [
    "tests/cli/test_cli.py",
    "tests/loading/test_hub.py",
    "tests/cli/test_chat_terminal.py",
    "tests/cli/test_shells.py",
]
NEEDS_TRANSFORMERS = "unknown_family"

pytestmark = pytest.mark.xdist_group("install")  # on one worker, which builds each thing once


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    return result.stdout


def rerun(*arguments, **variables):
    run(sys.executable, HERE / "rerun.py", *arguments, cwd=ROOT, **variables)


def tracked(repository):
    return run("git", "ls-files", "-z", cwd=repository).split("\0")[:-1]


def pinned(requirements):
    return [requirement.replace(">=", "==") for requirement in requirements]


def overlay(folder, *arguments):
    run(*UV, "pip", "install", "--python", sys.executable, "--compile-bytecode", "--target", folder, *arguments)


class Environment:
    def __init__(self, folder):
        run(sys.executable, "-m", "venv", folder)
        self.folder, self.python, self.log = folder, folder / "bin/python", folder.with_suffix(".log")

    def pip_install(self, *arguments, **variables):
        pip = [self.python, "-m", "pip", "install", "--no-cache-dir", "--log", self.log]
        run(*pip, *arguments, cwd=self.folder, **variables)
        return self

    def script(self, name, *arguments):
        return run(self.python, HERE / name, *arguments, cwd=self.folder)

    @property
    def extension(self):
        (path,) = self.folder.glob("lib/*/site-packages/tokenloom/_native.*so")
        return path


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in tracked(ROOT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *arguments, cwd=folder)
    (folder / "src/tokenloom/stray.py").touch()
    return folder


@pytest.fixture(scope="module")
def dist(repository):
    """The sdist, and the wheel that GCC builds from it."""
    run("make", "dist", f"PYTHON={sys.executable}", cwd=repository, CXX="g++")
    return {path.suffix: path for path in (repository / "dist").iterdir()}


@pytest.fixture(scope="module")
def from_wheel(dist, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel")).pip_install(dist[".whl"])


@pytest.fixture(scope="module")
def from_sdist(dist, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("sdist")).pip_install(dist[".gz"], CXX="clang++")


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    """With the oldest build tools."""
    environment = Environment(tmp_path_factory.mktemp("git"))
    environment.pip_install(*pinned(PROJECT["build-system"]["requires"]), "cmake", "ninja")
    path = f"{environment.folder}/bin{os.pathsep}{os.environ['PATH']}"
    return environment.pip_install("--no-build-isolation", f"git+{repository.as_uri()}", PATH=path)


@pytest.fixture(scope="module")
def with_extras(repository, dist, tmp_path_factory):
    def install(resolution, *extras):
        environment = Environment(tmp_path_factory.mktemp(resolution))
        install = [*UV, "pip", "install", "--python", environment.python, "--compile-bytecode"]
        flags = [f"--resolution={resolution}", *(f"--extra={extra}" for extra in extras)]
        run(*install, *flags, "--requirements", repository / "pyproject.toml")
        run(*install, "--no-deps", dist[".whl"])
        return environment

    return install


@pytest.fixture(scope="module")
def assert_same_tour(toy, tmp_path_factory):
    """Compares an install with the development one, which the other tests check."""
    pieces = shutil.copytree(source("even"), tmp_path_factory.mktemp("pieces") / "model")
    for path in pieces.glob("tokenizer*"):
        path.unlink()
    vocabularies.write_sentencepiece(pieces / "tokenizer.model", 397)
    models = [source("even"), pieces, *map(toy, ["llama", "gemma4-moe", "gpt-oss", "qwen3.5-moe"])]
    models += [case(name).folder for name in ("gguf-k", "gguf-split", "act-order-3", "awq", "pytorch", "meta-llama3")]
    expected = json.loads(run(sys.executable, HERE / "tour.py", *models))

    def check(environment):
        results = json.loads(environment.script("tour.py", *models))
        assert [name for name in expected if results[name] != expected[name]] == []

    return check


def test_the_sdist_holds_the_tracked_files(repository, dist):
    with tarfile.open(dist[".gz"]) as archive:
        names = {name.removeprefix(f"tokenloom-{VERSION}/") for name in archive.getnames()}
    assert names == {name for name in tracked(repository) if not name.startswith((".ci/", ".github/"))} | {"PKG-INFO"}


def test_the_wheel_holds_the_package_and_one_extension(repository, dist):
    with zipfile.ZipFile(dist[".whl"]) as archive:
        names = {name for name in archive.namelist() if not name.startswith(f"tokenloom-{VERSION}.dist-info/")}
    (extension,) = (name for name in names if name.endswith(".so"))
    assert names - {extension} == {name.removeprefix("src/") for name in tracked(repository) if name.startswith("src/")}
    assert {"tokenloom/py.typed", "tokenloom/_native.pyi", "tokenloom/server/page/index.html"} < names


@pytest.mark.usefixtures("smol_folder")
@pytest.mark.parametrize("way", ["from_wheel", "from_sdist", "from_git"])
def test_each_way_to_install_generates_the_same_bits(request, way, assert_same_tour):
    environment = request.getfixturevalue(way)
    assert run(environment.folder / "bin/tokenloom", "--version") == f"tokenloom {VERSION}\n"
    assert environment.script("smoke.py") == "The capital of France is Paris.\n"
    assert_same_tour(environment)


def test_the_base_install_is_small_and_has_no_pytorch(from_wheel):
    listed = json.loads(run(from_wheel.python, "-m", "pip", "list", "--format=json"))
    names = {package["name"].lower() for package in listed}
    assert "tokenizers" in names
    assert not names & {"torch", "triton", "transformers", "fastapi", "ray"}
    assert int(run("du", "-sk", from_wheel.folder).split()[0]) * 1024 <= 250e6


def test_clangs_extension_passes_the_tests(from_sdist):
    assert "The CXX compiler identification is Clang" in from_sdist.log.read_text()
    rerun("--extension", from_sdist.extension, "tests/native", "tests/test_same_bits.py", "tests/test_generation.py")


@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
def test_the_oldest_and_the_newest_dependencies(with_extras, resolution, assert_same_tour):
    """The development environment has neither, since transformers has bounds of its own."""
    environment = with_extras(resolution, "server")
    assert_same_tour(environment)
    rerun(
        "--python", environment.python, *COMMAND_TESTS, "tests/server", "tests/api", "-k", f"not {NEEDS_TRANSFORMERS}"
    )


def test_the_oldest_dependencies_with_ray(with_extras):
    python = with_extras("lowest-direct", "ray").python
    rerun("--python", python, "--full", "tests/batch/test_ray.py", "-k", "local_ray or manuals_examples")


def test_the_oldest_libraries_of_text_and_terminals(tmp_path):
    """For the tests that call them inside pytest, where transformers needs newer versions of the rest."""
    held = ("huggingface_hub", "numpy", "regex", "tokenizers")
    overlay(
        tmp_path, "--no-deps", *pinned(each for each in PROJECT["project"]["dependencies"] if not each.startswith(held))
    )
    tests = {
        "cli": "cli_messages chat chat_markdown",
        "chat": "templates tools",
        "text": "tokenizers",
        "grammar": "constraints",
    }
    paths = [f"tests/{folder}/test_{name}.py" for folder, names in tests.items() for name in names.split()]
    rerun(*paths, PYTHONPATH=str(tmp_path))


def test_the_oldest_transformers_and_triton(tmp_path):
    """Over the development environment's PyTorch, since another would bring gigabytes of CUDA."""
    wanted = [each for each in PROJECT["project"]["optional-dependencies"]["torch"] if not each.startswith("torch")]
    overlay(tmp_path, *pinned(wanted), "numpy<2.4")  # Triton 3.6's interpreter fails on later ones
    kernels = [f"tests/backends/torch/test_triton_{name}.py" for name in ("kernels", "compiles")]
    rerun("tests/backends/transformers/test_transformers_backend.py", *kernels, PYTHONPATH=str(tmp_path))
