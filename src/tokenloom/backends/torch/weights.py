"""A stage's weights on its device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

import torch
from torch import Tensor

from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.backends.cpu.packing import PackedMatrix, Rounding
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.backends.torch import tiles
from tokenloom.backends.torch.constants import read_factors, read_vector
from tokenloom.backends.torch.packed import Packed
from tokenloom.backends.torch.transfer import from_bytes
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Linear
from tokenloom.models.inventory import Inventory

Weight: TypeAlias = Tensor | Packed  # a tensor is [rows, columns]


@dataclass(frozen=True)
class Product:
    """Matrices of one format, stacked. Packed column i reads input `order[i]`, or zero where `padding` is set."""

    weight: Weight
    bias: Tensor | None = None
    order: Tensor | None = None
    padding: Tensor | None = None


def read_runs(matrix: Matrix, rounding: Rounding | None, runtime: Runtime, device: torch.device) -> Iterator[Weight]:
    """Packs and uploads a matrix a few rows at a time, so that the host never holds all of it."""
    packed = PackedMatrix(matrix, rounding)
    for rows, data in packed.runs(runtime):
        read = tiles.read_packed if packed.args["bits"] else tiles.read_floats
        yield read(torch.frombuffer(data, dtype=torch.uint8).to(device), packed.args | {"rows": rows})


def stack(runs: Iterator[Weight], rows: int, dtype: torch.dtype | None) -> Weight:
    """Joins runs of rows into one weight, converting floats to `dtype` if there is one."""
    whole: Weight | None = None
    first = 0
    for run in runs:
        if isinstance(run, Packed):
            whole = whole if isinstance(whole, Packed) else run.resized(rows)
            whole.fill(first, run)
            first += run.rows
        else:
            whole = whole if isinstance(whole, Tensor) else run.new_empty(rows, run.shape[1], dtype=dtype)
            whole[first : first + len(run)] = run
            first += len(run)
    assert whole is not None
    return whole


def matrix_bytes(config: BackendConfig, matrix: Matrix, dtype: torch.dtype | None) -> int:
    layout = PackedMatrix(matrix, config.rounding_of(matrix)).args
    if layout["bits"]:
        return tiles.packed_bytes(layout)
    dtype = dtype or (None if layout.get("factor", 1) == 1 else torch.float32)
    return matrix.shape[0] * matrix.packed_columns * (dtype.itemsize if dtype else matrix.bits // 8)


class DeviceWeights:
    """A stage's weights. Float matrices that are multiplied are in `dtype`, and look-up tables keep their own type."""

    def __init__(self, config: BackendConfig, inventory: Inventory, device: torch.device, dtype: torch.dtype) -> None:
        self._config, self._device = config, device
        self.factors = {norm: read_factors(norm, device) for norm in inventory.norms}
        factored = {norm.weight for norm in inventory.norms}
        self.vectors = {tensor: read_vector(tensor, device) for tensor in inventory.vectors if tensor not in factored}
        self.products = {
            parts: [self._product(list(run), dtype) for _, run in groupby(parts, self._kind)]
            for parts in inventory.products
        }
        tied = {parts[0].weight: found[0].weight for parts, found in self.products.items() if len(parts) == 1}
        self.tables = {table: tied[table] if table in tied else self._load([table], None) for table in inventory.tables}

    def _kind(self, part: Linear) -> object:
        """Returns a key that is equal for matrices that can be stacked."""
        layout = PackedMatrix(part.weight, self._config.rounding_of(part.weight)).args
        return (layout | {"rows": 0}, part.weight.order) if layout["bits"] else None

    def _load(self, matrices: Sequence[Matrix], dtype: torch.dtype | None) -> Weight:
        config = self._config
        runs = (run for m in matrices for run in read_runs(m, config.rounding_of(m), config.runtime, self._device))
        return stack(runs, sum(matrix.shape[0] for matrix in matrices), dtype)

    def _product(self, parts: Sequence[Linear], dtype: torch.dtype) -> Product:
        bias = order = padding = None
        if any(part.bias for part in parts):
            biases = [self.vectors[p.bias] if p.bias else torch.zeros(p.weight.shape[0]) for p in parts]
            bias = torch.cat([each.to(self._device) for each in biases])
        if (stored := parts[0].weight.order) is not None:
            columns = from_bytes(stored, torch.int32)
            order = columns.clamp(min=0).to(self._device)
            padding = (columns < 0).to(self._device) if columns.min() < 0 else None
        return Product(self._load([part.weight for part in parts], dtype), bias, order, padding)
