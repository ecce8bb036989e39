"""The version, what a command imports, and Tab in real shells, set up as the manual says."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pexpect
import pytest

import tokenloom
from tokenloom.cli.group import NAMES, commands

ROOT = Path(__file__).parents[2]
LIST_IMPORTS = (
    "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from tokenloom.cli import main; main()"
)
COMPLETIONS = {
    "gen": "generate",
    "generate wov": "generate woven.gguf",
    "generate x --precision e": "generate x --precision exact",
    "quantize x --outp": "quantize x --output",
    "quantize x -o wa": "quantize x -o warp",
    "batch x wov": "batch x woven.gguf",
}


def imports(*arguments, **variables):
    command = [sys.executable, "-c", LIST_IMPORTS, *map(str, arguments)]
    return set(subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()[-1].split())


def test_the_version(capsys):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    commands.main(["--version"], "tokenloom", standalone_mode=False)
    assert capsys.readouterr().out == f"tokenloom {version}\n"
    assert tokenloom.__version__ == version


def test_generate_imports_no_other_command_and_no_feature_that_it_does_not_use(toy):
    found = imports("generate", toy("llama"), "Hi", "--max-tokens", 1)
    assert {"tokenloom.cli.generate", "tokenloom.loading.loader"} < found
    unused = [f"cli.{name}" for name in NAMES if name != "generate"]
    unused += ["batch", "evaluate", "quantizer", "server", "chat.replies", "grammar.compiler", "checkpoint.gguf"]
    assert all(find_spec(f"tokenloom.{name}") for name in unused)
    assert not found & {f"tokenloom.{name}" for name in unused}
    assert not found & {"asyncio", "difflib", "importlib.metadata", "llguidance", "sentencepiece", "subprocess"}


def test_help_and_tab_import_no_engine():
    for found in (
        imports("--help"),
        imports(_TOKENLOOM_COMPLETE="bash_complete", COMP_WORDS="tokenloom", COMP_CWORD="1"),
    ):
        assert {f"tokenloom.cli.{name}" for name in NAMES} < found
        assert not found & {"tokenloom.model", "tokenloom._native", "tokenizers", "rich", "numpy"}


@pytest.fixture
def shell(request, tmp_path):
    """The manual's line for a shell, and how to start it in a folder with a file and a folder."""
    if not shutil.which(request.param):
        pytest.skip(f"no {request.param}")
    (tmp_path / "woven.gguf").touch()
    (tmp_path / "warp").mkdir()
    manual = (ROOT / "docs/install.md").read_text()
    line = re.search(rf"^(.*{request.param}_source.*?) +#", manual, re.MULTILINE)[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    return line, {"cwd": tmp_path, "env": environment | {"PATH": path, "HOME": str(tmp_path), "TERM": "xterm"}}


@pytest.mark.parametrize(
    ("shell", "command", "before"),
    [("bash", "bash --norc", ":"), ("zsh", "zsh -f", "bindkey -e; autoload compinit; compinit -uD")],
    indirect=["shell"],
    ids=["bash", "zsh"],
)
def test_tab_at_a_prompt(shell, command, before):
    line, options = shell
    with pexpect.spawn(command, encoding="utf-8", timeout=120, **options) as child:
        child.sendline(f"{before}; {line}; PS1=re''ady:")
        for typed, expected in COMPLETIONS.items():
            child.expect("ready:")
            child.sendline(f"tokenloom {typed}\t\x01echo sh''own ")  # Ctrl-A goes back to the start of the line
            child.expect(r"shown tokenloom (.*?)/?\r\n")
            assert child.match[1] == expected
        child.sendline("exit")


@pytest.mark.parametrize("shell", ["fish"], indirect=True)
def test_tab_in_fish(shell):
    line, options = shell
    script = "\n".join([line, *(f"complete --do-complete 'tokenloom {typed}'" for typed in COMPLETIONS)])
    offered = subprocess.check_output(["fish", "-c", script], text=True, **options).splitlines()
    assert [each.split("\t")[0].rstrip("/") for each in offered] == [line.split()[-1] for line in COMPLETIONS.values()]
