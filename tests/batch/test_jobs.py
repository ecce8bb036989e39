"""A job that is stopped in any way resumes to the same file, and is never mixed with another."""

import datetime
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
from support.jobs import answers, batch, count_lines, numbered, read, record, start, wait_for_lines, write_rows
from support.steps import touched_pages

import tokenloom
from tokenloom.batch import row_stream
from tokenloom.batch.output import JobOutput
from tokenloom.batch.records import Row
from tokenloom.batch.runner import RowRunner, RunnerConfig
from tokenloom.engine.generation import GenerationJob

ROWS = 6000
DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def long_job(toy, tmp_path_factory):
    """Its input, and the bytes of an uninterrupted run."""
    folder = tmp_path_factory.mktemp("job")
    assert batch(toy("llama"), numbered(folder / "in.jsonl", ROWS), folder / "out.jsonl") == 0
    return folder / "in.jsonl", (folder / "out.jsonl").read_bytes()


@pytest.fixture
def short_job(toy, tmp_path):
    """The arguments of a job that has run."""
    arguments = toy("llama"), numbered(tmp_path / "in.jsonl", 8), tmp_path / "out.jsonl"
    assert batch(*arguments) == 0
    return arguments


def cut(path, lines):
    path.write_bytes(b"".join(path.read_bytes().splitlines(True)[:lines]))


def test_a_long_job_equals_generate_many(gentle, long_job):
    rows = read(long_job[0])
    requests = [
        tokenloom.Request([{"role": "user", "content": row["prompt"]}], max_tokens=row["max_tokens"]) for row in rows
    ]
    expected = [record(row["id"], each) for row, each in zip(rows, gentle.generate_many(requests, seed=0), strict=True)]
    assert answers(long_job[0].with_name("out.jsonl")) == expected


def test_kills_lose_no_row_and_repeat_none(toy, long_job, tmp_path):
    source, whole = long_job
    output = tmp_path / "out.jsonl"
    for turn, stop in enumerate([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGKILL]):
        with start(toy("llama"), source, output, "--threads", 1 + turn % 2) as process:
            wait_for_lines(process, output, count_lines(output) + 1 + 100 * turn)
            process.send_signal(stop)
            err = process.stderr.read()
        assert process.returncode == (130 if stop == signal.SIGINT else -stop)
        assert stop != signal.SIGINT or "Run the same command to resume" in err
        assert whole.startswith(output.read_bytes())
        os.truncate(output, output.stat().st_size - 37 * turn)  # as if it had come in the middle of a write
    assert 0 < count_lines(output) < ROWS
    assert batch(toy("llama"), source, output) == 0
    assert output.read_bytes() == whole


def test_it_resumes_from_any_byte_and_from_a_power_cuts_zeros(short_job):
    output = short_job[2]
    whole = output.read_bytes()
    second = whole.index(b"\n") + 1
    for left in [whole[:end] for end in (0, 1, second - 1, second, second + 1, -1)] + [
        whole[: second + 9] + bytes(300) + whole[second + 309 :],
        whole + b'{"id',
    ]:
        output.write_bytes(left)
        assert batch(*short_job) == 0
        assert output.read_bytes() == whole


def test_only_the_missing_rows_are_run_and_earlier_failures_still_count(toy, tmp_path, capsys):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": ""}, *[{"prompt": "Hi", "ignore_eos": True}] * 4])
    arguments = toy("llama"), source, tmp_path / "out.jsonl", "--max-tokens", 3, "--json"
    for resumed, tokens in ((0, 12), (3, 6), (5, 0)):
        assert batch(*arguments) == 1
        summary = json.loads(capsys.readouterr().out)
        assert [summary[key] for key in ("rows", "resumed", "failed", "completion_tokens")] == [5, resumed, 1, tokens]
        assert summary["first_failure"].startswith("line 1: The prompt is empty")
        cut(tmp_path / "out.jsonl", 3 if resumed == 0 else 5)


