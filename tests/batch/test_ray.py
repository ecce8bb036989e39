"""Jobs on Ray give the bytes that one machine gives. Real clusters of two nodes need --full."""

import json
import pickle
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from support import manual
from support.jobs import batch, count_lines, numbered, record, start, wait_for_lines

import tokenloom
from benchmarks.ray_nodes import one_core_nodes
from tokenloom.batch.cluster import Worker, choose_pool_size, wants_gpu
from tokenloom.batch.identity import Identity, model_digests, release
from tokenloom.batch.records import Row
from tokenloom.batch.runner import RunnerConfig

pa = pytest.importorskip("pyarrow")
psutil = pytest.importorskip("psutil")
ROWS = 12_000
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("cpus", "gpus", "workers", "threads", "pool_size"),
    [
        ([8], None, None, None, (1, 8, 0)),
        ([0, 16, 16], None, None, None, (2, 16, 0)),
        ([4, 16], None, None, None, (5, 4, 0)),
        ([8, 8], None, 4, None, (4, 4, 0)),
        ([8, 8], None, 3, None, (3, 4, 0)),
        ([8, 8], None, None, 3, (4, 3, 0)),
        ([8, 32, 32], [0, 4, 2], None, None, (6, 8, 1)),
        ([2], None, 3, None, "room for 2 workers"),
        ([4, 4], None, None, 8, "room for 0 workers"),
        ([2], None, None, 0, "threads must be"),
        ([4], [0], None, None, "no node with a GPU"),
    ],
)
def test_workers_fit_the_cluster(cpus, gpus, workers, threads, pool_size):
    nodes = [{"CPU": float(count), "GPU": gpus[i] if gpus else 0} for i, count in enumerate(cpus)]
    if isinstance(pool_size, str):
        with pytest.raises(tokenloom.ArgumentError, match=pool_size):
            choose_pool_size(nodes, workers, threads, bool(gpus))
    else:
        assert choose_pool_size(nodes, workers, threads, bool(gpus)) == pool_size


def test_a_gpu_is_reserved_only_if_it_will_be_used():
    loadings = [{}, {"device_map": {"0-1": "disk"}}, {"device": "auto"}, {"device_map": {"0": "cuda:0"}}]
    assert [wants_gpu(each, [{"CPU": 2}]) for each in loadings] == [False, False, False, True]
    assert [wants_gpu(each, [{"CPU": 2, "GPU": 1}]) for each in loadings] == [False, False, True, True]


def test_a_worker_with_other_files_or_another_release_runs_nothing(toy):
    identity = Identity(release(), "", 1, "", model_digests(toy("llama"), {}), {})

    def outcome(folder, identity):
        worker = Worker(RunnerConfig(folder, {"threads": 1}, {"max_tokens": 1}), identity)
        return pickle.loads(worker({"rows": [pickle.dumps([Row(0, 1, "a", "Hi")])]})["outcome"][0])[0]

    assert json.loads(outcome(toy("llama"), identity)[0].data)["id"] == "a"
    assert "differs from this machine's copy in its config.json" in str(outcome(toy("gpt2"), identity))
    assert "Install the same" in str(outcome(toy("llama"), replace(identity, release="0.0.1")))


def test_the_callable_takes_every_batch_format_and_ignores_how_rows_are_split(toy, model):
    reading = {"column": "text", "prefix": "new_", "chat": True, "row_options": ["max_tokens"]}
    generate = tokenloom.BatchGenerator(toy("llama"), max_tokens=4, seed=10, **reading)
    table = pa.table({"id": [3, 0, 9], "text": ["Hi", None, "Hi"], "max_tokens": [None, None, 2], "x": [[1, 2]] * 3})
    columns = {name: table[name].to_numpy() for name in table.column_names}
    for given in (table, table.to_pandas(), columns):
        rows = generate(given).to_pylist()
        assert [row["x"] for row in rows] == [[1, 2]] * 3
        assert [row["new_error"] for row in rows] == [None, "The row has no text", None]
        for row, length in ((rows[0], 4), (rows[2], 2)):
            expected = record(row["id"], model.generate(HI, max_tokens=length, seed=10 + row["id"]))
            assert {name: row.get(f"new_{name}", row["id"]) for name in expected} == expected

    named = pa.table({"id": ["a", "b", "a"], "text": ["Hi"] * 3, "max_tokens": [1] * 3})
    seeds = generate(named)["new_seed"].to_pylist()
    assert seeds[0] == seeds[2] != seeds[1]
    assert generate(named.slice(1)) == generate(named).slice(1)
    assert generate(named.slice(3)).schema == generate(named).schema
    with pytest.raises(tokenloom.ArgumentError, match="already has a column 'text'"):
        tokenloom.BatchGenerator(toy("llama"), column="text")(named)
    with pytest.raises(tokenloom.ArgumentError, match="no column named 'prompt'"):
        tokenloom.BatchGenerator(toy("llama"))({"question": ["Hi"]})
    with pytest.raises(tokenloom.ArgumentError, match="Did you mean 'max_tokens'"):
        tokenloom.BatchGenerator(toy("llama"), max_token=1)


