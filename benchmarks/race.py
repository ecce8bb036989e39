"""Runs Tokenloom, ik_llama.cpp, llama.cpp and OpenVINO GenAI in turn on the same files and threads."""

import argparse
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import models, report
from benchmarks.llama_cpp import LlamaCpp, peer_of, run_program
from benchmarks.runners import WORKS
from tokenloom.backends.cpu.runtime import choose_isa

_BOTH = ["prefill", "decode"]
FILES = {
    ("1.7B", "Q4_0"): _BOTH,
    ("1.7B", "Q4_K_M"): [*_BOTH, "batch", "steps"],
    ("1.7B", "Q8_0"): _BOTH,
    ("1B", "Q2_K"): _BOTH,
    ("1B", "IQ2_XS"): _BOTH,
    ("1B", "IQ3_XXS"): _BOTH,
    ("1B", "IQ3_S"): _BOTH,
    ("1B", "FP8"): _BOTH,  # a folder, which no peer reads
    ("1B", "BF16"): _BOTH,
    ("LFM2", "Q4_K_M"): _BOTH,
    ("Granite-H", "Q4_K_M"): _BOTH,
    ("GLM", "Q4_K_M"): _BOTH,
    ("360M", "Q4_0"): ["long-prefill", "deep-decode"],
    ("135M", "Q4_0"): _BOTH,
}
_BEATEN = 0.7  # a peer below this share of the fastest peer's rate is too far behind for noise to explain it


class Race:
    """`results` has the best of the rounds for each "engine/model/weights", and is what the report reads."""

    def __init__(self, peers: dict[str, LlamaCpp], options: argparse.Namespace, capped: bool = False) -> None:
        self._peers = peers
        self._options = options
        self._environment = os.environ | ({"TOKENLOOM_ISA": "avx2"} if capped else {})
        # OpenVINO has no cap of its own, and under oneDNN's its quantised products fail.
        able = [*peers, "tokenloom", *([] if capped else ["openvino"])]
        self._engines = [name for name in options.engines if name in able]
        self.results: dict[str, Any] = {"threads": options.threads, "runs": {}, "work": {}}

    def _chosen(self) -> Iterator[tuple[str, str, list[str]]]:
        options = self._options
        for (name, kind), works in FILES.items():
            chosen = [work for work in works if work in options.works]
            if name in options.models and kind in options.formats and chosen:
                yield name, kind, chosen

    def _earlier(self, key: str, field: str) -> dict[str, Any]:
        found: dict[str, Any] = self.results["runs"].get(key, {}).get(field, {})
        return found

    def forget_rates(self) -> None:
        """Drops the rates that this race will measure, and keeps the peers' best settings."""
        for name, kind, works in self._chosen():
            if "steps" in works and "tokenloom" in self._engines:
                self._earlier(f"steps/{name}/{kind}", "rates").clear()
            for engine in self._engines:
                for work in works:
                    self._earlier(f"{engine}/{name}/{kind}", "rates").pop(work, None)

    def _keep(self, key: str, run: dict[str, Any]) -> None:
        earlier = self._earlier(key, "rates")
        best = earlier | {work: max(rate, earlier.get(work, 0)) for work, rate in run["rates"].items()}
        settings = self._earlier(key, "settings") | run.get("settings", {})
        self.results["runs"][key] = self.results["runs"].get(key, {}) | run | {"rates": best, "settings": settings}
        print(key, ", ".join(f"{work} {rate:.4g}" for work, rate in run["rates"].items()), file=sys.stderr, flush=True)

    def _run(self, key: str, **arguments: Any) -> None:
        request = json.dumps(arguments | {"threads": self._options.threads}, default=str)
        command = [sys.executable, "-m", "benchmarks.runners", key.partition("/")[0], request]
        self._keep(key, json.loads(run_program(*command, env=self._environment).stdout.splitlines()[-1]))

    def _beaten(self, engine: str, file: str, work: str) -> bool:
        rates = {peer: rate for peer in report.PEERS if (rate := self._earlier(f"{peer}/{file}", "rates").get(work))}
        return engine in rates and rates[engine] < _BEATEN * max(rates.values())

    def round(self, quantizer: Path | None) -> Iterator[None]:
        """Yields after each run, so that the results can be saved."""
        options = self._options
        self._run("limits")
        for name, kind, chosen in self._chosen():
            self.results["work"][name] = models.work_of(name, options.store)
            if kind == "FP8":
                if "tokenloom" in self._engines:
                    self._run(f"tokenloom/{name}/{kind}", path=models.fp8_folder_of(name, options.store), works=chosen)
                    yield
                continue
            file = models.gguf_of(name, kind, options.store, quantizer)
            if "steps" in chosen and "tokenloom" in self._engines:
                self._run(f"steps/{name}/{kind}", path=file)
            for engine in self._engines:
                key = f"{engine}/{name}/{kind}"
                works = {
                    work: WORKS[work]
                    for work in chosen
                    if work in WORKS and not self._beaten(engine, f"{name}/{kind}", work)
                }
                if works and (peer := self._peers.get(engine)):
                    self._keep(key, peer.run(file, works, options.threads, self._earlier(key, "settings")))
                elif works:
                    self._run(key, path=file, works=list(works))
                yield