def test_a_full_disk_leaves_whole_lines_that_resume(toy, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 900), tmp_path / "out.jsonl"
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # noqa: E731
    with start(toy("llama"), source, output, "--threads", 1, preexec_fn=limit) as process:
        err = process.stderr.read()
    assert process.returncode == 1
    assert "no room on the disk" in err
    assert 0 < len(read(output)) < 900
    assert batch(toy("llama"), source, output) == batch(toy("llama"), source, tmp_path / "whole.jsonl") == 0
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_two_jobs_cannot_write_one_output(toy, long_job, tmp_path, capsys):
    output = tmp_path / "out.jsonl"
    (tmp_path / "link.jsonl").symlink_to(output)
    with start(toy("llama"), long_job[0], output, "--threads", 1) as process:
        wait_for_lines(process, output, 1)
        process.send_signal(signal.SIGSTOP)
        statuses = [batch(toy("llama"), long_job[0], name, "--force") for name in (output, tmp_path / "link.jsonl")]
        process.kill()
    assert statuses == [2, 2]
    assert capsys.readouterr().err.count("Another job is writing") == 2
    assert count_lines(output)
    assert long_job[1].startswith(output.read_bytes())


def test_the_output_never_replaces_the_input_or_any_other_file(toy, tmp_path, capsys):
    source = numbered(tmp_path / "in.job", 3)
    before = source.read_bytes()
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    (tmp_path / "notes").write_text("Mine")
    causes = dict.fromkeys(("in.job", "soft", "hard", "in"), "is the input") | {"notes": "not a job's output"}
    for name, cause in (causes | {".": "regular file", "a.xlsx": "JSON Lines", "notes/a": "Cannot write"}).items():
        assert batch(toy("llama"), source, tmp_path / name, "--force") == 2
        assert cause in capsys.readouterr().err
    assert (source.read_bytes(), (tmp_path / "notes").read_text()) == (before, "Mine")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hard", "in.job", "notes", "soft"]


def test_another_job_is_refused_and_changes_nothing(short_job, toy, copy_of, tmp_path, capsys):
    folder, source, output = short_job
    cut(output, 3)
    before = output.read_bytes()
    retrained, retuned = copy_of("llama"), shutil.copytree(folder, tmp_path / "retuned")
    weights = bytearray((retrained / "model.safetensors").read_bytes())
    weights[-40] ^= 1
    (retrained / "model.safetensors").write_bytes(weights)
    (retuned / "generation_config.json").write_text('{"temperature": 0.5}')
    for arguments, cause in [
        ((folder, numbered(tmp_path / "fewer.jsonl", 1), output), "another input"),
        ((toy("gpt2"), source, output), "another model"),
        ((retrained, source, output), "another model (see its weights)"),
        ((retuned, source, output), "another model (see its generation_config.json)"),
        ((*short_job, "--seed", 1), "--seed was 0 and is now 1"),
        ((*short_job, "--temperature", 0), "--temperature was unset and is now 0.0"),
        ((*short_job, "--bits", 8), "--bits was unset"),
        ((*short_job, "--raw"), "--chat was true and is now unset"),
        ((*short_job, "--encoding", "gbk"), "--encoding was unset"),
        ((*short_job, "--row-options", "seed"), "--row-options was unset"),
        ((*short_job, "--force", "--top-p", 7), "--top-p must be"),
        ((*short_job, "--force", "--regex", "("), "unclosed group"),
        ((folder, source, f"{output}.d/"), "must be a file"),
    ]:
        assert batch(*arguments) == 2
        assert cause in capsys.readouterr().err
        assert output.read_bytes() == before
    assert batch(*short_job, "--seed", 1, "--force") == 0
    assert [each["seed"] for each in read(output)] == list(range(1, 9))
    assert batch(*short_job) == 2


def test_what_cannot_change_the_results_may_change(short_job, copy_of, tmp_path):
    _, source, output = short_job
    whole = output.read_bytes()
    cut(output, 3)
    flags = "--cache-bytes", "1MB", "--no-speculate", "--seed", -1, "--precision", "fast", "--chat"
    flags += "--encoding", "UTF8", "--ignore-own-code"
    assert batch(copy_of("llama"), source.rename(tmp_path / "moved"), output, *flags) == 0
    assert output.read_bytes() == whole


