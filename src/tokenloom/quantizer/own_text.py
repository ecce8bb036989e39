"""Calibration windows that the model writes itself."""

import contextlib
from functools import partial
from pathlib import Path

import numpy as np

from tokenloom.backends.devices import DISK
from tokenloom.errors import TokenloomError
from tokenloom.loading.loader import load
from tokenloom.model import Model, pipeline_of
from tokenloom.models.inventory import Inventory
from tokenloom.options import NO_CHECKPOINT_RULES, Options, Request
from tokenloom.quantizer.calibration import StepProgress, TokenWindows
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
# The prompts that start the text. Their variety is what matters, also among the first few.
_TEXTS = (
    'class Session:\n    """Keeps connections open."""\n\n    def __init__(self, host, timeout=None):\n',
    "She had not meant to open the letter, but",
    "export async function loadUser(id) {\n",
    "Abstract. We measure how",
    "def parse_header(line):\n",
    "#include <stdio.h>\n\n",
    "La ville est connue pour",
    "To make the dough, first",
    "在过去的十年里",
    "Theorem. Let n be a positive integer. Then",
    "I bought this three weeks ago and",
    "The town lies at the mouth of the river, and in 1846 it",
    "Officials said on Tuesday that",
    "package store;\n\nimport java.util.*;\n\npublic class",
    "The species is found in",
    "Die Geschichte des Landes beginnt",
    "He was born in a small village and studied",
    "The second album was released in",
    "Shares fell sharply after",
    "Patients with this condition often",
    "During the war, the regiment",
    "In the final minutes of the match,",
    '"Where were you last night?" he asked.',
    "1. Definitions. In this agreement,",
    "The film received mixed reviews from critics, who",
    "El objetivo de este trabajo es",
    "# Installation\n\n",
    "Philosophers have long disagreed about",
    "The storm formed on September",
    "Has anyone else had this problem? My",
    "Летом прошлого года",
    "Dear colleagues,\n\n",
    "A train leaves the station at",
    "The church was built in the",
    "SELECT name, COUNT(*)",
    "When a star runs out of fuel,",
    "日本の四季は",
    "The election was held on",
    "The game follows a young",
)
_REQUESTS = (
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists, with tests.",
    "Tell me a story about a lighthouse keeper.",
    "A shop sells pens at 3 for $2. What do 18 pens cost? Show your steps.",
    "What led to the fall of the Roman Republic?",
    "Plan three days in Lisbon on a small budget.",
    "Write an email that asks my landlord to repair the heating.",
    "¿Cuáles son las ventajas de la energía solar?",
    "Compare renting a home with buying one, in a table.",
    "I can't sleep before exams. What should I try?",
    "Give me a JSON object that describes a book, and explain each field.",
    "Write a short poem about winter, then translate it into French.",
)


def _load(original: FloatModel, threads: int, scratch: Path) -> Model:
    parameters = Inventory(original.model, original.model.parts).loaded_parameters
    # Any code of its own has been judged already.
    files, bits = original.files, None if original.model.typical_matrix.encoding.bits else 8
    path = original.weight_paths[0] if original.is_gguf else files.file or files.folder
    load_it = partial(
        load,
        path,
        adapter=files.adapter_folder,
        bits=bits,
        threads=threads,
        backend="native",
        speculate=False,
        ignore_own_code=True,
    )
    if parameters * _BYTES_PER_WEIGHT < host.available_memory():
        return load_it()
    with host.with_variable("TOKENLOOM_CACHE", str(scratch)):
        return load_it(device_map={"": DISK})


def _openings(original: FloatModel) -> list[list[int]]:
    openings = [original.tokenizer.encode(text) for text in _TEXTS]
    with contextlib.suppress(TokenloomError):  # it has no chat template, or none that takes a lone message
        for index, request in enumerate(_REQUESTS):
            place = index * (len(_TEXTS) // len(_REQUESTS) + 1)
            openings.insert(place, original.tokenizer.encode([{"role": "user", "content": request}]))
    return openings


def _batch_size(model: Model, length: int) -> int:
    """Returns how many windows the cache holds at once, so that no round has to prefill one again."""
    backend = pipeline_of(model).engine.backend
    assert backend is not None
    limits = backend.limits
    batch = min(limits.pages, limits.window_pages or limits.pages) * limits.page_tokens // (length + 4 * _ROUND_TOKENS)
    return max(1, min(batch, _RECURRENT_WINDOWS) if limits.states else batch)


def write_windows(
    original: FloatModel, shape: tuple[int, int], seed: int, threads: int, scratch: Path, progress: StepProgress
) -> TokenWindows:
    """Generates [samples, length] tokens. Each window has its own random numbers, so batching changes nothing."""
    (samples, length), openings = shape, _openings(original)
    randoms = np.random.default_rng(seed).spawn(samples)
    rows = [openings[index % len(openings)][:length] for index in range(samples)]
    with _load(original, threads, scratch) as model:
        batch = _batch_size(model, length)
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
