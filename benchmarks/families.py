"""Races llama.cpp on random Q4_0 models with the shapes of current families."""

import argparse
import sys
from pathlib import Path

import numpy as np

import tokenloom
from benchmarks.family_files import SHAPES, file_of
from benchmarks.llama_cpp import LlamaCpp, peer_of
from benchmarks.models import DEFAULT_STORE
from benchmarks.race import count, program
from benchmarks.runners import PROMPT_TOKENS, WORKS
from tokenloom.evaluate.speed import Stopwatch

NEW_TOKENS = 64
BOTH = {"prefill": WORKS["prefill"]._replace(samples=2), "decode": WORKS["decode"]._replace(new=NEW_TOKENS)}


def _race(file: Path, rival: LlamaCpp, threads: int, rounds: int) -> list[tuple[float, float]]:
    """Our best rate and llama.cpp's, for each work. Other work on the machine can only slow a run down."""
    ours = theirs = dict.fromkeys(BOTH, 0.0)
    settings: dict[str, str] = {}
    with tokenloom.load(file, threads=threads, context_length=2 * PROMPT_TOKENS, speculate=False) as model:
        if not np.isfinite(model.logits([1, 300, 301])).all():
            sys.exit(f"{file} gives logits that are not finite. Delete it, and it will be written again")
        watch = Stopwatch(model, 1)
        for _ in range(rounds):
            rates = {"prefill": watch.prefill_rate(PROMPT_TOKENS), "decode": watch.decode_rate(NEW_TOKENS)}
            ours = {work: max(ours[work], rates[work]) for work in BOTH}
            run = rival.run(file, BOTH, threads, settings)
            theirs, settings = {work: max(theirs[work], run["rates"][work]) for work in BOTH}, run["settings"]
    return [(ours[work], theirs[work]) for work in BOTH]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=program, help="the path of a llama-bench that knows Qwen3.5")
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--threads", type=count, default=2)
    parser.add_argument("--rounds", type=count, default=2)
    parser.add_argument("--store", type=Path, default=DEFAULT_STORE, help="where the models are kept (2.4 GB)")
    options = parser.parse_args()
    files = {name: file_of(name, options.store) for name in options.only}
    rival = peer_of(options.llama_bench)
    print(f"| Model | Prefill, {PROMPT_TOKENS} | {rival.name} | Ratio | Decode, {NEW_TOKENS} | {rival.name} | Ratio |")
    print("| --- |" + " ---: |" * 6, flush=True)
    for name, file in files.items():
        rates = _race(file, rival, options.threads, options.rounds)
        cells = [f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}" for ours, theirs in rates]
        print(f"| {SHAPES[name].title} | {' | '.join(cells)} |", flush=True)
    print(
        f"\nTokens a second, with {options.threads} threads on {rival.build['cpu']}. "
        f"{rival.name} is {rival.build['version']}."
    )


if __name__ == "__main__":
    main()
