"""The GPTQ folder, and what other programs will make of it."""

import importlib.metadata
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tokenloom import models
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import CONFIG
from tokenloom.checkpoint.matrix import WHOLE_ROW, Matrix
from tokenloom.checkpoint.packings import SETTINGS_FILES
from tokenloom.models.own_code import without_own_code
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.original import Original, raw_chunks
from tokenloom.quantizer.settings import GROUP_SIZES, Settings
from tokenloom.quantizer.shards import Entry, json_bytes, write_shards
from tokenloom.quantizer.store import Store, stores_true_zeros
from tokenloom.quantizer.workspace import write_file

WRITER = f"tokenloom:{importlib.metadata.version('tokenloom')}"
_FAMILY_NOTICES = {
    "gpt2": "Transformers will not read this folder: for GPT-2 it tries to initialise a packed layer's float weights",
    "gpt_neox": "GPTQModel will not read this folder correctly: it skips GPT-NeoX's embed_out, and gives wrong results",
    "phi3": "GPTQModel will not read this folder: it wants Phi-3's gate_up_proj in two",
}


def _commonest(grids: Mapping[Matrix, Grid]) -> Grid:
    totals = Counter[Grid]()
    for matrix, grid in grids.items():
        totals[grid] += matrix.size
    return totals.most_common(1)[0][0]


def _pattern(members: list[str], every: list[str]) -> str:
    """vLLM fuses matrices that share an input, under a name of its own. So these are known by what they are not."""
    parents = {name.rpartition(".")[0] for name in members}
    if len(members) == 1 or len(parents) > 1:
        return f"(?:{'|'.join(map(re.escape, members))})$"
    parent = f"{parents.pop()}."
    others = [re.escape(name.removeprefix(parent)) for name in every if name.startswith(parent) and name not in members]
    return re.escape(parent) + (f"(?!(?:{'|'.join(others)})$)" if others else "") + "[^.]+$"


def _overrides(original: Original, grids: Mapping[Matrix, Grid], usual: Grid) -> dict[str, dict[str, int]]:
    overrides, experts = {}, {part.weight for each in original.experts for part in each}
    every = [original.name(matrix) for matrix in original.matrices if matrix not in experts]
    for product in (product for product in original.products if product[0] not in experts):
        for bits in sorted({grids[matrix].bits for matrix in product} - {usual.bits}):
            members = list(dict.fromkeys(original.name(matrix) for matrix in product if grids[matrix].bits == bits))
            overrides[f"+:{_pattern(members, every)}"] = {"bits": bits}
    for first in (each[0].weight for each in original.experts):
        if grids[first].bits != usual.bits:  # vLLM asks for all of a layer's experts at once
            overrides[f"+:{re.escape(original.name(first).rsplit('.', 2)[0])}(?:$|[.])"] = {"bits": grids[first].bits}
    return overrides


def _module_list(original: Original) -> dict[str, list[list[str]]]:
    """Without it, Transformers expects every matrix within a layer to be quantised."""
    if not any(matrix.unrounded for matrix in original.checkpoint.weights.layers):
        return {}
    within_layers = {re.sub(r"^.*?layers\.\d+\.", "", name): None for name in original.layers}
    return {"modules_in_block_to_quantize": [list(within_layers)]}


def _quantization_config(original: Original, grids: Mapping[Matrix, Grid], settings: Settings) -> dict[str, Any]:
    """`desc_act` tells readers that g_idx is scattered. With static groups it is not, in whatever order we round."""
    usual = _commonest(grids)
    overrides = _overrides(original, grids, usual)
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2" if stores_true_zeros(grids) else "gptq",
        "bits": usual.bits,
        "group_size": usual.group_size,
        "sym": usual.symmetric,
        "desc_act": False,
        "lm_head": False,
        "pack_dtype": "int32",
        **({"dynamic": overrides} if overrides else {}),
        **_module_list(original),
        "meta": {
            "quantizer": [WRITER],
            "rounding": settings.method,
            "act_order": settings.act_order,
            "static_groups": True,
        },
    }


def _entries(original: Original, store: Store) -> dict[str, Entry]:
    return store.entries() | {
        name: Entry(tensor.dtype, tensor.item_bytes, tensor.shape, partial(raw_chunks, tensor))
        for name, tensor in original.unchanged.items()
    }


def disk_needed(original: Original, store: Store) -> int:
    """The quantised matrices are there twice until the folder is whole."""
    entries = (*store.entries().values(), *_entries(original, store).values())
    return sum(entry.bytes for entry in entries) + sum(map(os.path.getsize, original.small_files))


def write_folder(
    folder: Path,
    original: Original,
    grids: Mapping[Matrix, Grid],
    store: Store,
    settings: Settings,
    progress: Callable[[int, int], None],
) -> None:
    write_shards(folder, _entries(original, store), progress)
    for path in original.small_files:
        write_file(folder / path.relative_to(original.files.folder), [path.read_bytes()])
    described = _quantization_config(original, grids, settings)
    source = Config.read(original.files.folder / CONFIG)
    if "auto_map" not in original.checkpoint.config.values:  # it was quantised as its stock family
        source = without_own_code(source)
    config = {**source.values, "quantization_config": described}
    config.pop("transformers_weights", None)  # it names a file of the source
    write_file(folder / SETTINGS_FILES[0], [json_bytes(described)])
    write_file(folder / CONFIG, [json_bytes(config)])


def _vllm_obstacles(grids: Mapping[Matrix, Grid]) -> Iterator[str]:
    size = _commonest(grids).group_size
    if any(grid.bits not in (4, 8) for grid in grids.values()):
        yield "4 or 8 bits"
    if not all(grid.symmetric for grid in grids.values()):
        yield "symmetric grids"
    if size not in (WHOLE_ROW, *GROUP_SIZES):
        yield "a group size of 32, 64, 128 or -1"
    elif size != WHOLE_ROW and (widths := [matrix.shape[1] for matrix in grids if matrix.shape[1] % size]):
        yield f"a group size that divides every width, and {size} does not divide {widths[0]}"


def reader_notices(original: Original, grids: Mapping[Matrix, Grid]) -> Iterator[str]:
    if obstacles := list(_vllm_obstacles(grids)):
        yield f"vLLM will not read this folder: it needs {', and '.join(obstacles)}"
    if len({grid.bits for grid in grids.values()}) > 1:
        yield "Transformers will not read this folder: it needs the same bits in every layer"
    if notice := _FAMILY_NOTICES.get(models.family_of(original.checkpoint.config)):
        yield notice
    if original.experts:
        yield "Other programs may not read this folder, or may misread it: they disagree on how experts are stored"
    if odd := [size for matrix in grids for size in matrix.shape if size % 32]:
        yield f"Other programs may not read this folder: it has a width of {odd[0]}, and they expect multiples of 32"
