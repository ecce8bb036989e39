"""The examples in the README and the docs run, their links lead somewhere, and the references are complete."""

import dataclasses
import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import family_table, format_cases, formats, gguf_files, manual, references, toys
from support.adapters import write_adapter
from support.commands import run_command
from support.manual import PAGES, ROOT

import tokenloom
from tokenloom.cli.group import commands
from tokenloom.options import Options

TEXT = "".join(f"Thread {n} of the warp passes over thread {n * 7 % 31} of the weft.\n" for n in range(60))
NOT_CODE = ("", "text", "json", "jsonl", "csv")
EXCUSE = "Put <!-- not run: WHY --> or <!-- run by tests/FILE.py --> on the line above this block"
EVERY_PAGE = pytest.mark.parametrize("page", PAGES)


@pytest.fixture(scope="module")
def props(tmp_path_factory):
    """The models and files that the examples name, as toys."""
    folder, llama, bare = tmp_path_factory.mktemp("props"), format_cases.source("llama"), format_cases.case("bare-4")
    (folder / "models").mkdir()
    (folder / "MODEL").symlink_to(llama)
    write_adapter(toys.oracle(llama), folder / "my-lora")
    toys.write_toy("llama", folder / "my-model", hidden_size=64, intermediate_size=96, num_attention_heads=4)
    gguf_files.write_gguf(llama, folder / "model.Q4_0.gguf", ["F16"])
    (folder / "models/smollm2-Q4_K_M.gguf").symlink_to(folder / "model.Q4_0.gguf")
    (folder / "models/llama-7b-gptq").symlink_to(format_cases.case("autogptq-4").folder)
    (folder / "models/bloom-7b").symlink_to(bare.source)
    (folder / "bloom7b-4bit-128g.pt").symlink_to(bare.folder / formats.BARE_FILE)
    for name, text in {"text.txt": TEXT, "wiki.test.raw": TEXT, "wikitext-2-raw.test.txt": TEXT[:100]}.items():
        (folder / name).write_text(text)
    return folder


def simple_commands(code):
    """For each line, its arguments if it only runs `tokenloom`, and otherwise None."""
    for line in filter(str.strip, code.replace("\\\n", " ").splitlines()):
        needs_a_shell = re.search(r"[|<>&;$*`]", re.sub(r"'[^']*'|\"[^\"$]*\"|#.*", "", line))
        yield shlex.split(line, comments=True)[1:] if line.startswith("tokenloom ") and not needs_a_shell else None


def run_shell(code):
    assert not re.search(r"\b(pipx?|uv|apt-get|git|make|ray) (install|tool|clone|start|stop)\b|^make ", code, re.M), (
        EXCUSE
    )
    if None in (lines := list(simple_commands(code))):
        subprocess.run(["bash", "-eo", "pipefail", "-c", code], stdin=subprocess.DEVNULL, check=True)
    else:
        for arguments in lines:
            assert run_command(arguments, stdin=b"Hi\n") == 0, arguments


@pytest.mark.filterwarnings("ignore:.*read this folder", "ignore:Rows of")  # a toy has odd widths
@pytest.mark.usefixtures("smol_folder", "gpt2_folder")
@pytest.mark.parametrize("page", [page for page in PAGES if manual.blocks(page)])
def test_examples(page, props, tmp_path, monkeypatch, capfd):
    """A page's examples run in order, in one folder."""
    for prop in props.iterdir():
        (tmp_path / prop.name).symlink_to(prop)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tokenloom.system.host.usable_cpus", lambda: 1)  # the other tests have the rest
    monkeypatch.setattr("tokenloom.quantizer.settings._SAMPLES", 2)
    monkeypatch.setattr("tokenloom.quantizer.settings._SAMPLE_LENGTH", 32)
    variables = {}
    for comment, language, code in manual.blocks(page):
        if language == "json":
            json.loads(code)
        if comment or language in NOT_CODE:
            continue
        assert language in ("python", "sh"), EXCUSE
        exec(code, variables) if language == "python" else run_shell(code)
        assert capfd.readouterr().out.strip() or language == "sh", code


@EVERY_PAGE
def test_examples_that_are_excused_say_why_and_still_parse(page):
    for comment, language, code in (block for block in manual.blocks(page) if block.comment):
        if test := re.fullmatch(r"run by (tests/\S+\.py)", comment):
            assert page in (ROOT / test[1]).read_text()
        else:
            assert re.match(r"not run: \w", comment), comment
        if language == "python":
            compile(code, page, "exec")
        for arguments in filter(None, simple_commands(code) if language == "sh" else ()):
            if not arguments[0].startswith("-"):
                commands.commands[arguments[0]].make_context(arguments[0], arguments[1:])


@EVERY_PAGE
def test_the_targets_benchmarks_and_files_that_are_named_exist(page):
    text = manual.text(page)
    for target in re.findall(r"(?m)(?:^|`)make ([\w-]+)", text):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for name, flags in re.findall(r"python -m benchmarks\.(\w+)([^`\n]*)", text):
        source = (ROOT / f"benchmarks/{name}.py").read_text()
        assert [flag for flag in re.findall(r"--[\w-]+", flags) if f'"{flag}"' not in source] == []
    if page in ("architecture.md", "contributing.md", "adding-a-family.md"):
        for path in re.findall(r"`(\w[\w/]*(?:/|\.py|\.h|\.cpp))`", text):
            assert any((ROOT / base / path).exists() for base in ("", "src/tokenloom", "src/tokenloom/models")), path


@pytest.mark.parametrize("page", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]*)\)", manual.without_blocks(page.read_text())):
        target, _, anchor = link.partition("#")
        assert (page.parent / target).exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", manual.prose(Path(target).name or page.name))
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", manual.text("README.md").partition("## Manual")[2])
    assert {"README.md", *listed} == set(PAGES)


def test_the_generated_parts_are_up_to_date():
    assert references.COMMANDS_PAGE.read_text() == references.commands_page(), references.MARK
    assert family_table.table() in family_table.PAGE.read_text(), references.MARK


def python_section(title):
    return manual.text("python.md").partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def python_row(start):
    (row,) = re.findall(rf"(?m)^\| `{start}.*", manual.text("python.md"))
    return row


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [each.name for each in listed if each.name != "self" and each.kind != each.VAR_KEYWORD]


def test_the_python_reference_has_every_name_and_option():
    assert manual.unnamed(tokenloom.__all__, manual.text("python.md")) == []
    assert manual.unnamed(Options.__annotations__, python_section("Options")) == []
    for function in (tokenloom.load, tokenloom.load_tokenizer):
        assert manual.unnamed(parameters(function), python_section("Loading")) == []
    for kind in (tokenloom.Model, tokenloom.Stream, tokenloom.AsyncStream):
        assert manual.unnamed([name for name in dir(kind) if name[0] != "_"], python_section("Calls")) == []
    methods = [each for name, each in inspect.getmembers(tokenloom.Model, inspect.isfunction) if name[0] != "_"]
    for function in (*methods, tokenloom.perplexity, tokenloom.quantize, tokenloom.BatchGenerator):
        assert manual.unnamed(parameters(function), python_row(rf"{function.__name__}\(")) == []


def test_the_python_reference_has_every_field():
    for kind in filter(dataclasses.is_dataclass, (getattr(tokenloom, name) for name in tokenloom.__all__)):
        assert manual.unnamed([field.name for field in dataclasses.fields(kind)], python_row(f"{kind.__name__}`")) == []


def test_the_python_reference_has_every_variable():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert manual.unnamed(re.findall(r'"(TOKENLOOM_[A-Z_]+)"', source), python_section("Environment")) == []
