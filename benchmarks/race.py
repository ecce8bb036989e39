"""Runs Tokenloom, llama.cpp, OpenVINO GenAI and transformers in turn on the same models and threads."""

import argparse
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks import models, report
from benchmarks.llama_cpp import LlamaCpp, output_of
from benchmarks.runners import WORKS
from tokenloom.backends.cpu.runtime import choose_isa

_BOTH = ["prefill", "decode"]
FILES = {
    ("1B", "Q4_0"): [*_BOTH, "batch"],
    ("1B", "Q4_K_M"): [*_BOTH, "batch"],
    ("1B", "Q8_0"): _BOTH,
    ("1B", "Q2_K"): _BOTH,
    ("1B", "BF16"): _BOTH,
    ("360M", "Q4_0"): [*_BOTH, "deep prefill", "deep decode"],
    ("360M", "Q8_0"): _BOTH,
    ("360M", "BF16"): _BOTH,
    **{("135M", kind): _BOTH for kind in ("Q4_0", "Q8_0", "BF16")},
}
_ROUNDED = {"Q4_0": 4, "Q8_0": 8}
_AVX2_ONLY = {"TOKENLOOM_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


class Race:
    """`results` has the best of the rounds for each "engine/model/weights", and is what the report reads."""

    def __init__(self, llama_bench: Path, options: argparse.Namespace, environment: dict[str, str]) -> None:
        self._peer = LlamaCpp(llama_bench)
        self._options = options
        self._environment = os.environ | environment
        self.results: dict[str, Any] = {"threads": options.threads, "runs": {}, "work": {}}

    def _keep(self, key: str, run: dict[str, Any]) -> None:
        earlier = self.results["runs"].get(key, run)["rates"]
        best = earlier | {work: max(rate, earlier.get(work, 0)) for work, rate in run["rates"].items()}
        self.results["runs"][key] = run | {"rates": best}
        print(key, ", ".join(f"{work} {rate:.4g}" for work, rate in run["rates"].items()), file=sys.stderr, flush=True)

    def _run(self, key: str, **arguments: Any) -> None:
        request = json.dumps(arguments | {"threads": self._options.threads}, default=str)
        command = [sys.executable, "-m", "benchmarks.runners", key.partition("/")[0], request]
        self._keep(key, json.loads(output_of(*command, env=self._environment).splitlines()[-1]))

    def round(self, first: bool) -> None:
        options, store = self._options, self._options.store
        plain = [work for work in _BOTH if work in options.works]
        for name in options.models:
            folder = models.folder_of(name, store)
            self.results["work"][name] = models.prefill_work(folder)
            self._run("limits")
            for kind in (kind for kind in options.formats if (name, kind) in FILES):
                works = [work for work in FILES[name, kind] if work in options.works]
                file = models.gguf_of(name, kind, store, self._peer.beside("llama-quantize"))
                self._run(f"tokenloom/{name}/{kind}", path=file, works=works)
                self._keep(f"llama.cpp/{name}/{kind}", self._peer.run(file, works, options.threads))
                if bits := _ROUNDED.get(kind):
                    self._run(f"tokenloom/{name}/{kind}/bits={bits}", path=folder, works=plain, bits=bits)
                if (name, kind) == ("1B", "Q4_0"):
                    self._run(f"tokenloom/{name}/{kind}/GPTQ", path=models.gptq_1b(store), works=plain)
                if "openvino" in options.peers:
                    self._run(f"openvino/{name}/{kind}", path=file, works=works)
            if first and "transformers" in options.peers:
                self._run(f"transformers/{name}", path=folder, works=plain)


def program(name: str) -> Path:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return Path(found)


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds, peers = list(dict.fromkeys(kind for _, kind in FILES)), ["openvino", "transformers"]
    parser.add_argument("llama_bench", type=program, help="the path of any llama-bench")
    parser.add_argument("--avx2", type=program, help="a llama-bench built for AVX2 alone: race again, all capped")
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES[::-1])
    parser.add_argument("--formats", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="besides llama.cpp")
    parser.add_argument("--threads", type=count, default=2)
    parser.add_argument("--rounds", type=count, default=2)
    parser.add_argument("--store", type=Path, default=models.DEFAULT_STORE, help="where the models are kept (10 GB)")
    parser.add_argument("--resume", action="store_true", help="add these rounds to the last race's")
    parser.add_argument("--write", action="store_true", help="put the table and the chart in docs/performance.md")
    options = parser.parse_args()
    if "openvino" in options.peers and not importlib.util.find_spec("openvino_genai"):
        parser.error("OpenVINO GenAI is not installed. Run pip install openvino-genai, or give --peers transformers")
    if not options.llama_bench.with_name("llama-quantize").exists():
        print("There is no llama-quantize beside llama-bench, so the K formats are left out", file=sys.stderr)
        options.formats = [kind for kind in options.formats if "_K" not in kind]
    if not options.avx2 and choose_isa().startswith(("avx512", "avxvnni", "amx")):
        print("This CPU has more than AVX2. Give --avx2 for that comparison too", file=sys.stderr)

    races = [
        Race(options.llama_bench, options, {}),
        *([Race(options.avx2, options, _AVX2_ONLY)] if options.avx2 else []),
    ]
    options.store.mkdir(parents=True, exist_ok=True)
    saved = options.store / "results.json"
    if options.resume:
        earlier = json.loads(saved.read_text()) if saved.exists() else []
        if [results["threads"] for results in earlier] != [options.threads] * len(races):
            parser.error(f"{saved} holds no race with these --threads and --avx2")
        for race, results in zip(races, earlier, strict=True):
            race.results = results
    for index in range(options.rounds):
        for race in races:
            race.round(first=index == 0)
            saved.write_text(json.dumps([race.results for race in races], indent=1))
    report.publish([race.results for race in races], options.write)


if __name__ == "__main__":
    main()
