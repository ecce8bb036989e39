"""Counts the steps that a short request waits beside a long prompt and 128 replies, with the server's policy."""

import argparse
import random
import time
from pathlib import Path

import tokenloom
from benchmarks.models import DEFAULT_STORE, NAMES, folder_of
from tokenloom.backends import Outcome, Step
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.model import pipeline_of
from tokenloom.pipeline.generation import Generation
from tokenloom.server.config import ServerConfig

REPLIES, LONG_TOKENS, SHORT_TOKENS, SHORT_REQUESTS = 128, 4000, 24, 5


def measure(model: tokenloom.Model, new_tokens: int, as_choices: bool) -> tuple[int, float]:
    """Returns the most steps to a short request's first token, and the new tokens a second of the whole run."""
    pipeline, steps = pipeline_of(model), 0
    engine, jobs = pipeline.engine, list[Generation]()
    assert engine.backend
    step = engine.backend.step

    def counted(batch: Step) -> list[Outcome]:
        nonlocal steps
        steps += 1
        return step(batch)

    def submit(prompt_tokens: int, max_tokens: int, n: int = 1) -> Generation:
        prompt, options = random.sample(range(100, 30000), prompt_tokens), {"ignore_eos": True, "speculate": False}
        new = [pipeline.prepare(prompt, options | {"max_tokens": max_tokens}) for _ in range(n)]
        engine.submit(new)
        jobs.extend(new)
        return new[-1]

    def steps_to_first_token(job: Generation) -> int:
        before = steps
        engine.wait(lambda: job.generated > 0)
        return steps - before

    vars(engine.backend)["step"] = counted
    engine.set_policy(SchedulingPolicy(prefill_chunk=ServerConfig.prompt_chunk))
    began = time.perf_counter()
    for _ in range(1 if as_choices else REPLIES):
        submit(8, new_tokens, REPLIES if as_choices else 1)
    engine.wait(lambda: all(job.generated for job in jobs))
    submit(LONG_TOKENS, 1)
    waits = []
    for _ in range(SHORT_REQUESTS):
        later = steps + 2
        engine.wait(lambda: steps >= later or all(job.done for job in jobs))  # noqa: B023
        waits.append(steps_to_first_token(submit(SHORT_TOKENS, 8)))
    engine.wait(lambda: all(job.done for job in jobs))
    return max(waits), sum(job.generated for job in jobs) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=NAMES, default="135M")
    parser.add_argument("--store", type=Path, default=DEFAULT_STORE)
    parser.add_argument("--new-tokens", type=int, default=64)
    arguments = parser.parse_args()
    print("| The replies are | Steps to a first token, at most | New tokens a second |\n| --- | ---: | ---: |")
    for name, as_choices in ("choices of one request", True), ("separate requests", False):
        with tokenloom.load(folder_of(arguments.model, arguments.store), bits=4) as model:
            waited, rate = measure(model, arguments.new_tokens, as_choices)
        print(f"| {name} | {waited} | {rate:.0f} |")


if __name__ == "__main__":
    main()
