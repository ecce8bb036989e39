"""Runs Tokenloom and llama.cpp in turn on the same models and threads, and prints the ratios."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import models

FORMATS = {"Q4_0": ["--bits", "4"], "Q8_0": ["--bits", "8"], "BF16": []}
PROMPT_TOKENS, NEW_TOKENS = 512, 64


def _json_from(*command: object) -> Any:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def _race(llama_bench: str, folder: Path, file: Path, kind: str, threads: int, rounds: int) -> tuple[list[str], str]:
    """One row of the table, and what ran. Each figure is the median of the rounds, in which the engines alternate."""
    ours = []
    theirs: dict[str, defaultdict[object, list[float]]] = {"prefill": defaultdict(list), "decode": defaultdict(list)}
    for _ in range(rounds):
        sizes = ["--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS, "--repeats", 1]
        bench = [sys.executable, "-m", "tokenloom", "bench", folder, *FORMATS[kind]]
        ours.append(_json_from(*bench, *sizes, "--threads", threads, "--json"))
        sizes = ["-p", PROMPT_TOKENS, "-n", NEW_TOKENS, "-r", 1]
        for run in _json_from(llama_bench, "-m", file, *sizes, "-t", threads, "-ngl", 0, "-fa", "0,1", "-o", "json"):
            theirs["prefill" if run["n_prompt"] else "decode"][run["flash_attn"]].append(run["avg_ts"])

    cells = []
    for phase, by_setting in theirs.items():
        rate = statistics.median(result[f"{phase}_rate"] for result in ours)
        peer = max(map(statistics.median, by_setting.values()))
        cells += [f"{rate:.1f}", f"{peer:.1f}", f"**{rate / peer:.2f}**"]
    cells.append(f"{statistics.median(result['bandwidth_share'] for result in ours):.0%}")
    bandwidth = statistics.median(result["memory_bandwidth"] for result in ours) / 1e9
    setting = f"{run['cpu_info']}, {threads} threads, {ours[0]['info']['kernels']} kernels, {bandwidth:.0f} GB/s"
    return cells, f"{setting}; llama.cpp {run['build_commit']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="the path of any llama-bench")
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--store", type=Path, default=models.DEFAULT_STORE, help="where the models are kept (9 GB)")
    args = parser.parse_args()
    llama_bench = shutil.which(args.llama_bench)
    if not llama_bench:
        parser.error(f"{args.llama_bench} is not a program")
    if args.rounds < 1 or args.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    beside = Path(llama_bench).with_name("llama-quantize")
    quantizer = beside if beside.exists() else None

    files = {
        (name, kind): models.gguf_of(name, kind, args.store, quantizer) for name in args.models for kind in args.formats
    }
    print("| Model | Format | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio | Of bandwidth |")
    print("| --- | --- |" + " ---: |" * 7)
    for (name, kind), file in files.items():
        cells, setting = _race(llama_bench, models.folder_of(name, args.store), file, kind, args.threads, args.rounds)
        print(f"| {name} | {kind} | {' | '.join(cells)} |", flush=True)
    print(f"\nTokens a second. {setting}, with the better of its flash-attention settings for each figure.")


if __name__ == "__main__":
    main()
