"""The examples in the README and the docs run, and the references are complete."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import family_table

import tokenloom
from tokenloom.options import Options

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXT = "\n".join(PAGES.values())


@pytest.mark.usefixtures("smol_folder")
@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL), ids=lambda code: "example")
def test_python_examples(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out


@pytest.mark.usefixtures("smol_folder")
@pytest.mark.parametrize("line", re.findall(r"^(?:echo .*\| )?tokenloom \w+ Hugging.*$", TEXT, re.MULTILINE))
def test_command_examples(line):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert subprocess.check_output(line, shell=True, env=os.environ | {"PATH": path}).strip()


def test_the_reference_names_every_option_and_field():
    public = [getattr(tokenloom, name) for name in tokenloom.__all__]
    fields = [field.name for each in public if dataclasses.is_dataclass(each) for field in dataclasses.fields(each)]
    load_options = inspect.getfullargspec(tokenloom.load).kwonlyargs
    names = [*tokenloom.__all__, *fields, *load_options, *Options.__annotations__]
    assert [name for name in names if not re.search(rf"`{name}\b", PAGES[ROOT / "docs/python.md"])] == []


def test_the_table_of_families_is_up_to_date():
    assert family_table.table() in PAGES[family_table.PAGE]


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", text):
            linked = (page.parent / target if target else page).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", linked, re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)
