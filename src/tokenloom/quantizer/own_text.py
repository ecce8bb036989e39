"""Calibration windows that the model writes itself."""

import contextlib
from functools import partial
from pathlib import Path

import numpy as np

from tokenloom.backends.devices import DISK
from tokenloom.errors import TokenloomError
from tokenloom.loading.loader import load
from tokenloom.model import Model
from tokenloom.models.inventory import Inventory
from tokenloom.options import NO_CHECKPOINT_RULES, Options, Request
from tokenloom.quantizer.calibration import StepProgress, TokenWindows
from tokenloom.quantizer.openings import REQUESTS, TEXTS
from tokenloom.quantizer.original import FloatModel
from tokenloom.system import host

_ROUND_TOKENS = 16  # written between looks at which windows need a fresh opening
_BYTES_PER_WEIGHT = 1.5  # at 8 bits, with the scales, the float embedding and room to work
_RECURRENT_WINDOWS = 16  # a cache of the default size has states for so many
_UNFILTERED: Options = {
    **NO_CHECKPOINT_RULES,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}


def _load(original: FloatModel, threads: int, scratch: Path) -> Model:
    parameters = Inventory(original.model, original.model.parts).parameters
    # Any code of its own has been judged already.
    path = original.files.file or original.files.folder
    load_it = partial(load, path, bits=8, threads=threads, backend="native", speculate=False, ignore_own_code=True)
    if parameters * _BYTES_PER_WEIGHT < host.available_memory():
        return load_it()
    with host.with_variable("TOKENLOOM_CACHE", str(scratch)):
        return load_it(device_map={"": DISK})


def _openings(original: FloatModel) -> list[list[int]]:
    openings = [original.tokenizer.encode(text) for text in TEXTS]
    with contextlib.suppress(TokenloomError):  # it has no chat template, or none that takes a lone message
        for index, request in enumerate(REQUESTS):
            place = index * (len(TEXTS) // len(REQUESTS) + 1)
            openings.insert(place, original.tokenizer.encode([{"role": "user", "content": request}]))
    return openings


def _batch_size(original: FloatModel, model: Model, length: int) -> int:
    """Returns how many windows the cache holds at once, so that no round has to prefill one again."""
    held = Inventory(original.model, original.model.parts)
    values = sum(2 * each.key_heads * each.head_dim for each in held.attentions if not each.source)
    batch = model.info.cache_bytes // max(1, values * model.info.cache_bits // 8 * (length + 4 * _ROUND_TOKENS))
    return max(1, min(batch, _RECURRENT_WINDOWS) if held.deltas else batch)


def write_windows(
    original: FloatModel, shape: tuple[int, int], seed: int, threads: int, scratch: Path, progress: StepProgress
) -> TokenWindows:
    """Generates [samples, length] tokens. Each window has its own random numbers, so batching changes nothing."""
    (samples, length), openings = shape, _openings(original)
    randoms = np.random.default_rng(seed).spawn(samples)
    rows = [openings[index % len(openings)][:length] for index in range(samples)]
    with _load(original, threads, scratch) as model:
        batch = _batch_size(original, model, length)
        while short := [index for index, row in enumerate(rows) if len(row) < length][:batch]:
            progress(sum(map(len, rows)), samples * length)
            requests = [
                Request(
                    rows[i], max_tokens=min(_ROUND_TOKENS, length - len(rows[i])), seed=int(randoms[i].integers(2**63))
                )
                for i in short
            ]
            for index, written in zip(short, model.generate_many(requests, **_UNFILTERED), strict=True):
                fresh = openings[randoms[index].integers(len(openings))] if written.finish_reason == "stop" else []
                rows[index] = [*rows[index], *written.token_ids, *fresh][:length]
    progress(samples * length, samples * length)
    return np.array(rows, np.int64)