def test_edited_or_damaged_files_are_refused(short_job, capsys):
    output, job = short_job[2], Path(f"{short_job[2]}.job")
    lines, stored = output.read_bytes().splitlines(True), json.loads(job.read_text())
    for edited in ([lines[0], *lines[2:]], [lines[0], b"a note\n"], [*lines, lines[-1]]):
        output.write_bytes(b"".join(edited))
        assert batch(*short_job) == 2
        assert "was edited" in capsys.readouterr().err
        assert output.read_bytes() == b"".join(edited)
    changes = [{"version": 4}, {"started": "noon"}, {"options": {"seed": 0}}, {"model": []}]
    for text, cause in zip(
        [*(json.dumps(stored | each) for each in changes), "{"], ["later release", *["damaged"] * 4], strict=True
    ):
        job.write_text(text)
        assert batch(*short_job) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("prompt", ["Hi", ""])
def test_a_lost_line_is_noticed_among_rows_with_one_id(toy, tmp_path, capsys, prompt):
    source, output = write_rows(tmp_path / "in.jsonl", [{"id": "x", "prompt": prompt}] * 3), tmp_path / "out.jsonl"
    batch(toy("llama"), source, output, "--max-tokens", 1)
    output.write_bytes(output.read_bytes().split(b"\n", 1)[1])
    assert batch(toy("llama"), source, output, "--max-tokens", 1) == 2
    assert "was edited: line 1" in capsys.readouterr().err


def replace_by_a_copy(path):
    shutil.copy(path, path.with_name("copy")).replace(path)


def add_a_note(path):
    with path.open("a") as file:
        file.write("A note")


@pytest.mark.parametrize("name", ["out.jsonl", "link.jsonl"])
@pytest.mark.parametrize("at", [20, 40], ids=["midway", "at the end"])
@pytest.mark.parametrize(
    ("meddle", "said"),
    [
        (Path.unlink, "deleted or moved"),
        (replace_by_a_copy, "replaced"),
        (lambda path: cut(path, 3), "changed by another program"),
        (add_a_note, "changed by another program"),
    ],
    ids=["rm", "sed -i", "truncate", "append"],
)
def test_an_output_that_is_meddled_with_stops_the_job(toy, tmp_path, monkeypatch, capsys, name, at, meddle, said):
    source, output, append = numbered(tmp_path / "in.jsonl", 40), tmp_path / name, JobOutput.append
    (tmp_path / "link.jsonl").symlink_to("out.jsonl")

    def append_and_meddle(self, results):
        for result in results:
            append(self, [result])
            if self.summary.rows == at:
                meddle(output)

    with monkeypatch.context() as patch:
        patch.setattr(JobOutput, "append", append_and_meddle)
        assert batch(toy("llama"), source, output) == 1
    err = capsys.readouterr().err
    assert (f"was {said} while the job was writing it" in err, "answered" in err) == (True, False)
    if name == "out.jsonl":
        assert batch(toy("llama"), source, output) == batch(toy("llama"), source, tmp_path / "whole.jsonl") == 0
        assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_an_input_that_changes_stops_the_job(toy, tmp_path, monkeypatch, capsys):
    source, conclude = numbered(tmp_path / "in.jsonl", 8), RowRunner.conclude
    monkeypatch.setattr(RowRunner, "conclude", lambda *arguments: numbered(source, 9) and conclude(*arguments))
    assert batch(toy("llama"), source, tmp_path / "out.jsonl") == 2
    assert "changed while" in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(("error", "stored"), [(tokenloom.GenerationError("NaN"), True), (MemoryError(), False)])
