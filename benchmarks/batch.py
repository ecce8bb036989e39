"""Measures batch jobs from CSV to CSV: beside `generate_many`, as they grow, and on Ray beside plain processes."""

import argparse
import csv
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenloom
from benchmarks import large
from benchmarks.models import DEFAULT_STORE, SMALL, folder_of
from benchmarks.processes import measure
from benchmarks.ray_nodes import one_core_nodes

_WORDS = "river stone cloth winter market letter garden engine harbour music bridge candle forest clock".split()  # noqa: SIM905
_SAMPLING = ("--temperature", "1", "--top-k", "0", "--top-p", "1")  # the library's defaults
_FLAGS = ["--bits", "4", "--chat", "--ignore-eos", "--no-speculate", "--json", "--force", "--row-options", "max_tokens"]
_TINY = large.Shape(128, 256, 2, 4, 2, 512)


def _questions(count: int) -> list[dict[str, Any]]:
    """Returns requests for replies of 8 to 56 tokens, so that rows end out of order."""
    rng = random.Random(0)
    return [
        {"prompt": f"{index}. Write about: {', '.join(rng.sample(_WORDS, 6))}.", "max_tokens": rng.randint(8, 56)}
        for index in range(count)
    ]


def _write(path: Path, rows: list[dict[str, Any]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return path


def _start(source: Path, *flags: str, env: dict[str, str] | None = None) -> "subprocess.Popen[bytes]":
    model = str(folder_of("135M", DEFAULT_STORE))  # the cluster has a home of its own, without the hub's cache
    command = [sys.executable, "-m", "tokenloom", "batch", model, str(source), "-o", f"{source}.csv", *_FLAGS, *flags]
    return subprocess.Popen([*command, *_SAMPLING], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def _seconds(job: "subprocess.Popen[bytes]") -> float:
    summary, messages = job.communicate()
    if job.returncode:
        sys.exit(messages.decode())
    return float(json.loads(summary)["seconds"])


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.1%} (from {min(ratios):.1%} to {max(ratios):.1%})"


def beside_the_library(folder: Path, count: int, rounds: int) -> None:
    rows = _questions(count)
    requests = [tokenloom.Request([{"role": "user", "content": r["prompt"]}], max_tokens=r["max_tokens"]) for r in rows]
    running, whole = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        with tokenloom.load(SMALL, bits=4, speculate=False) as model:
            loaded = time.perf_counter()
            model.generate_many(requests, seed=0, ignore_eos=True)
            end = time.perf_counter()
        command = _seconds(_start(_write(folder / "in.csv", rows)))
        running.append((end - loaded) / command)
        whole.append((end - start) / (time.perf_counter() - end))
    print(f"{count} rows, at {count / command:.1f} a second: {_spread(running)} of generate_many's rate")
    print(f"With both sides' loading, and the command's start-up: {_spread(whole)}")


def growth(folder: Path) -> None:
    """Measures growing jobs on a tiny model, so that the job's own work shows."""
    large.write_random_gptq(folder / "tiny", _TINY)
    rng, words = random.Random(0), [*map(str, range(_TINY.vocab_size))]
    for count in (10_000, 100_000):
        rows = [{"product": rng.choice(_WORDS), "review": " ".join(rng.choices(words, k=23))} for _ in range(count)]
        source = _write(folder / f"{count}.csv", rows)
        flags = "--template", "{product}: {review}", "--max-tokens", 8, "--json", *_SAMPLING
        run = measure("-m", "tokenloom", "batch", folder / "tiny", source, "-o", f"{source}.csv", *flags)
        print(f"{count:,} rows: {run.seconds:.1f} s in all, and {run.peak_bytes / 1e6:.0f} MB at the peak")


def on_ray(folder: Path, count: int, rounds: int) -> None:
    rows, ratios = _questions(count), []
    source, empty = _write(folder / "all.csv", rows), _write(folder / "two.csv", [rows[0] | {"max_tokens": 1}] * 2)
    halves = [_write(folder / f"half{half}.csv", rows[half::2]) for half in (0, 1)]
    for _ in range(rounds):
        alone = statistics.mean(map(_seconds, [_start(half, "--threads", "1") for half in halves]))
        with one_core_nodes(2) as cluster:
            times = [
                _seconds(_start(each, "--ray", cluster.address, env=cluster.environment))
                for each in (empty, empty, source)
            ]
        ratios.append(alone / (times[2] - times[1]))
        print(f"  two processes {alone:.1f} s; Ray {times[2]:.1f} s, of which {times[1]:.1f} s is start-up", flush=True)
    print(f"Two one-core workers: {_spread(ratios)} of two one-thread processes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["library", "growth", "ray"])
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.only in (None, "library"):
            beside_the_library(Path(name), options.rows, options.rounds)
        if options.only in (None, "growth"):
            growth(Path(name))
        if options.only in (None, "ray"):
            on_ray(Path(name), options.rows, options.rounds)


if __name__ == "__main__":
    main()
