"""--retry-failed, and rows that are added to a job."""

import json
from pathlib import Path

import pytest
from support.jobs import answers, batch, read

from tokenloom.batch import output as output_module
from tokenloom.batch.runner import RowRunner

ROWS = ["id,prompt,note", "a,One,", "b,,", "c,Three,", "d,Four, or so,x", "e,Five,", "f,,"]
MENDED = ["id,prompt,note", "a,One,", 'b,"Two\nlines",', "c,Three,", 'd,"Four, or so",x', "e,Five,new", "f,Six,"]


class Job:
    def __init__(self, model, folder, monkeypatch):
        self.model, self.source, self.output, self.ran = model, folder / "in.csv", folder / "out.csv", []
        self.results, prepare = folder / "out.csv.jsonl", RowRunner.prepare
        monkeypatch.setattr(RowRunner, "prepare", lambda runner, row: self.ran.append(row.id) or prepare(runner, row))

    def __call__(self, rows, *flags, output=None):
        """The exit status, and the ids of the rows that ran."""
        self.source.write_text("\n".join(rows))
        self.ran = []
        return batch(self.model, self.source, output or self.output, "--max-tokens", 4, *flags), "".join(
            map(str, self.ran)
        )

    def is_as_if_fresh(self, rows):
        self(rows, "--force", output=(fresh := self.output.with_name("fresh.csv")))
        return (self.output.read_bytes(), read(self.results)) == (fresh.read_bytes(), read(Path(f"{fresh}.jsonl")))


@pytest.fixture
def job(toy, tmp_path, monkeypatch):
    begun = Job(toy("llama"), tmp_path, monkeypatch)
    assert begun(ROWS) == (1, "abcdef")
    return begun


def test_only_the_failed_rows_run_again(job, capsys):
    assert (job(ROWS), job(ROWS, "--retry-failed"), job(MENDED)) == ((1, ""), (1, "bdf"), (2, ""))
    assert "If you corrected failed rows, give --retry-failed" in capsys.readouterr().err
    job.results.chmod(0o600)
    assert job([*MENDED, "g,Seven,"], "--retry-failed", "--json") == (0, "bdfg")
    assert json.loads(capsys.readouterr().out).items() >= {"rows": 7, "resumed": 3, "failed": 0}.items()
    assert job.results.stat().st_mode & 0o777 == 0o600
    assert job.is_as_if_fresh([*MENDED, "g,Seven,"])
    assert job([*MENDED, "g,Seven,"], "--retry-failed") == (0, "")


def test_a_failed_row_may_be_deleted_or_split(job):
    before = {each["id"]: each for each in answers(job.results)}
    assert job([*ROWS[:2], ROWS[3], "d,Four,", "", "x,Or so,", ROWS[5]], "--retry-failed") == (0, "dx")
    assert [(each["id"], each["row"]) for each in read(job.results)] == [
        ("a", 2),
        ("c", 3),
        ("d", 4),
        ("x", 6),
        ("e", 7),
    ]
    assert [each for each in answers(job.results) if each["id"] in "ace"] == [before[id] for id in "ace"]


@pytest.mark.parametrize("rows", [[*MENDED[:3], "c,Changed,", *MENDED[4:]], MENDED[:5]])
@pytest.mark.parametrize("flags", [[], ["--retry-failed"]])
def test_an_answered_row_may_not_change_or_go(job, capsys, rows, flags):
    before = {path: path.read_bytes() for path in job.output.parent.glob("out*")}
    assert job(rows, *flags) == (2, "")
    assert "was started with another input: the row that was at line" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in job.output.parent.glob("[o.]*")} == before


def test_rows_at_the_end_extend_the_job_even_if_the_file_was_saved_anew(job):
    longer = [row.replace("One", '"One"') + "\r" for row in [*ROWS, "g,Seven,", "h,Eight,"]]
    assert (job(longer), job(longer)) == ((1, "gh"), (1, ""))
    assert job.is_as_if_fresh(longer)


def test_a_table_that_was_edited_is_never_replaced(job, capsys):
    job.output.write_text("my own corrections")
    assert (job(ROWS), job([*ROWS, "g,Seven,"]), job(MENDED, "--retry-failed")) == ((1, ""), (2, ""), (2, ""))
    assert "may have been edited. Move it away" in capsys.readouterr().err
    assert job.output.rename(job.output.with_name("mine.csv")).read_text() == "my own corrections"
    assert job(MENDED, "--retry-failed") == (0, "bdf")


def test_a_retry_that_is_stopped_keeps_what_it_has_done(job, monkeypatch):
    append = output_module.JobOutput.append

    def only_one(output, results):
        append(output, results[:1])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(output_module.JobOutput, "append", only_one)
        assert job(MENDED, "--retry-failed")[0] == 130
    assert ["error" in each for each in read(job.results)] == [False, False, False, True, False]
    assert job(MENDED, "--retry-failed") == (0, "df")
    assert job.is_as_if_fresh(MENDED)


def test_a_retry_may_raise_the_limit_that_cut_a_reply(toy, tmp_path, capsys):
    (source := tmp_path / "in.csv").write_text("prompt,regex\nHi,a\nHo,(ab){20}\n")
    arguments = toy("llama"), source, tmp_path / "out", "--row-options", "regex", "--max-tokens"
    assert (batch(*arguments, 3), batch(*arguments, 50), batch(*arguments, 50, "--retry-failed", "--top-k", 3)) == (
        1,
        2,
        2,
    )
    assert (batch(*arguments, 50, "--retry-failed"), batch(*arguments, 50)) == (0, 0)
    assert [each["text"] for each in read(tmp_path / "out")] == ["a", "ab" * 20]
    assert batch(*arguments, 50, "--retry-failed", "--force") == 2


def test_rows_that_are_alike_keep_their_own_answers(toy, tmp_path, monkeypatch):
    job, rows = Job(toy("llama"), tmp_path, monkeypatch), ["prompt,n", "Hi,1", "Hi, x,2", ",3", "Hi,4", "Hi,5"]
    assert job(rows)[0] == 1
    rows[2:4] = "Hi,2", "Hi,3"
    assert job(rows, "--retry-failed")[0] == 0
    assert [each["seed"] for each in read(job.results)] == list(range(5))
    assert job.is_as_if_fresh(rows)


def test_a_corrected_file_may_be_saved_in_another_encoding(toy, tmp_path):
    (source := tmp_path / "in.csv").write_bytes("prompt,n\nCafé,1\n,2\n".encode("windows-1252"))
    arguments = toy("llama"), source, tmp_path / "out.csv", "--max-tokens", 2
    assert batch(*arguments, "--encoding", "windows-1252") == 1
    source.write_bytes("prompt,n\nCafé,1\nThé,2\n".encode("utf-8-sig"))
    assert batch(*arguments, "--retry-failed") == 0
