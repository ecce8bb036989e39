"""The GPU benchmark on the CPU, and `tokenloom bench` off the native back end."""

import json

import pytest
import torch
from click.testing import CliRunner
from support.described_gpus import pretend_gpus
from support.steps import engine_of

import tokenloom
from benchmarks import gpu, gpu_products
from tokenloom.backends.torch import peaks
from tokenloom.cli.bench import bench
from tokenloom.evaluate import speed

CPU_BANDWIDTH = 1e10
ON_THE_CPU = ["--device", "cpu", "--repeats", "1", "--json"]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(speed, "read_bandwidth", lambda runtime: CPU_BANDWIDTH)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run(capsys, *flags):
    status = gpu.main([*ON_THE_CPU, *flags])
    out, tables = capsys.readouterr()
    return status, json.loads(out), tables


def test_a_run_on_the_cpu_is_whole_and_claims_nothing_of_a_gpu(capsys):
    status, report, tables = run(capsys)
    assert (status, report["missing"], report["gpu"], report["targets"]) == (0, [], None, [])
    toy = report["models"]["toy"]
    for runner in toy["tokenloom"], toy["transformers"]:
        assert (list(runner["decode_rates"]), list(runner["prefill_rates"])) == (["1", "3"], ["16", "40"])
    assert {(row["rows"], row["columns"]) for row in toy["products"]} == {(256, 128), (128, 128), (128, 256)}
    assert "toy on the CPU (not a GPU figure)" in tables
    assert "target" not in tables
    assert "Peak" not in tables


def test_a_wrong_product_is_not_timed_and_costs_no_other_figure(capsys, monkeypatch):
    wrong = gpu_products.Contender(torch.float16, 1, lambda: lambda x: x.new_zeros(1))
    monkeypatch.setattr(gpu_products, "_ours", lambda packed: wrong)
    status, report, tables = run(capsys)
    assert (status, list(report["models"]["toy"])) == (1, ["tokenloom", "transformers"])
    assert "Not measured: toy products: ArithmeticError: tokenloom" in tables


def test_nothing_starts_once_the_time_is_up(capsys):
    status, report, _ = run(capsys, "--seconds", "0")
    assert (status, report["models"], len(report["missing"])) == (1, {"toy": {}}, 3)


def test_without_a_gpu_it_does_not_turn_to_the_cpu(capsys, monkeypatch):
    pretend_gpus(monkeypatch)
    with pytest.raises(SystemExit, match="2"):
        gpu.main([])
    assert capsys.readouterr().out == ""


def test_a_gpus_figures_stand_beside_their_targets():
    ours = {"decode_rates": {1: 299.0, 16: 3000.0}, "prefill_rates": {512: 90.0, 2000: 89.0}, "kernels": "triton"}
    ours |= {"bandwidth_share": 0.5, "peak_reserved_less_cache": 4.9e9, "peak_allocated_less_cache": 4e9}
    theirs = {"decode_rates": {1: 50.0, 16: 500.0}, "prefill_rates": {512: 100.0, 2000: 100.0}}
    report = {"gpu": "A GPU", "versions": {}, "memory_bandwidth": 1e12, "missing": [], "seconds": 1}
    report["models"] = {"7B": {"tokenloom": ours, "transformers": theirs}, "1B": {"tokenloom": ours}}
    report["targets"] = gpu.targets(report)
    assert [line.partition("  target ")[2] for line in gpu.lines(report) if "target" in line] == [
        "300 tokens a second on an H100: MISSED",
        "a ratio of 0.9: met",
        "a ratio of 0.9: MISSED",
        "5 GB reserved: met",
    ]


@pytest.mark.parametrize(
    ("flags", "memory"),
    [
        (["--backend", "torch"], "memory"),
        (["--backend", "transformers"], "memory"),
        (["--device-map", "0=disk,cpu"], "memory"),
        (["--device", "cuda:1"], "cuda:1's memory"),
        (["--device-map", "0=cpu,cuda:0"], None),
        (["--device-map", "0=cuda:1,cuda:0"], None),
    ],
    ids=str,
)
def test_bench_compares_with_the_memory_that_holds_the_model(toy, monkeypatch, tmp_path, flags, memory):
    pretend_gpus(monkeypatch, 2**30, 2**30)
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(peaks, "copy_bandwidth", {"cuda:1": 2e12}.get)
    flags = [str(toy("llama")), "--repeats", "1", "--prompt-tokens", "9", "--new-tokens", "3", *flags]
    result, text = (CliRunner().invoke(bench, flags + more, catch_exceptions=False).stdout for more in (["--json"], []))
    result = json.loads(result)
    if memory is None:
        assert (result["memory_bandwidth"], result["bandwidth_share"]) == (None, None)
        assert "from several devices" in text
        return
    bandwidth = CPU_BANDWIDTH if memory == "memory" else 2e12
    assert result["bandwidth_share"] == pytest.approx(
        result["decode_rate"] * result["info"]["decode_bytes"] / bandwidth
    )
    assert f"{bandwidth / 1e9:.1f} GB/s measured from {memory}" in text


def test_a_gpus_bandwidth_counts_bytes_read_and_written(monkeypatch):
    pretend_gpus(monkeypatch, 3 * 2**12)
    with monkeypatch.context() as patch:
        patch.setattr(peaks.time, "perf_counter", iter(range(0, 800, 8)).__next__)  # a second for each copy
        bandwidth = peaks.copy_bandwidth("cuda:0")
    assert bandwidth == 2 * 2**12


def test_timed_steps_were_all_warmed_up_and_none_is_cached(toy, monkeypatch):
    with tokenloom.load(toy("llama"), backend="torch") as model:
        backend, shapes = engine_of(model).backend, []
        step = backend.step
        monkeypatch.setattr(backend, "step", lambda b: shapes.append([(w.start, w.count) for w in b]) or step(b))
        watch = speed.Stopwatch(model, 2)
        watch.prefill_rate(40)
        watch.prefill_rate(20)
        watch.decode_rate(12, 3)
    assert shapes == [[(0, 40)]] * 3 + [[(0, 20)]] * 3 + [[(start, 1)] * 3 for start in range(12)] * 3
