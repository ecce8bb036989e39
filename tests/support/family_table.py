"""The table of families in docs/models.md."""

import re
from pathlib import Path

from support import toys
from tokenloom import models
from tokenloom.checkpoint.gguf_families import ARCHITECTURES

PAGE = Path(__file__).parents[2] / "docs/models.md"
COLUMNS = ("Folder", "GPTQ, AWQ", "GGUF", "PyTorch", "Quantiser")
# The tests run every toy through every column. These have also run there with trained weights.
REAL = {"llama": ("Folder", "GGUF", "PyTorch", "Quantiser"), "gpt2": ("Folder",), "gpt_neox": ("Folder",)}
# Each family's architecture in GGUF, and what it covers.
NOTES = {
    "llama": ("llama", "grouped keys, any head size, biases, tied heads"),
    "gpt2": ("gpt2", "learned positions, the attention scaling options"),
    "bloom": ("bloom", "ALiBi for any head count, residuals before or after the norm"),
    "gpt_neox": ("gptneox", "GPT-NeoX and Pythia: partial rotary, parallel or serial layers"),
    "qwen2": ("qwen2", "Qwen2 and 2.5: windows"),
    "qwen3": ("qwen3", "query and key norms"),
    "qwen3_moe": ("qwen3moe", "experts"),
    "qwen3_5_text": ("qwen35", "Gated DeltaNet layers, gated attention"),
    "qwen3_5_moe_text": ("qwen35moe", "the same, with experts and a shared one"),
    "mistral": ("llama", "a window"),
    "mixtral": ("llama", "experts"),
    "gemma2": ("gemma2", "windows, soft caps"),
    "gemma3_text": ("gemma3", "windows, two rotary bases"),
    "gemma4_text": ("gemma4", "per-layer embeddings, shared caches, keys as values, two head sizes, experts"),
    "phi3": ("phi3", "Phi-3 and 4: partial rotary, LongRoPE"),
    "smollm3": ("smollm3", "layers without rotary positions"),
    "gpt_oss": ("gpt-oss", "attention sinks, experts in floats or MXFP4"),
}
VARIANTS = {"ministral": "mistral", "gemma4_unified_text": "gemma4_text"}


def _names(family):
    """Its own, its variants', and those of the multimodal models that hold them."""
    own = [name for name in models.FAMILIES if VARIANTS.get(name, name) == family]
    return sorted(
        {*(name.removesuffix("_text") for name in own), *(n for n, t in models.MULTIMODAL.items() if t in own)}
    )


def table():
    assert {*NOTES, *VARIANTS} == set(models.FAMILIES)
    tested = {family for family, _, _ in (toys.TOYS | toys.FAMILY_TOYS).values()}
    rows = [("Family (`model_type`)", "Covers", *COLUMNS), ("---",) * (2 + len(COLUMNS))]
    for family, (architecture, covers) in NOTES.items():
        checked = "random" if family in tested else "untested"
        cells = {column: "**real**" if column in REAL.get(family, ()) else checked for column in COLUMNS}
        cells |= {} if architecture in ARCHITECTURES else {"GGUF": "no"}
        rows.append((", ".join(f"`{name}`" for name in _names(family)), covers, *cells.values()))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write():
    PAGE.write_text(re.sub(r"(?m)^\| Family .*\n(\|.*\n)+", lambda _: table(), PAGE.read_text(), count=1))
