"""Measures the time from process start to the first token, and peak memory."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import models
from benchmarks.processes import measure

_SCORE_A_WINDOW = """
import sys, tokenloom
model = tokenloom.load(sys.argv[1], bits=int(sys.argv[2]) or None)
model.score([i % 40000 for i in range(model.info.context_length)], logprobs=5)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--store", type=Path, default=models.DEFAULT_STORE, help="where a GGUF file is kept")
    options = parser.parse_args()
    gguf = str(models.gguf_of("135M", "Q4_0", options.store, None))
    cases = {"bfloat16": (models.SMALL, 0), "bits=8": (models.SMALL, 8), "bits=4": (models.SMALL, 4), "Q4_0": (gguf, 0)}
    print("| Weights | First token | Size | Peak beyond weights | Scoring 8,192 tokens: beyond weights and cache |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, (source, bits) in cases.items():
        model = [source, *(["--bits", str(bits)] if bits else [])]
        info = json.loads(subprocess.check_output([sys.executable, "-m", "tokenloom", "info", *model, "--json"]))
        generate = ["-m", "tokenloom", "generate", *model, "Why is the sky blue?", "--max-tokens", "16"]
        seconds, peaks, _ = zip(*(measure(*generate) for _ in range(options.rounds)), strict=True)
        weights, window = info["weight_bytes"], info["cache_bytes"] / 4  # the default cache is four windows
        scoring = measure("-c", _SCORE_A_WINDOW, source, bits).peak_bytes - weights - window
        print(
            f"| {name} | {statistics.median(seconds):.2f} s | {weights / 1e6:.0f} MB "
            f"| {(max(peaks) - weights) / 1e6:.0f} MB | {scoring / 1e6:.0f} MB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
