"""Jobs that release 0.1.0 ran, stopped at any row, go on to the results that it wrote.

Never change the files in `data/batch-version-1-defaults`: every release must open them.
"""

import json
import shutil
from pathlib import Path

import pytest
from support.jobs import batch, read

from tokenloom.batch.row_parser import RowParser
from tokenloom.batch.runner import RunnerConfig
from tokenloom.batch.spec import JobSpec, from_version_1

DATA = Path(__file__).parents[1] / "data"
FLAGS = {
    "table.csv": ["--column", "text"],
    "objects.jsonl": ["--seed", -1],
    "windows.txt": ["--max-tokens", 3, "--raw"],
    "wide.txt": ["--max-tokens", 3, "--chat"],
    "quotes.csv": ["--max-tokens", 3, "--raw"],
}


@pytest.fixture
def folder(tmp_path):
    """The jobs, and their model, whose generation config has limits that version 1 did not read."""
    folder = Path(shutil.copytree(DATA / "batch-version-1-defaults", tmp_path / "jobs"))
    shutil.copytree(DATA / "batch-version-1/model", folder / "model")
    shutil.copy(folder / "generation_config.json", folder / "model")
    return folder


def resume(source, rows, *flags):
    """The exit status, once the output has been cut to so many rows."""
    output = source.with_suffix(".out")
    output.write_bytes(b"".join(output.read_bytes().splitlines(True)[:rows]))
    loading = "--precision", "exact", "--context-length", 48
    return batch(source.parent / "model", source, output, *loading, *FLAGS[source.name], *flags)


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("name", FLAGS)
def test_a_job_goes_on_as_it_began(folder, name, capsys):
    output = (folder / name).with_suffix(".out")
    whole = output.read_bytes()
    for rows in range(1, whole.count(b"\n") + 1):
        assert resume(folder / name, rows) == (b'"error"' in whole)
        assert output.read_bytes() == whole
    assert "Tokenloom 0.1.0 started this job" in capsys.readouterr().err


def test_the_rows_that_are_left_may_be_given_their_encoding(folder):
    assert resume(folder / "windows.txt", 2, "--encoding", "windows-1252") == 1
    assert ["error" in each for each in read(folder / "windows.out")] == [False, True, False, False]


@pytest.mark.parametrize("flags", [["--chat"], ["--row-options", "seed"], ["--top-k", 40]])
def test_other_options_are_still_refused(folder, flags, capsys):
    assert resume(folder / "table.csv", 2, *flags) == 2
    assert f"{flags[0]} was unset" in capsys.readouterr().err


def test_force_starts_a_job_of_the_present_version(folder):
    assert resume(folder / "table.csv", 2, "--force") == 0
    assert json.loads((folder / "table.out.job").read_text())["version"] == 3
    results = read(folder / "table.out")
    assert [(each["seed"], len(each["token_ids"])) for each in results] == [(index, 2) for index in range(5)]


def test_only_a_column_that_was_named_holds_chats():
    chat = [{"role": "user", "content": "Hi"}]
    for column, prompt in ((None, json.dumps(chat)), ("prompt", chat)):
        parser = from_version_1(JobSpec(RunnerConfig("model", {}, {}), RowParser(column), "in.csv", "out")).parser
        assert parser.parse(0, 2, {"prompt": json.dumps(chat)}, cells=True).prompt == prompt


@pytest.mark.filterwarnings("always")
def test_its_failed_rows_can_be_retried_while_its_input_is_the_same(folder, capsys):
    source, kept = folder / "windows.txt", read(folder / "windows.out")
    assert resume(source, 4, "--encoding", "windows-1252", "--retry-failed") == 0
    assert [new for old, new in zip(kept, read(folder / "windows.out"), strict=True) if "error" not in old] == [
        each for each in kept if "error" not in each
    ]
    assert json.loads((folder / "windows.out.job").read_text())["version"] == 1
    source.write_bytes(source.read_bytes() + b"More\n")
    assert resume(source, 4) == 2
    assert "another input" in capsys.readouterr().err