def program(name: str) -> Path:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return Path(found)


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds, works, engines = list(dict.fromkeys(kind for _, kind in FILES)), [*WORKS, "steps"], list(report.ENGINES)
    parser.add_argument("llama_bench", nargs="+", type=program, help="llama.cpp's llama-bench, ik_llama.cpp's, or both")
    parser.add_argument(
        "--avx2", nargs="+", type=program, help="the same, built for AVX2 alone: race again, all capped"
    )
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--formats", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--works", nargs="+", choices=works, default=works)
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--threads", type=count, default=2)
    parser.add_argument("--rounds", type=count, default=2)
    parser.add_argument("--store", type=Path, default=models.DEFAULT_STORE, help="where the models are kept (29 GB)")
    again = parser.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="add these rounds to the last race's")
    again.add_argument("--retime", action="store_true", help="replace the chosen rates in the last race")
    again.add_argument("--report", action="store_true", help="time nothing, and show the last race")
    parser.add_argument("--write", action="store_true", help="put the tables and the chart in docs/performance.md")
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    peers, capped = (
        {peer.name: peer for peer in map(peer_of, paths or [])} for paths in (options.llama_bench, options.avx2)
    )
    if len(peers) < len(options.llama_bench):
        parser.error("give at most one llama-bench from each of llama.cpp and ik_llama.cpp")
    if capped and capped.keys() != peers.keys():
        parser.error(f"--avx2 needs a llama-bench from {' and one from '.join(peers)}")
    if "openvino" in options.engines and not options.report and not importlib.util.find_spec("openvino_genai"):
        parser.error("OpenVINO GenAI is not installed. Run pip install openvino-genai, or leave it out of --engines")
    # Never the fork's, whose mixes of types differ.
    quantizer = peers["llama.cpp"].beside("llama-quantize") if "llama.cpp" in peers else None
    if not quantizer:
        print("llama.cpp's llama-quantize is not beside a llama-bench, so K formats are left out", file=sys.stderr)
        options.formats = [kind for kind in options.formats if "_K" not in kind]
    if not any(
        name in options.models and kind in options.formats and {*works} & {*options.works}
        for (name, kind), works in FILES.items()
    ):
        parser.error("no row has these --models, --formats and --works")
    if not options.avx2 and choose_isa().startswith(("avx512", "avxvnni", "amx")):
        print("This CPU has more than AVX2. Give --avx2 for that comparison too", file=sys.stderr)

    races = [Race(peers, options), *([Race(capped, options, capped=True)] if capped else [])]
    options.store.mkdir(parents=True, exist_ok=True)
    saved = options.store / "race.json"
    if options.resume or options.retime or options.report:
        earlier = json.loads(saved.read_text()) if saved.exists() else []
        if [results["threads"] for results in earlier] != [options.threads] * len(races):
            parser.error(f"{saved} holds no race with these --threads and --avx2")
        for race, results in zip(races, earlier, strict=True):
            race.results = results
            if options.retime:
                race.forget_rates()
    for race in [] if options.report else races * options.rounds:
        for _ in race.round(quantizer):
            saved.write_text(json.dumps([each.results for each in races], indent=1))
    report.publish([race.results for race in races], options.write)


if __name__ == "__main__":
    main()
