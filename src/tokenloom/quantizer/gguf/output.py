"""Plans a quantised GGUF file from an unquantised one, and writes it."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokenloom import models
from tokenloom.checkpoint.gguf import Piece, pieces, read_parts
from tokenloom.checkpoint.gguf_file import GgufTensor
from tokenloom.checkpoint.gguf_types import TYPES
from tokenloom.checkpoint.gguf_weights import data_of, weight_of
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.errors import CheckpointError, TokenloomWarning
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.floats import float_runs
from tokenloom.quantizer.gguf import mixes
from tokenloom.quantizer.gguf.blocks import pack
from tokenloom.quantizer.gguf.metadata import of_output
from tokenloom.quantizer.gguf.store import BlockStore
from tokenloom.quantizer.gguf.writing import NUMBERS, GgufEntry, write_gguf
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.original import FloatModel
from tokenloom.quantizer.output import WRITER, Unit
from tokenloom.quantizer.rounding import round_plainly

_VALUES = re.compile(r"blk\.\d+\.attn_(v|qkv|qkv_gate|kv_b)\.weight")
_CHOICES = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_COPIED_BYTES = 2**24


class GgufOutput:
    """`original` is read from a GGUF file. The output has the same tensors, in the types of a `mix`."""

    def __init__(self, original: FloatModel, mix: str | None) -> None:
        self.original, self._mix = original, mix
        model, weights = original.model, original.checkpoint.weights
        self._file = file = read_parts(original.files.layout[1][0], models.GGUF_FAMILIES)
        self._architecture = file.metadata.get("general.architecture")
        self._wholes = {f"{layer}.weight": matrix for matrix, layer in weights.layers.items()}
        assert model.head
        self._parts: dict[str, list[Matrix]] = {}  # the calibrated matrices that each piece is made of
        for matrix in dict.fromkeys([*original.matrices, *model.tables, model.head.weight]):
            own = weights.slices.get(matrix)
            self._parts.setdefault(f"{own.layer if own else weights.layers[matrix]}.weight", []).append(matrix)
        self._pieces = {name: self._pieces_of(tensor) for name, tensor in file.tensors.items() if self._rounds(tensor)}
        wanted = self._types(mix or mixes.USUAL_MIX)
        fitted = {name: mixes.fitted(kind, file.tensors[name].shape[-1]) for name, kind in wanted.items()}
        self._types_of = {name: kind for name, kind in fitted.items() if kind != "F16"}
        self.grids = {matrix: Grid.of(kind) for name, kind in self._types_of.items() for matrix in self._matrices(name)}
        if not self.grids:
            raise CheckpointError(
                f"GGUF's types hold rows of a multiple of 32 weights, and this model's have {model.width}. Write a "
                "GPTQ folder instead"
            )
        self._warn_of_fallbacks(wanted, fitted)
        self._metadata = of_output(original, file.metadata)

    def _pieces_of(self, tensor: GgufTensor) -> list[Piece]:
        if (layer := re.match(r"blk\.(\d+)", tensor.name)) and int(layer[1]) >= len(self.original.model.layers):
            return [Piece(tensor.name, replace(tensor, shape=(np.prod(tensor.shape[:-1]).item(), tensor.shape[-1])))]
        return list(pieces(models.GGUF_FAMILIES[self._architecture], self.original.checkpoint.config, tensor))

    def _rounds(self, tensor: GgufTensor) -> bool:
        if not mixes.is_quantised(tensor.name, tensor.shape):
            return False
        return not any(whole.unrounded for each in self._pieces_of(tensor) if (whole := self._wholes.get(each.name)))

    def _matrices(self, tensor: str) -> Unit:
        return tuple(matrix for piece in self._pieces[tensor] for matrix in self._parts.get(piece.name, ()))

    def _types(self, name: str) -> dict[str, str]:
        model, tensors = self.original.model, self._file.tensors
        values = sorted(filter(_VALUES.fullmatch, tensors), key=lambda each: int(each.split(".")[1]))
        shared = next((each.heads // each.key_heads for each in model.attentions), 1)
        experts = self._file.metadata.get(f"{self._architecture}.expert_count") or 0
        mix = mixes.Mix(name, len(model.layers), values, shared, experts, "output.weight" not in tensors)
        return {tensor: mix.type_of(tensor) for tensor in self._pieces}

    def _warn_of_fallbacks(self, wanted: Mapping[str, str], fitted: Mapping[str, str]) -> None:
        changed = [name for name, kind in fitted.items() if kind != wanted[name]]
        if self._mix and changed:
            widths = sorted({self._file.tensors[name].shape[-1] for name in changed})
            changes = Counter(f"{fitted[name]} for {wanted[name]}" for name in changed)
            warnings.warn(
                f"Rows of {' or '.join(map(str, widths))} weights do not fit some of {self._mix}'s types. As in "
                f"llama.cpp, tensors get others: {', '.join(f'{n} get {change}' for change, n in changes.items())}",
                TokenloomWarning,
                stacklevel=5,
            )

    def choices(self) -> dict[Unit, list[Grid]]:
        """A tensor has one type, so stacked experts share theirs. The tables and the head keep their own."""
        units = (self._matrices(name) for name in self._types_of if name.startswith("blk."))
        return {
            unit: [*map(Grid.of, dict.fromkeys(mixes.fitted(kind, unit[0].shape[1]) for kind in _CHOICES))]
            for unit in units
            if unit
        }

    def open_store(self, folder: Path, grids: Mapping[Matrix, Grid]) -> BlockStore:
        return BlockStore(folder, grids)

    def disk_needed(self, store: BlockStore) -> int:
        return sum(map(store.bytes, store.grids)) + sum(entry.nbytes for entry in self.entries(store).values())

    def type_name(self, store: BlockStore) -> str:
        """Names the mix. Types that were chosen one by one go by the mix of the commonest."""
        if self._mix:
            return self._mix
        totals = Counter[str]()
        for unit in self.choices():
            totals[store.grids[unit[0]].name] += sum(matrix.size for matrix in unit)
        commonest = max(totals, key=totals.__getitem__, default="")
        return mixes.ALIASES.get(commonest, commonest if commonest in mixes.MIXES else "Q5_K_M")

    def _source(self, piece: Piece) -> Matrix:
        whole = self._wholes.get(piece.name) or weight_of(piece.tensor, piece.order)
        assert isinstance(whole, Matrix)
        return whole

    def _in_stored_order(self, piece: Piece, runs: Iterator[Any]) -> Iterator[Any]:
        return runs if piece.order is None else iter([np.concatenate(list(runs))[np.argsort(piece.order)]])

    def _blocks(self, name: str, grid: Grid, store: BlockStore) -> Iterator[Any]:
        for piece in self._pieces[name]:
            if matrices := self._parts.get(piece.name):
                runs = (run for matrix in matrices for run in store.packed(matrix))
            else:  # the model never multiplies it whole
                runs = (pack(round_plainly(torch.from_numpy(run).T, grid)) for run in float_runs(self._source(piece)))
            yield from self._in_stored_order(piece, runs)

    def _floats(self, own: list[Piece], number: str) -> Iterator[Any]:
        for piece in own:
            yield from self._in_stored_order(piece, (run.astype(number) for run in float_runs(self._source(piece))))

    def _copied(self, tensor: GgufTensor) -> Iterator[memoryview]:
        data = data_of(tensor)
        for first in range(0, len(data), _COPIED_BYTES):
            yield data[first : first + _COPIED_BYTES]
            tensor.file.release()

    def _entry(self, tensor: GgufTensor, store: BlockStore) -> GgufEntry:
        name, stored = tensor.name, TYPES[tensor.type]
        if name in self._types_of:
            grid = next((store.grids[matrix] for matrix in self._matrices(name)), Grid.of(self._types_of[name]))
            assert grid.type
            return GgufEntry(grid.type, tensor.shape, partial(self._blocks, name, grid, store))
        own = self._pieces_of(tensor) if name.endswith(".weight") and len(tensor.shape) > 1 else []
        is_narrowed = name in self._pieces and stored.block_bytes == 4
        if is_narrowed or any(piece.name in self.original.merged for piece in own):
            number = "float16" if name in self._pieces else "float32"
            return GgufEntry(NUMBERS[number], tensor.shape, partial(self._floats, own, number))
        return GgufEntry(stored, tensor.shape, partial(self._copied, tensor))

    def entries(self, store: BlockStore) -> dict[str, GgufEntry]:
        return {name: self._entry(tensor, store) for name, tensor in self._file.tensors.items()}

    def write(self, path: Path, store: BlockStore, progress: StepProgress) -> None:
        kind = mixes.MIXES[self.type_name(store)][1]
        metadata = self._metadata | {"general.file_type": kind, "general.quantization_version": 2}
        write_gguf(path, metadata | {"quantize.writer": WRITER}, self.entries(store), progress, self._file.value_types)
