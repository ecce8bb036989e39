"""Writes the GPTQ folder: its weights, its config and the files that it copies."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    TOOL_TEMPLATE,
)
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.packings import SETTINGS_FILES
from tokenloom.models.own_code import without_own_code
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.folder.shards import TensorEntry, json_bytes, write_shards
from tokenloom.quantizer.folder.store import MatrixStore, stores_true_zeros
from tokenloom.quantizer.grids import BITS, Grid
from tokenloom.quantizer.original import FloatModel, raw_chunks
from tokenloom.quantizer.output import WRITER, Unit
from tokenloom.quantizer.settings import QuantizeConfig
from tokenloom.quantizer.workspace import write_file


def _commonest(grids: Mapping[Matrix, Grid]) -> Grid:
    totals = Counter[Grid]()
    for matrix, grid in grids.items():
        totals[grid] += matrix.size
    return totals.most_common(1)[0][0]


def _pattern(members: list[str], every: list[str]) -> str:
    """Returns a regex for these layers. It excludes their siblings, since vLLM fuses layers under a name of its own."""
    parents = {name.rpartition(".")[0] for name in members}
    if len(members) == 1 or len(parents) > 1:
        return f"(?:{'|'.join(map(re.escape, members))})$"
    parent = f"{parents.pop()}."
    others = [re.escape(name.removeprefix(parent)) for name in every if name.startswith(parent) and name not in members]
    return re.escape(parent) + (f"(?!(?:{'|'.join(others)})$)" if others else "") + "[^.]+$"


def _overrides(original: FloatModel, grids: Mapping[Matrix, Grid], usual: Grid) -> dict[str, dict[str, int]]:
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


def _module_list(original: FloatModel) -> dict[str, list[list[str]]]:
    """Lists the quantised modules if some are left as floats, which Transformers would otherwise not expect."""
    if not any(matrix.unrounded for matrix in original.checkpoint.weights.layers):
        return {}
    within_layers = {re.sub(r"^.*?layers\.\d+\.", "", name): None for name in original.layers}
    return {"modules_in_block_to_quantize": [list(within_layers)]}


def _quantization_config(store: MatrixStore, settings: QuantizeConfig) -> dict[str, Any]:
    """Describes the folder. `desc_act` would say that g_idx is scattered, and with static groups it never is."""
    usual = _commonest(store.grids)
    overrides = _overrides(store.original, store.grids, usual)
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2" if stores_true_zeros(store.grids) else "gptq",
        "bits": usual.bits,
        "group_size": usual.group_size,
        "sym": usual.symmetric,
        "desc_act": False,
        "lm_head": False,
        "pack_dtype": "int32",
        **({"dynamic": overrides} if overrides else {}),
        **_module_list(store.original),
        "meta": {
            "quantizer": [WRITER],
            "rounding": settings.method,
            "act_order": settings.act_order,
            "static_groups": True,
        },
    }


def _entries(store: MatrixStore) -> dict[str, TensorEntry]:
    return store.entries() | {
        name: TensorEntry(tensor.dtype, tensor.item_bytes, tensor.shape, partial(raw_chunks, tensor))
        for name, tensor in store.original.unchanged.items()
    }


class FolderOutput:
    def __init__(self, original: FloatModel, settings: QuantizeConfig) -> None:
        self.original, self._settings = original, settings
        self._grid = settings.grid(matrix.shape[1] for matrix in original.matrices)
        self.grids = dict.fromkeys(original.matrices, self._grid)

    def choices(self) -> dict[Unit, list[Grid]]:
        """vLLM runs the matrices that share an input at one width, and all of a layer's experts."""
        experts = [tuple(part.weight for part in each) for each in self.original.experts]
        stacked = {matrix for unit in experts for matrix in unit}
        units = [*(tuple(each) for each in self.original.products if each[0] not in stacked), *experts]
        return {unit: [replace(self._grid, bits=bits) for bits in BITS] for unit in units}

    def open_store(self, folder: Path, grids: Mapping[Matrix, Grid]) -> MatrixStore:
        return MatrixStore(folder, self.original, grids)

    def disk_needed(self, store: MatrixStore) -> int:
        entries = (*store.entries().values(), *_entries(store).values())
        return sum(entry.bytes for entry in entries) + sum(map(os.path.getsize, self.original.small_files))

    def type_name(self, store: MatrixStore) -> None:
        return None

    def write(self, path: Path, store: MatrixStore, progress: StepProgress) -> None:
        original, adapter = self.original, self.original.files.adapter_folder
        write_shards(path, _entries(store), progress)
        for small in original.small_files:
            write_file(path / small.relative_to(original.files.folder), [small.read_bytes()])
        if adapter:
            _write_adapters_settings(path, original, adapter)
        described = _quantization_config(store, self._settings)
        source = Config.read(original.files.folder / CONFIG)
        if "auto_map" not in original.checkpoint.config.values:  # it was quantised as its stock family
            source = without_own_code(source)
        config = {**source.values, "quantization_config": described}
        config.pop("transformers_weights", None)  # it names a file of the source
        write_file(path / SETTINGS_FILES[0], [json_bytes(described)])
        write_file(path / CONFIG, [json_bytes(config)])


def _write_adapters_settings(folder: Path, original: FloatModel, adapter: Path) -> None:
    """An adapter may bring a chat template, special tokens and sampling defaults, which win over the model's."""
    codec, generation = original.codec, original.checkpoint.generation
    for path in (folder / TOKENIZER_CONFIG, folder / SPECIAL_TOKENS):
        write_file(path, [json_bytes({**Config.read(path, optional=True).values, **codec.special_tokens})])
    for name, template in (CHAT_TEMPLATE, codec.template), (TOOL_TEMPLATE, codec.tool_template):
        if template and (name == CHAT_TEMPLATE or template != codec.template or (folder / name).exists()):
            write_file(folder / name, [template.encode()])
    if (adapter / GENERATION_CONFIG).exists():
        write_file(folder / GENERATION_CONFIG, [json_bytes(generation.values)])
