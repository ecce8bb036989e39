"""Measures the time from process start to the first token, and peak memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import models

_SCORE_A_WINDOW = """
import sys, tokenloom
model = tokenloom.load(sys.argv[1], bits=int(sys.argv[2]) or None)
model.score([i % 40000 for i in range(model.info.context_length)], logprobs=5)
"""


def _run(*arguments: str) -> tuple[float, float]:
    """Seconds to the first byte of output, and peak resident bytes."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"python {' '.join(arguments)} failed")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--store", type=Path, default=models.DEFAULT_STORE, help="where a GGUF file is kept")
    options = parser.parse_args()
    with ProcessPoolExecutor(1) as elsewhere:  # a child's peak memory starts from its parent's
        gguf = str(elsewhere.submit(models.gguf_of, "135M", "Q4_0", options.store, None).result())
    cases = {"bfloat16": (models.SMALL, 0), "bits=8": (models.SMALL, 8), "bits=4": (models.SMALL, 4), "Q4_0": (gguf, 0)}
    print("| Weights | First token | Size | Peak beyond weights | Scoring 8,192 tokens: beyond weights and cache |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, (source, bits) in cases.items():
        model = [source, *(["--bits", str(bits)] if bits else [])]
        info = json.loads(subprocess.check_output([sys.executable, "-m", "tokenloom", "info", *model, "--json"]))
        generate = ["-m", "tokenloom", "generate", *model, "Why is the sky blue?", "--max-tokens", "16"]
        seconds, peaks = zip(*(_run(*generate) for _ in range(options.rounds)), strict=True)
        weights, window = info["weight_bytes"], info["cache_bytes"] / 4  # the default cache is four windows
        scoring = _run("-c", _SCORE_A_WINDOW, source, str(bits))[1] - weights - window
        print(
            f"| {name} | {statistics.median(seconds):.2f} s | {weights / 1e6:.0f} MB "
            f"| {(max(peaks) - weights) / 1e6:.0f} MB | {scoring / 1e6:.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
