"""Measures size and KL divergence for our quantiser and its peers. A second run resumes."""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import tokenloom
from benchmarks import models
from benchmarks.report import DOCS
from tokenloom.checkpoint import hub

OURS, FOLDER, NEAREST, LLAMA_CPP, AUTOROUND = "Tokenloom", "GPTQ folder", "nearest", "llama.cpp", "AutoRound"
_WINDOWS, _LENGTH = 48, 512


class Case(NamedTuple):
    model: str
    method: str
    variant: str  # a GGUF type, or a folder's bits/group, and then any options as name=value

    @property
    def name(self) -> str:
        return "-".join(self).replace(" ", "-").replace("/", "-")


def _pairs(model: str, *kinds: str) -> Iterator[Case]:
    return (Case(model, method, kind) for kind in kinds for method in (LLAMA_CPP, OURS))


CASES = [
    *_pairs("gpt2", "Q4_K_M", "Q3_K_M", "Q2_K"),
    *_pairs("135M", "Q4_0", "IQ4_NL", "Q4_K_M"),
    Case("135M", AUTOROUND, "Q4_0"),
    *(Case("135M", FOLDER, grid) for grid in ("4/32", "4/32 effort=1")),
    Case("135M", NEAREST, "4/32"),
    *_pairs("1.7B", "Q4_K_M"),
]


def _run(*command: object) -> None:
    subprocess.run([*map(str, command)], check=True, capture_output=True)


@dataclass(frozen=True)
class Bench:
    args: argparse.Namespace
    case: Case

    @property
    def source(self) -> Path:
        name = models.HUB_MODELS.get(self.case.model, self.case.model)
        return hub.fetch(name, None, weights=True, vet=lambda folder: None)

    def _converted(self) -> Path:
        if not (path := self.args.store / f"{self.case.model}-converted.gguf").exists():
            import transformers

            if (source := self.source) and self.case.model == "gpt2":  # the converter refuses its old masks
                for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
                    kind.from_pretrained(self.source).save_pretrained(source := self.args.store / "gpt2")
            with models.whole_or_absent(path) as whole:
                _run(sys.executable, self.args.converter, source, "--outfile", whole, "--outtype", "f16")
        return Path(path)

    def _by_llama_cpp(self, path: Path) -> None:
        args, source = self.args, self._converted()
        if not (importance := args.store / f"{self.case.model}-importance.gguf").exists():
            with models.whole_or_absent(importance) as whole:
                text = "-f", args.calibration, "--chunks", _WINDOWS, "-c", _LENGTH
                _run("llama-imatrix", "-m", source, "-o", whole, *text, "--no-ppl", "-t", args.threads)
        _run("llama-quantize", "--imatrix", importance, source, path, self.case.variant, args.threads)

    def _by_autoround(self, path: Path) -> None:
        script, sizes = Path(__file__).with_name("autoround.py"), (_WINDOWS, _LENGTH, self.args.threads)
        _run(self.args.autoround, "-P", script, self.source, self.args.calibration, path, self.case.variant, *sizes)

    def _by_us(self, path: Path) -> None:
        kind, *others = self.case.variant.split()
        options: dict[str, Any] = {"type": kind}
        if self.case.method != OURS:
            bits, group_size = map(json.loads, kind.split("/"))
            options = {"bits" if isinstance(bits, int) else "target_bits": bits, "group_size": group_size}
        options |= {"method": "nearest"} if self.case.method == NEAREST else {"calibration": self.args.calibration}
        options |= {name: json.loads(value) for name, value in (each.split("=") for each in others)}
        tokenloom.quantize(self.source, path, threads=self.args.threads, force=True, **options)

    def quantise(self, path: Path) -> dict[str, float]:
        started, makers = time.monotonic(), {LLAMA_CPP: self._by_llama_cpp, AUTOROUND: self._by_autoround}
        makers.get(self.case.method, self._by_us)(path)
        used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        return {
            "minutes": (time.monotonic() - started) / 60,
            "cpu_minutes": sum(each.ru_utime + each.ru_stime for each in used) / 60,
            "peak_gb": max(each.ru_maxrss for each in used) * 1024 / 1e9,
        }

    def score(self, path: Path) -> dict[str, Any]:
        load = partial(tokenloom.load, threads=self.args.threads, precision="exact")
        with load(path) as model, load(self.source) as original:
            windows: dict[str, Any] = {"context_length": _LENGTH, "max_tokens": 8 * _LENGTH, "second_halves": True}
            found = [
                tokenloom.perplexity(model, text.read_text("utf-8"), against=original, **windows)
                for text in self.args.texts
            ]
        size = sum(each.stat().st_size for each in (path, *path.glob("*")) if each.is_file())
        return {"megabytes": size / 1e6, "kl": [each.mean_kl for each in found]}


