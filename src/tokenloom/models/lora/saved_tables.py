"""Checks the copies of a model's head and embeddings that PEFT may save with an adapter, and load over its own."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.weights import HEADS, Weights
from tokenloom.models import TOWERS
from tokenloom.models.architecture import Architecture
from tokenloom.models.lora.files import MERGE, Lora

Floats: TypeAlias = npt.NDArray[np.float32]
_RUN = 2**20  # weights that are compared at a time


def widened(raw: npt.NDArray[np.generic], dtype: str) -> Floats:
    """Converts the raw bits of `dtype` numbers to float32."""
    if dtype == "bfloat16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    return raw.view(dtype).astype(np.float32)


def _rounded(values: Floats, dtype: str) -> Floats:
    if dtype == "bfloat16":
        bits = values.view(np.uint32)
        return widened((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, dtype)
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(np.float32)


def _runs(matrix: Matrix) -> Iterator[Floats]:
    (rows, columns), size = matrix.shape, matrix.bits // 8
    step = max(_RUN // columns, 1)
    for first in range(0, rows, step):
        view = matrix.read(first, count := min(step, rows - first))["floats"]
        strides = (view.row_stride * size, view.column_stride * size)
        yield widened(np.ndarray((count, columns), f"<u{size}", view.data, strides=strides), matrix.encoding.number)
        for file in matrix.files:
            file.release()


def _gives(own: Matrix, copy: Matrix, dtype: str) -> bool:
    """Whether `own`, rounded to that type, has the values of `copy`."""
    pairs = zip(_runs(own), _runs(copy), strict=True)
    return own.shape == copy.shape and all(np.array_equal(_rounded(ours, dtype), theirs) for ours, theirs in pairs)


def _chosen(lora: Lora, module: str, own: Matrix | None) -> Matrix:
    """Returns the model's matrix if the copy equals it, or the copy if that is the same with fewer bits."""
    copy = Matrix.of(lora.copies[module])
    if own and own.encoding.bits:
        lora.refuse(
            f"brings a copy of {module!r}, which is quantised in this model, so the two cannot be compared. If it "
            f"was not changed, save the adapter with save_embedding_layers=False. If it was, merge the adapter "
            "into its model with PEFT"
        )
    if own and _gives(own, copy, "float32"):
        return own
    if own and _gives(own, copy, copy.encoding.number):
        return copy
    lora.refuse(f"brings its own weights for {module!r}, which are not the model's. {MERGE}")


def with_saved_tables(model: Architecture, weights: Weights, lora: Lora) -> Architecture:
    """Puts the adapter's copies into the model. As in PEFT, the copy of a tied head serves as the embedding too."""
    tables = {weights.layers.get(table, "").rpartition(".")[2]: table for table in model.tables}
    tables |= dict.fromkeys(HEADS, model.head.weight) if model.head else {}
    chosen: dict[Matrix | None, Matrix] = {}
    for module in (module for module in lora.copies if not re.match(TOWERS, module)):
        own = tables.get(module.rpartition(".")[2])
        chosen[own] = _chosen(lora, module, chosen.get(own, own))
    if per_layer := model.layer_embedding:
        per_layer = replace(per_layer, table=chosen.get(per_layer.table, per_layer.table))
    return replace(
        model,
        embedding=chosen.get(model.embedding, model.embedding),
        head=model.head and replace(model.head, weight=chosen.get(model.head.weight, model.head.weight)),
        layer_embedding=per_layer,
    )