def test_a_lack_of_memory_is_not_stored_as_a_rows_fault(short_job, monkeypatch, error, stored):
    cut(short_job[2], 3)
    monkeypatch.setattr(GenerationJob, "accept", lambda job, outcome, seconds: job.fail(error))
    assert batch(*short_job) == 1
    assert [each.get("error") for each in read(short_job[2])[3:]] == ["NaN"] * (5 if stored else 0)


def test_a_template_is_told_the_time_at_which_the_job_started(toy, gentle, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hi"}] * 2), tmp_path / "out.jsonl"
    arguments = (
        toy("llama"),
        source,
        output,
        "--chat",
        "--max-tokens",
        9,
        "--chat-template",
        "{{ strftime_now('%Y %H') }}",
    )
    assert batch(*arguments) == 0
    job = Path(f"{output}.job")
    stored = json.loads(job.read_text())
    today = datetime.datetime.fromisoformat(stored["started"]).strftime("%Y %H")
    job.write_text(json.dumps(stored | {"started": "1999-12-31T23:59:59-11:00"}))
    cut(output, 1)
    assert batch(*arguments) == 0
    expected = gentle.generate_many([today, "1999 23"], max_tokens=9, seed=0, add_special_tokens=False)
    assert answers(output) == [record(i, each) for i, each in enumerate(expected)]


def test_a_stored_job_of_version_1_resumes(tmp_path):
    """Never change these files: every release must open them."""
    folder = Path(shutil.copytree(DATA / "batch-version-1", tmp_path / "job"))
    before = (folder / "out.jsonl").read_bytes()
    flags = "--chat", "--max-tokens", 4, "--temperature", 0.5, "--stop", "!", "--logit-bias", "5=-1.5", "--bits", 8
    assert batch(folder / "model", folder / "in.csv", folder / "out.jsonl", *flags) == 1
    assert (folder / "out.jsonl").read_bytes().startswith(before)
    assert [each["id"] for each in read(folder / "out.jsonl")] == ["sum", "empty", "capital"]
    options = {"max_tokens": 4, "temperature": 0.5, "stop": "!", "logit_bias": {5: -1.5}, "seed": 2}
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    last = tokenloom.load(folder / "model", bits=8).generate(chat, **options)
    assert read(folder / "out.jsonl")[2] == record("capital", last)


def test_a_job_from_another_release_resumes_with_a_warning(short_job, capsys):
    job = Path(f"{short_job[2]}.job")
    stored = json.loads(job.read_text())
    del stored["model"]["generation_config.json"]
    job.write_text(json.dumps(stored | {"release": "0.0.1"}))
    cut(short_job[2], 3)
    assert batch(*short_job) == 0
    assert "Tokenloom 0.0.1 started this job" in capsys.readouterr().err


def test_rows_are_read_only_as_needed_even_behind_a_slow_one(toy, monkeypatch):
    monkeypatch.setattr(row_stream, "_OPEN_ROWS", 10)
    monkeypatch.setattr(row_stream, "_HELD_BYTES", 5000)
    taken = []

    def rows():
        for index in range(10_000):
            taken.append(index)
            yield Row(index, 0, index, "Hi", {"max_tokens": 1 if index else 600, "ignore_eos": True})

    batches = RowRunner(RunnerConfig(toy("llama"), {"threads": 1}, {})).run(rows())
    assert 20 < len(next(batches)) == len(taken) < 60
    batches.close()


def test_the_cache_does_not_grow_with_the_job_but_still_shares_a_start(toy, monkeypatch):
    monkeypatch.setattr(row_stream, "_OPEN_ROWS", 20)
    job = RowRunner(RunnerConfig(toy("llama"), {"threads": 1}, {"max_tokens": 1}))
    opening, engine = list(range(10, 74)), job.pipeline.engine
    list(job.run(Row(n, 0, n, [*opening, 3 + n % 300, 3 + n // 300, 9]) for n in range(3000)))
    assert touched_pages(tokenloom.Model(job.pipeline)) < 600 < 3000 < engine.limits.pages
    assert tokenloom.Model(job.pipeline).generate([*opening, 5], max_tokens=1).usage.cached_tokens >= 64
