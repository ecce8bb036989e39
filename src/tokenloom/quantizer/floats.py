"""Reads the matrices that can be quantised: those of floats, and GGUF's Q8_0."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.gguf_types import TYPES
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.models.lora.saved_tables import Floats, widened

_Q8_0 = np.dtype([("scale", "<f2", (1,)), ("codes", "i1", (32,))])


def is_readable(matrix: Matrix) -> bool:
    return matrix.encoding.factor == 1 and (not matrix.encoding.bits or matrix.blocks is TYPES[8].blocks)


def raw_rows(matrix: Matrix, count: int, view: View) -> npt.NDArray[Any]:
    """Views the bits of some rows of floats, as unsigned integers."""
    size = matrix.bits // 8
    strides = view.row_stride * size, view.column_stride * size
    return np.ndarray((count, matrix.shape[1]), f"<u{size}", view.data, strides=strides)


def floats_of(matrix: Matrix, count: int, views: Mapping[str, View]) -> Floats:
    if "floats" in views:
        return np.ascontiguousarray(widened(raw_rows(matrix, count, views["floats"]), matrix.encoding.number))
    data, row_bytes, _ = views["blocks"]
    blocks = np.ndarray((count, matrix.shape[1] // 32), _Q8_0, data, strides=(row_bytes, _Q8_0.itemsize))
    values: Floats = blocks["scale"].astype(np.float32) * blocks["codes"]
    return values.reshape(count, -1)


def float_rows(matrix: Matrix, first: int, count: int) -> Floats:
    return floats_of(matrix, count, matrix.read(first, count))


def float_runs(matrix: Matrix) -> Iterator[Floats]:
    """Yields runs of rows. Only the current one takes up memory."""
    return (floats_of(matrix, count, views) for count, views in matrix.chunks())
