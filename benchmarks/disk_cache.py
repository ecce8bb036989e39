"""Times a long prompt's first token in a new process, without and with its prefix on disk."""

import argparse
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import tokenloom
from benchmarks.models import DEFAULT_STORE, NAMES, folder_of


def _reply(model: Path, tokens: int, folder: str | None) -> tokenloom.Completion:
    prompt = random.Random(0).sample(range(100, 30000), tokens)
    with tokenloom.load(model, bits=4, disk_cache=folder) as loaded:
        return loaded.generate(prompt, max_tokens=8, logprobs=5, seed=0)


def in_a_new_process(model: Path, tokens: int, folder: str | None) -> tokenloom.Completion:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_reply, model, tokens, folder).result()


def drop_from_memory(folder: str) -> None:
    """Makes the next read come from the disk itself, as after a reboot."""
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=NAMES, default="360M")
    parser.add_argument("--store", type=Path, default=DEFAULT_STORE)
    parser.add_argument("--tokens", type=int, default=4000)
    arguments = parser.parse_args()
    model = folder_of(arguments.model, arguments.store)
    arguments.store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.store) as folder:
        runs = {"No disk cache": in_a_new_process(model, arguments.tokens, None)}
        for name in ("Writing it", "After a restart", "After a restart, with the files out of memory"):
            if "out of memory" in name:
                drop_from_memory(folder)
            runs[name] = in_a_new_process(model, arguments.tokens, folder)
    plain = runs["No disk cache"]
    print("| Run | Seconds to the first token | Times sooner |\n| --- | ---: | ---: |")
    for name, run in runs.items():
        seconds = run.timings.first_token_seconds
        print(f"| {name} | {seconds:.2f} | {plain.timings.first_token_seconds / seconds:.1f} |")
    if any(run.tokens != plain.tokens for run in runs.values()):
        sys.exit("The replies differ")


if __name__ == "__main__":
    main()
