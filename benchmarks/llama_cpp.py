"""Times llama.cpp and its fork, ik_llama.cpp, with their own benchmark programs."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.runners import DEPTH, WORKS, Workload

_BYTE_CACHE = "-ctk q8_0 -ctv q8_0"


class ProgramFailed(SystemExit):
    pass


class LlamaCpp:
    """A work's first run on a file tries each setting once, at full size, so the search also gives samples."""

    name = "llama.cpp"
    _SETTINGS = ("-fa 0", "-fa 1")
    _DEEP_SETTINGS: tuple[str, ...] = (*_SETTINGS, f"-fa 1 {_BYTE_CACHE}")
    _NO_WARM_UP: tuple[str, ...] = ("--no-warmup",)

    def __init__(self, llama_bench: Path) -> None:
        self._bench = llama_bench.absolute()
        self.build: dict[str, str] = {}

    def beside(self, name: str) -> Path | None:
        return path if (path := self._bench.with_name(name)).exists() else None

    def run(self, file: Path, works: Mapping[str, Workload], threads: int, known: Mapping[str, str]) -> dict[str, Any]:
        """Gives each work's best rate and its flags. `known` has the flags that earlier runs found."""
        trials: dict[str, dict[str, Workload]] = {}
        for name, work in works.items():
            for flags in [known[name]] if name in known else self._DEEP_SETTINGS if work.deep else self._SETTINGS:
                trials.setdefault(flags, {})[name] = work
        rates: dict[str, float] = {}
        settings = {}
        for flags, chosen in trials.items():
            try:
                found = self._rates(["-m", file.absolute(), "-t", threads, "-ngl", 0], flags, chosen)
            except ProgramFailed as failure:
                if "failed to load model" not in str(failure):
                    raise
                print(f"  {self.name} {flags}: does not load {file.name}", file=sys.stderr)
                continue
            for name, rate in found.items():
                print(f"  {self.name} {flags}: {name} {rate:.4g}", file=sys.stderr, flush=True)
                if rate > rates.get(name, 0):
                    rates[name], settings[name] = rate, flags
        return {"rates": rates, "settings": settings} | self.build

    def _rates(self, common: list[object], flags: str, works: dict[str, Workload]) -> dict[str, float]:
        rates = {}
        batched = self.beside("llama-batched-bench")
        if batched and {"long-prefill", "deep-decode"} <= works.keys():  # one long prompt then serves both
            ((rates["long-prefill"], rates["deep-decode"]),) = self._batched(common, flags, DEPTH, WORKS["deep-decode"])
        for name, work in works.items():
            if work.sequences == 1 and name not in rates:
                rates[name] = self._single(common, flags, work)
            elif work.sequences > 1 and batched:
                rates[name] = max(decode for _, decode in self._batched(common, flags, 1, work))
        return rates

    def _sizes(self, work: Workload) -> list[object]:
        if work.depth:
            return ["-p", 0, "-n", work.new, "-d", work.depth]
        # A short test comes first, as a warm-up: llama.cpp's own would run the whole prompt once more.
        return ["-p", f"16,{work.prompt}" if work.prompt else 1, "-n", work.new]

    def _single(self, common: list[object], flags: str, work: Workload) -> float:
        options = [*self._sizes(work), "-r", work.samples, *self._NO_WARM_UP, *flags.split(), "-o", "json"]
        output = run_program(self._bench, *common, *options).stdout
        # Only the last test is read. The fork may print remarks of its own between them.
        run, _ = json.JSONDecoder().raw_decode(output, output.rindex("{\n"))
        self.build = {"version": run["build_commit"], "cpu": run["cpu_info"].split(", ")[-1].strip()}
        return float(max(run["samples_ts"]))

    def _batched_flags(self, flags: str) -> str:
        return flags.replace("-fa 1", "-fa on").replace("-fa 0", "-fa off")

    def _batched(self, common: list[object], flags: str, prompt: int, work: Workload) -> list[tuple[float, float]]:
        """Gives each sample's prefill and decode rates, from the table that both projects print."""
        context = max(2048, prompt + 256)
        sizes = [
            "-c",
            context,
            "-npp",
            prompt,
            "-ntg",
            work.new,
            "-npl",
            ",".join([str(work.sequences)] * work.samples),
        ]
        with tempfile.TemporaryDirectory() as folder:  # for ik_llama.cpp's log file
            program = self.beside("llama-batched-bench")
            result = run_program(program, *common, *sizes, *self._batched_flags(flags).split(), cwd=folder)
        lines = [line for line in (result.stdout + result.stderr).splitlines() if line.startswith("|")]
        header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
        return [(float(row[header.index("S_PP t/s")]), float(row[header.index("S_TG t/s")])) for row in rows]


class IkLlamaCpp(LlamaCpp):
    """`-rtr` repacks the weights on loading, which helps some types and works and slows others."""

    name = "ik_llama.cpp"
    _SETTINGS = ("-fa 1 -rtr 0", "-fa 1 -rtr 1")
    _DEEP_SETTINGS = (*_SETTINGS, *(f"{flags} {_BYTE_CACHE}" for flags in _SETTINGS))
    _NO_WARM_UP = ()  # its own is one token

    def _sizes(self, work: Workload) -> list[object]:
        return ["-p", 0, "-n", 0, "-gp", f"{work.depth},{work.new}"] if work.depth else super()._sizes(work)

    def _batched_flags(self, flags: str) -> str:
        return flags.replace("-rtr 0", "").replace("-rtr 1", "-rtr")


def peer_of(llama_bench: Path) -> LlamaCpp:
    """Tells the two projects' programs apart by their help."""
    text = subprocess.run([llama_bench, "--help"], capture_output=True, text=True, check=False).stdout
    if "--n-prompt" not in text:
        sys.exit(f"{llama_bench} is not a llama-bench")
    return (IkLlamaCpp if "--run-time-repack" in text else LlamaCpp)(llama_bench)


def run_program(*command: object, **options: Any) -> "subprocess.CompletedProcess[str]":
    words = [str(part) for part in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    if result.returncode:
        raise ProgramFailed(f"{' '.join(words)} failed:\n{result.stderr}")
    return result