def _measured(args: argparse.Namespace, case: Case) -> dict[str, Any]:
    """Quantises in a process of its own, whose time and memory are then the quantiser's."""
    bench, record = Bench(args, case), args.store / f"kl-{case.name}.json"
    if not record.exists():
        path = args.store / (case.name + ".gguf" * (case.method not in (FOLDER, NEAREST)))
        with ProcessPoolExecutor(1, get_context("forkserver")) as pool:  # a spawned one inherits our peak
            costs = pool.submit(bench.quantise, path).result()
        record.write_text(json.dumps(costs | bench.score(path)))
    return dict(json.loads(record.read_text()))


def _chart(rows: dict[Case, dict[str, Any]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    for axes, model in zip(figure.subplots(1, 2, sharey=True), ("gpt2", "135M"), strict=True):
        for method, style in {OURS: "o-C0", LLAMA_CPP: "^-C1", AUTOROUND: "sC2"}.items():
            own = {case.variant: row for case, row in rows.items() if case[:2] == (model, method)}
            if points := sorted((row["megabytes"], row["kl"][0], label) for label, row in own.items()):
                axes.plot([point[0] for point in points], [point[1] for point in points], style, label=method)
            for size, kl, label in points:
                axes.annotate(label, (size, kl), xytext=(5, 3), textcoords="offset points", fontsize=7)
        axes.set(xlabel="GGUF file, MB", yscale="log", title=models.HUB_MODELS.get(model, model).rpartition("/")[2])
        axes.set_yticks(ticks := [0.01, 0.02, 0.05, 0.1, 0.2], map(str, ticks))
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Mean KL from the original, nats a token")
    figure.axes[1].legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenloom"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="llama.cpp's programs must be on PATH.")
    parser.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+", help="to measure on. The chart shows the first")
    parser.add_argument("--autoround", metavar="PYTHON", help="one that has auto-round")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[""], metavar="START", help="such as gpt2 or 135M-Tokenloom")
    parser.add_argument("--store", type=Path, default=models.DEFAULT_STORE)
    parser.add_argument("--chart", type=Path, nargs="?", const=DOCS / "quantization.svg")
    args, rows = parser.parse_args(), {}
    args.store.mkdir(parents=True, exist_ok=True)
    print("Model, method and type | MB | Mean KL on each text | Minutes, of CPU | Peak GB")
    for case in CASES:
        if case.name.startswith(tuple(args.only)) and (args.autoround or case.method != AUTOROUND):
            row = rows[case] = _measured(args, case)
            losses, costs = (
                ", ".join(f"{kl:.4f}" for kl in row["kl"]),
                "{minutes:.1f}, {cpu_minutes:.1f} | {peak_gb:.2f}",
            )
            print(f"{' '.join(case)} | {row['megabytes']:.1f} | {losses} | {costs.format(**row)}", flush=True)
    if args.chart:
        _chart(rows, args.chart)


if __name__ == "__main__":
    main()
