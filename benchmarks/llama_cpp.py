"""Times llama.cpp with its own benchmark programs."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.runners import DEPTH, NEW_TOKENS, PROMPT_TOKENS, SAMPLES, SEQUENCES


def output_of(*command: object, **options: Any) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return str(result.stdout)


class LlamaCpp:
    """The first run of a work on a file tries flash attention on and off. Later ones keep to the better."""

    def __init__(self, llama_bench: Path, new_tokens: int = NEW_TOKENS) -> None:
        self._bench, self._new_tokens = llama_bench, new_tokens
        self._best: dict[tuple[Path, str], tuple[float, int]] = {}
        self.version = self.cpu = ""

    def beside(self, name: str) -> Path | None:
        return path if (path := self._bench.with_name(name)).exists() else None

    def run(self, file: Path, works: list[str], threads: int) -> dict[str, Any]:
        settings = {work: [self._best[file, work][1]] if (file, work) in self._best else [0, 1] for work in works}
        for flash in (0, 1):
            for work, rate in self._rates(file, [work for work in works if flash in settings[work]], threads, flash):
                self._best[file, work] = max(self._best.get((file, work), (0.0, 0)), (rate, flash))
        rates = {work: self._best[file, work][0] for work in works if (file, work) in self._best}
        return {"rates": rates, "version": self.version, "cpu": self.cpu}

    def _rates(self, file: Path, works: list[str], threads: int, flash: int) -> Iterator[tuple[str, float]]:
        common = ["-m", file, "-t", threads, "-ngl", 0]
        for deep, depth in (("", 0), ("deep ", DEPTH)):
            prompt, new = PROMPT_TOKENS * (f"{deep}prefill" in works), self._new_tokens * (f"{deep}decode" in works)
            if not prompt and not new:
                continue
            # The first sample is the warm-up.
            sizes = ["-p", prompt, "-n", new, "-d", depth, "-r", SAMPLES, "--no-warmup"]
            for run in json.loads(output_of(self._bench, *common, *sizes, "-fa", flash, "-o", "json")):
                self.version, self.cpu = run["build_commit"], run["cpu_info"].strip()
                yield deep + ("prefill" if run["n_prompt"] else "decode"), max(run["samples_ts"])
        if "batch" in works and (batched := self.beside("llama-batched-bench")):
            sizes = ["-c", 2048, "-npp", 1, "-ntg", self._new_tokens, "-npl", ",".join([str(SEQUENCES)] * SAMPLES)]
            lines = output_of(batched, *common, *sizes, "-fa", "on" if flash else "off", "--output-format", "jsonl")
            yield "batch", max(json.loads(line)["speed_tg"] for line in lines.splitlines() if line.startswith("{"))
