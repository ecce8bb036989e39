"""Times the engines that have a Python interface. The race gives each run a process of its own.

Every rate is in tokens a second, on fresh random prompts, and is the best of its samples: other work on the machine
can only slow one down.
"""

import json
import os
import random
import sys
import time
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

PROMPT_TOKENS, NEW_TOKENS, SEQUENCES, DEPTH = 512, 32, 8, 4096
STEP_TOKENS, STEP_DEPTH, STEP_SAMPLES = (1, 2, 3, 4, 8, 16), 128, 10


class Workload(NamedTuple):
    """A prompt to prefill or tokens to decode, after `depth` cached ones. `samples` is for each round."""

    title: str
    prompt: int = 0
    new: int = 0
    sequences: int = 1
    depth: int = 0
    samples: int = 1

    @property
    def deep(self) -> bool:
        return max(self.prompt, self.depth) == DEPTH


WORKS = {
    "prefill": Workload(f"Prefill, {PROMPT_TOKENS} tokens", prompt=PROMPT_TOKENS),
    "decode": Workload("Decode, one sequence", new=NEW_TOKENS, samples=2),
    "batch": Workload(f"Decode, {SEQUENCES} sequences", new=NEW_TOKENS // 2, sequences=SEQUENCES, samples=2),
    "long-prefill": Workload(f"Prefill, {DEPTH:,} tokens", prompt=DEPTH),
    "deep-decode": Workload(f"Decode, {DEPTH:,} tokens deep", new=NEW_TOKENS, depth=DEPTH),
}

Generate = Callable[[list[list[int]], int], object]


def _ids(count: int) -> list[int]:
    return random.sample(range(100, 30000), count)


def _rates(generate: Generate, works: list[str]) -> dict[str, float]:
    """Deep decoding starts from a prefix that the engine has cached: the long prompt, if that came just before."""
    generate([_ids(16)], 2)
    rates = {}
    prompts: list[list[int]] = [[]]
    for name in works:
        work = WORKS[name]
        start = prompts[0][: work.depth]
        if len(start) < work.depth:
            generate([start := _ids(work.depth)], 1)
        prompt, new, seconds = work.prompt or 1, work.new or 1, []
        for _ in range(work.samples):
            prompts = [start + _ids(prompt) for _ in range(work.sequences)]
            began = time.perf_counter()
            generate(prompts, new)
            seconds.append(time.perf_counter() - began)
        rates[name] = work.sequences * prompt * new / min(seconds)
    return rates


def run_tokenloom(path: str, works: list[str], threads: int) -> dict[str, Any]:
    from importlib.metadata import version

    import tokenloom

    with tokenloom.load(path, threads=threads, context_length=2 * DEPTH, speculate=False) as model:
        rates = _rates(lambda ids, new: model.generate_many(ids, max_tokens=new, temperature=0, ignore_eos=True), works)
        info = model.info
    return {"rates": rates, "version": f"{version('tokenloom')} ({info.kernels})", "decode_bytes": info.decode_bytes}


def run_steps(path: str, threads: int) -> dict[str, Any]:
    """Times the steps that check drafts: a few tokens of one sequence, each with its logits and a greedy choice."""
    import tokenloom
    from tokenloom.backends import Sampling, Work
    from tokenloom.model import pipeline_of

    with tokenloom.load(path, threads=threads, context_length=2 * PROMPT_TOKENS, speculate=False) as model:
        backend = pipeline_of(model).engine.backend
        assert backend is not None
        tokens, greedy = array("i", _ids(STEP_DEPTH + max(STEP_TOKENS))), Sampling(0, temperature=0.0)
        pages = array("i", range(len(tokens) // backend.limits.page_tokens + 1))
        backend.step([Work(tokens, pages, 0, STEP_DEPTH, 1, greedy)])
        rates = dict.fromkeys(STEP_TOKENS, 0.0)
        for count in STEP_TOKENS * STEP_SAMPLES:
            work = Work(tokens[: STEP_DEPTH + count], pages, STEP_DEPTH, count, count, greedy, drafted=count - 1)
            began = time.perf_counter()
            (outcome,) = backend.step([work])
            rates[count] = max(rates[count], count / (time.perf_counter() - began))
            assert len(outcome.choices) == count, outcome.error
    return {"rates": rates}


def run_openvino(path: str, works: list[str], threads: int) -> dict[str, Any]:
    os.environ["CI"] = "true"  # turns its telemetry off
    import numpy as np
    import openvino
    import openvino_genai

    try:
        pipeline = openvino_genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=threads)
    except (RuntimeError, IndexError):  # it reads only some of GGUF's types and architectures
        return {"rates": {}, "version": openvino_genai.__version__.partition("-")[0]}

    def generate(prompts: list[list[int]], new: int) -> None:
        result = pipeline.generate(openvino.Tensor(np.array(prompts)), max_new_tokens=new, ignore_eos=True)
        assert [len(tokens) for tokens in result.tokens] == [new] * len(prompts)

    return {"rates": _rates(generate, works), "version": openvino_genai.__version__.partition("-")[0]}


def run_limits(threads: int) -> dict[str, Any]:
    from benchmarks.peaks import multiply_rate
    from tokenloom.backends.cpu import peaks, runtime

    on = runtime.Runtime(threads, runtime.choose_isa())
    rates = {"integers": multiply_rate(on, integers=True), "floats": multiply_rate(on, integers=False)}
    return {"rates": rates | {"bandwidth": peaks.read_bandwidth(on)}, "version": on.isa}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[f"run_{sys.argv[1]}"](**json.loads(sys.argv[2]))))
