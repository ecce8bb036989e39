"""Times a batch whose requests choose four LoRA adapters, beside one whose requests all choose the same."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import tokenloom
from benchmarks.models import DEFAULT_STORE, HUB_MODELS, folder_of
from tokenloom.checkpoint.safetensors import read_safetensors

ADAPTERS, REQUESTS, PROMPT_TOKENS, NEW_TOKENS = "abcd", 8, 16, 64


def write_adapter(model: Path, folder: Path, rank: int, seed: int) -> Path:
    """Random updates to every projection, in PEFT's format."""
    rng, tensors = np.random.default_rng(seed), {}
    for name, tensor in read_safetensors(model / "model.safetensors").items():
        if "_proj" in name:
            for part, shape in ("A", (rank, tensor.shape[1])), ("B", (tensor.shape[0], rank)):
                stored = f"base_model.model.{name.removesuffix('.weight')}.lora_{part}.weight"
                tensors[stored] = 0.01 * rng.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def requests_for(names: list[str | None]) -> list[tokenloom.Request]:
    return [
        tokenloom.Request(
            random.sample(range(100, 30000), PROMPT_TOKENS),
            adapter_name=names[index % len(names)],
            max_tokens=NEW_TOKENS,
            ignore_eos=True,
            seed=index,
        )
        for index in range(REQUESTS)
    ]


def rate(model: tokenloom.Model, names: list[str | None]) -> float:
    began = time.perf_counter()
    model.generate_many(requests_for(names))
    return REQUESTS * NEW_TOKENS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=HUB_MODELS, default="360M")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    source = folder_of(arguments.model, DEFAULT_STORE)
    with tempfile.TemporaryDirectory() as folder:
        adapters = {name: write_adapter(source, Path(folder, name), arguments.rank, ord(name)) for name in ADAPTERS}
        model = tokenloom.load(source, bits=4, adapters=adapters, speculate=False)
    choices: list[list[str | None]] = [[None], ["a"], [*ADAPTERS]]
    rounds = [[rate(model, names) for names in choices] for _ in range(arguments.rounds)]
    none, one, four = map(statistics.median, zip(*rounds, strict=True))
    share = statistics.median(four / one for _, one, four in rounds)
    print(f"New tokens a second: {none:.0f} with no adapter, {one:.0f} with one, {four:.0f} with four ({share:.0%}).")
    requests = requests_for([*ADAPTERS])[:4]
    mixed = [reply.token_ids for reply in model.generate_many(requests)]
    if mixed != [model.generate(each.prompt, **each.options).token_ids for each in requests]:
        sys.exit("A reply differs from the same request's alone")


if __name__ == "__main__":
    main()