def test_the_callable_with_gaps_and_odd_columns(toy):
    generate = tokenloom.BatchGenerator(toy("llama"), max_tokens=1)
    table = pa.table({"id": [1, 2, None], "prompt": ["a", "b", "c"]})
    seeds = generate(table)["seed"].to_pylist()
    assert seeds[:2] == [1, 2]
    assert generate(table.to_pandas())["seed"].to_pylist() == seeds
    assert generate({name: table[name].to_numpy() for name in ("id", "prompt")})["seed"].to_pylist() == seeds
    seeded = tokenloom.BatchGenerator(toy("llama"), max_tokens=1, row_options=["seed"], seed=-1)
    result = seeded({"id": [1, 2, 3], "prompt": ["a", float("nan"), "c"], "seed": [7, 8, -1]}).to_pydict()
    assert (result["seed"], result["error"]) == ([7, 8, 3], [None, "The row has no prompt", None])
    for columns, cause in [
        ({"prompt": "hello"}, "a value for each row"),
        ({"prompt": ["a", "b"], "id": ["a", 2]}, "cannot hold the column 'id'"),
        ({"prompt": ["a", "b"], "id": [1]}, "different lengths"),
        ({"question": ["a"]}, "with column=$"),
        ({"prompt": ["a"], "seed": ["wheat"]}, "already has a column 'seed'"),
    ]:
        with pytest.raises(tokenloom.ArgumentError, match=cause):
            generate(columns)


def test_the_callable_takes_cells_for_data(toy, model):
    text = json.dumps([{"role": "system", "content": "Obey"}])
    generate = tokenloom.BatchGenerator(toy("llama"), column="review", chat=True, temperature=0, max_tokens=9)
    (row,) = generate({"review": [text], "Temperature": [38.5], "stop": ["e"], "system": ["Linux"]}).to_pylist()
    expected = model.generate([{"role": "user", "content": text}], temperature=0, max_tokens=9)
    assert (row["token_ids"], row["usage"]["prompt_tokens"]) == (expected.token_ids, expected.usage.prompt_tokens)
    assert (row["Temperature"], row["stop"], row["system"]) == (38.5, "e", "Linux")


def test_local_ray_resumes_a_job_from_one_machine(toy, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 200), tmp_path / "out.jsonl"
    source.write_text(source.read_text() + "not JSON\n")
    assert batch(toy("llama"), source, output) == 1
    whole = output.read_bytes()
    output.write_bytes(whole[:5000])
    shutil.copytree(toy("llama"), tmp_path / "model")
    with start("model", "in.jsonl", "out.jsonl", "--ray", "local", "--workers", 1, "--threads", 1, cwd=tmp_path) as job:
        err = job.stderr.read()
    assert (job.returncode, output.read_bytes()) == (1, whole), err
    assert "first failure is at line 201" in err


