"""Adds a LoRA adapter into a model's own matrices."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tokenloom.checkpoint.matrix import Encoding, Matrix, View
from tokenloom.checkpoint.tensor import Tensor, row_major
from tokenloom.checkpoint.weights import HEADS, Weights
from tokenloom.models.architecture import Architecture
from tokenloom.models.lora.apply import adapt, short_name
from tokenloom.models.lora.files import Lora, LoraPair
from tokenloom.models.lora.saved_tables import Floats, widened

RowReader: TypeAlias = Callable[[Matrix, int, int], Floats]  # takes the first row, and their count


def _sum(matrix: Matrix, pair: LoraPair, read_rows: RowReader) -> Matrix:
    def read(first: int, count: int) -> dict[str, View]:
        a, b = (widened(each.raw(), each.dtype) for each in (pair.a, pair.b))
        return {"floats": View.of(read_rows(matrix, first, count) + b[first:][:count] * np.float32(pair.scale) @ a)}

    return Matrix(matrix.shape, Encoding("float32"), read, matrix.files)


def merged(model: Architecture, weights: Weights, lora: Lora, read_rows: RowReader) -> dict[str, Tensor | Matrix]:
    """Returns the tensors that the adapter changes, by name. Those that stay floats when quantised are computed now."""
    adapt(model, weights, lora)  # for its checks
    pairs = {short_name(module): pair for module, pair in lora.updates.items()}
    assert model.head
    if model.head.weight is model.embedding and HEADS[0] in pairs:
        lora.refuse("adapts the head, which this model ties to its embedding. Merge it with PEFT first")
    own = model.layer_embedding
    floats = {model.head.weight, own and own.projection.weight}
    sums: dict[str, Tensor | Matrix] = {}
    for matrix, layer in weights.layers.items():
        if pair := pairs.get(short_name(layer)):
            sums[name := f"{layer}.weight"] = whole = _sum(matrix, pair, read_rows)
            if matrix.unrounded or matrix in floats:
                data, shape = whole.read(0, matrix.shape[0])["floats"].data, matrix.shape
                sums[name] = replace(
                    pair.a, name=name, data=data, dtype="float32", item_bytes=4, shape=shape, strides=row_major(shape)
                )
    return sums
