"""Measures Python's share of a decode step, what a shared prompt saves, and what a busy neighbour costs."""

import argparse
import random
import statistics
import subprocess
import sys
import time
from typing import Any

import tokenloom
from benchmarks import models
from tokenloom.model import pipeline_of

SAMPLED: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1, "ignore_eos": True}
NEW_TOKENS = 256
SHARED_TOKENS, OWN_TOKENS, BATCH = 2000, 20, 8


class _TimedProgram:
    """Stands in for a model's native program. Its own cost counts as Python's."""

    def __init__(self, model: tokenloom.Model) -> None:
        backend: Any = pipeline_of(model).engine.backend
        self._run, backend._program = backend._program.run, self
        self.seconds, self.steps = 0.0, 0

    def run(self, step: dict[str, Any]) -> None:
        start = time.perf_counter()
        self._run(step)
        self.seconds += time.perf_counter() - start
        self.steps += 1


def _step_times(model: tokenloom.Model, native: _TimedProgram, seed: int, speculate: bool) -> tuple[float, float]:
    """Mean seconds in a step, and those of them outside the native call."""
    prompt = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
    with model.stream(prompt, max_tokens=NEW_TOKENS, seed=seed, speculate=speculate, **SAMPLED) as stream:
        next(stream)
        native.seconds, native.steps = 0.0, 0
        start = time.perf_counter()
        for _ in stream:
            pass
        seconds = time.perf_counter() - start
    return seconds / native.steps, (seconds - native.seconds) / native.steps


def table(rounds: int = 7, threads: int | None = None) -> str:
    """SmolLM2-135M at 4 bits, streamed, with top-p and a repetition penalty. Medians of the rounds."""
    lines = ["| Speculation | Step | Outside the native call | Share |", "| --- | ---: | ---: | ---: |"]
    with tokenloom.load(models.SMALL, bits=4, threads=threads) as model:
        native = _TimedProgram(model)
        for speculate in (True, False):
            times = [_step_times(model, native, seed, speculate) for seed in range(rounds)]
            step, python = (statistics.median(column) for column in zip(*times, strict=True))
            share = statistics.median(outside / whole for whole, outside in times)
            name = "on (the default)" if speculate else "off"
            lines.append(f"| {name} | {step * 1e3:.2f} ms | {python * 1e6:.0f} µs | {share:.1%} |")
    return "\n".join(lines)


def _first_token_times(model: tokenloom.Model, generator: random.Random) -> dict[str, float]:
    def ids(count: int) -> list[int]:
        return generator.choices(range(model.info.vocab_size), k=count)

    start = ids(SHARED_TOKENS)
    prompt = start + ids(OWN_TOKENS)
    first = model.generate(prompt, max_tokens=16, ignore_eos=True)
    turn = model.generate(prompt + first.token_ids + ids(OWN_TOKENS), max_tokens=1)
    other = model.generate(start + ids(OWN_TOKENS), max_tokens=1)
    start = ids(SHARED_TOKENS)
    batch = model.generate_many([start + ids(OWN_TOKENS) for _ in range(BATCH)], max_tokens=1)
    waits = [completion.timings.first_token_seconds for completion in batch]
    return {
        "A new prompt": first.timings.first_token_seconds,
        "Its second turn": turn.timings.first_token_seconds,
        "Another request with that start": other.timings.first_token_seconds,
        f"What each further request adds to a new batch of {BATCH}": (max(waits) - waits[0]) / (BATCH - 1),
    }


def reuse_table(rounds: int = 3, threads: int | None = None) -> str:
    """SmolLM2-360M at 4 bits: prompts of 2,000 shared tokens and 20 of their own. Medians of the rounds."""
    generator = random.Random(0)
    with tokenloom.load(models.HUB_MODELS["360M"], bits=4, threads=threads) as model:
        times = [_first_token_times(model, generator) for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in times) for name in times[0]}
    cold = next(iter(medians.values()))
    rows = [f"| {name} | {seconds * 1e3:.0f} ms | {cold / seconds:.0f} |" for name, seconds in medians.items()]
    return "\n".join(["| Request | To its first token | Times sooner |", "| --- | ---: | ---: |", *rows])


def neighbour_table(rounds: int = 5, threads: int | None = None) -> str:
    """Decoding at 4 bits on every core, alone and beside one process that never sleeps. Medians of the rounds."""

    def rate(model: tokenloom.Model) -> float:
        return model.generate([1], max_tokens=96, temperature=0, ignore_eos=True).timings.decode_rate

    def rate_in_company(model: tokenloom.Model) -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                return rate(model)
            finally:
                neighbour.kill()

    lines = ["| Model | Alone, tokens/s | Beside a busy process | Kept |", "| --- | ---: | ---: | ---: |"]
    for name in ("135M", "360M"):
        with tokenloom.load(models.HUB_MODELS[name], bits=4, threads=threads, speculate=False) as model:
            rates = [(rate(model), rate_in_company(model)) for _ in range(rounds)]
        alone, beside = (statistics.median(column) for column in zip(*rates, strict=True))
        lines.append(f"| {name} | {alone:.0f} | {beside:.0f} | {beside / alone:.0%} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int)
    threads = parser.parse_args().threads
    for measure in (table, reuse_table, neighbour_table):
        print(measure(threads=threads), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