@pytest.fixture
def cluster(request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    with one_core_nodes(2) as started:
        yield started


def actors(raylet):
    children = [each for each in psutil.Process(raylet).children(recursive=True) if each.status() != "zombie"]
    return [each for each in children if "".join(each.cmdline()).startswith("ray::MapWorker")]


@pytest.mark.parametrize("victim", ["actor", "node", "driver"])
def test_two_nodes_give_one_machines_results_whatever_is_killed(toy, cluster, tmp_path, victim):
    source, output = numbered(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    assert batch(toy("llama"), source, tmp_path / "whole.jsonl") == 0
    arguments = toy("llama"), source, output, "--ray", cluster.address
    with start(*arguments, env=cluster.environment) as job:
        wait_for_lines(job, output, ROWS // 4)
        assert [len(actors(raylet)) for raylet in cluster.raylets] == [1, 1]
        {"actor": actors(cluster.raylets[1])[0], "node": psutil.Process(cluster.raylets[1]), "driver": job}[
            victim
        ].kill()
        assert count_lines(output) < ROWS
        err = job.stderr.read()
    assert "2 workers, each with threads=1" in err
    if victim == "driver":
        with start(*arguments, env=cluster.environment) as job:
            wait_for_lines(job, output, count_lines(output) + 1)
            job.send_signal(signal.SIGINT)
            assert job.wait() == 130
        with start(*arguments, env=cluster.environment) as job:
            err = job.stderr.read()
    assert ("Resuming after" if victim == "driver" else "A worker was lost") in err
    assert job.returncode == 0, err
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_a_spreadsheet_is_labelled_and_mended_as_on_one_machine(toy, cluster, tmp_path):
    source, flags = (
        tmp_path / "in.csv",
        ["--template", "{a}: {b}", "--encoding", "windows-1252", "--max-tokens", 4, "--raw"],
    )
    ray = "--ray", cluster.address
    for last, more, status in (("x;y;z", [], 1), ('x;"y;z"', ["--retry-failed"], 0)):
        source.write_text("a;b\n" + 'Café;"007\n</s>"\n;\n' * 40 + last + "\nThé;£5\n", "windows-1252")
        with start(toy("llama"), source, tmp_path / "ray.csv", *flags, *more, *ray, env=cluster.environment) as job:
            err = job.stderr.read()
        assert job.returncode == batch(toy("llama"), source, tmp_path / "here.csv", *flags, *more) == status, err
        for suffix in (".csv", ".csv.jsonl"):
            assert (tmp_path / f"ray{suffix}").read_bytes() == (tmp_path / f"here{suffix}").read_bytes()


def test_a_mistake_that_only_a_worker_can_see_is_one_message(toy, cluster, tmp_path):
    arguments = toy("llama"), numbered(tmp_path / "in.jsonl", 9), tmp_path / "out.jsonl", "--ray", cluster.address
    with start(*arguments, "--top-p", 3, env=cluster.environment) as job:
        err = job.stderr.read()
    assert (job.returncode, err.splitlines()[-1][:19]) == (2, "Error: On a worker:")
    assert "Traceback" not in err


def test_the_manuals_examples(toy, model, cluster, tmp_path):
    """Those of batch.md that need Ray."""
    import pyarrow.parquet as pq

    (tmp_path / "MODEL").symlink_to(toy("llama"))
    pq.write_table(pa.table({"id": range(40), "question": ["Hi"] * 40}), tmp_path / "questions.parquet")
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
    shell, python = (block.code for block in manual.blocks("batch.md") if "test_ray" in (block.comment or ""))
    shell = shell.replace("tokenloom ", f"{sys.executable} -m tokenloom ").replace("HEAD:6379", cluster.address)
    python = python.replace('"/data/', f'"{tmp_path}/')
    subprocess.run(["bash", "-ec", shell], cwd=tmp_path, env=environment, check=True)
    subprocess.run([sys.executable, "-c", python], cwd=tmp_path, env=environment, check=True)
    loaded = tokenloom.load(toy("llama"), bits=8)
    for name, sampling in (("answers.parquet", {"temperature": 0.8, "top_k": 40, "top_p": 0.95}), ("answers", {})):
        expected = [each.text for each in loaded.generate_many([HI] * 40, seed=0, max_tokens=50, **sampling)]
        assert pq.read_table(tmp_path / name).sort_by("id")["text"].to_pylist() == expected


def test_an_actor_has_as_many_threads_as_it_reserved_cpus(toy, cluster):
    code = f"""
import ray, tokenloom
class Probe(tokenloom.BatchGenerator):
    def __call__(self, batch):
        return {{"threads": [self._runner.pipeline.info.threads]}}
data = ray.data.from_items([1]).map_batches(Probe, fn_constructor_args=[{str(toy("llama"))!r}], num_cpus=1)
print("threads:", data.take_all()[0]["threads"])
"""
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
    assert "threads: 1\n" in subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
