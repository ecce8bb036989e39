"""Times the engines that have a Python interface. The race gives each run a process of its own.

Every rate is in tokens a second, on fresh random prompts, and is the best of a few samples: other work on the machine
can only slow one down.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

PROMPT_TOKENS, NEW_TOKENS, SEQUENCES, DEPTH = 512, 32, 8, 4096
SAMPLES = 2
WORKS = {
    "prefill": f"Prefill, {PROMPT_TOKENS} tokens",
    "decode": "Decode, one sequence",
    "batch": f"Decode, {SEQUENCES} sequences",
    "deep prefill": f"Prefill, {DEPTH:,} tokens deep",
    "deep decode": f"Decode, {DEPTH:,} tokens deep",
}

Generate = Callable[[list[list[int]], int], object]


def _ids(count: int) -> list[int]:
    return random.sample(range(100, 30000), count)


def _rates(generate: Generate, works: list[str]) -> dict[str, float]:
    """Deep works start from a prefix that the engine has cached, as llama-bench's do."""
    prefix = _ids(DEPTH) if any("deep" in work for work in works) else []
    generate([prefix + _ids(8)], 2)
    rates = {}
    for work in works:
        start = prefix if "deep" in work else []
        sequences = SEQUENCES if work == "batch" else 1
        prompt, new = (PROMPT_TOKENS, 1) if "prefill" in work else (1, NEW_TOKENS)
        seconds = []
        for _ in range(SAMPLES):
            prompts = [start + _ids(prompt) for _ in range(sequences)]
            began = time.perf_counter()
            generate(prompts, new)
            seconds.append(time.perf_counter() - began)
        rates[work] = sequences * prompt * new / min(seconds)
    return rates


def run_tokenloom(path: str, works: list[str], threads: int, bits: int | None = None) -> dict[str, Any]:
    from importlib.metadata import version

    import tokenloom

    with tokenloom.load(path, threads=threads, bits=bits, context_length=2 * DEPTH, speculate=False) as model:
        rates = _rates(lambda ids, new: model.generate_many(ids, max_tokens=new, temperature=0, ignore_eos=True), works)
        info = model.info
    return {"rates": rates, "version": f"{version('tokenloom')} ({info.kernels})", "decode_bytes": info.decode_bytes}


def run_openvino(path: str, works: list[str], threads: int) -> dict[str, Any]:
    os.environ["CI"] = "true"  # turns its telemetry off
    import numpy as np
    import openvino
    import openvino_genai

    try:
        pipeline = openvino_genai.LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=threads)
    except RuntimeError:  # it reads only some of GGUF's types
        return {"rates": {}, "version": openvino_genai.__version__.partition("-")[0]}

    def generate(prompts: list[list[int]], new: int) -> None:
        result = pipeline.generate(openvino.Tensor(np.array(prompts)), max_new_tokens=new, ignore_eos=True)
        assert [len(tokens) for tokens in result.tokens] == [new] * len(prompts)

    return {"rates": _rates(generate, works), "version": openvino_genai.__version__.partition("-")[0]}


def run_transformers(path: str, works: list[str], threads: int) -> dict[str, Any]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)

    def generate(prompts: list[list[int]], new: int) -> None:
        model.generate(torch.tensor(prompts), min_new_tokens=new, max_new_tokens=new, do_sample=False)

    return {"rates": _rates(generate, works), "version": transformers.__version__}


def run_limits(threads: int) -> dict[str, Any]:
    from benchmarks.peaks import multiply_rate
    from tokenloom.backends.cpu import peaks, runtime

    on = runtime.Runtime(threads, runtime.choose_isa())
    rates = {"integers": multiply_rate(on, integers=True), "floats": multiply_rate(on, integers=False)}
    return {"rates": rates | {"bandwidth": peaks.read_bandwidth(on)}, "version": on.isa}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[f"run_{sys.argv[1]}"](**json.loads(sys.argv[2]))))
