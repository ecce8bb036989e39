"""Packs quantised rows into GGUF's blocks and back, by the bit fields that the reader knows them by."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.bit_fields import Gather
from tokenloom.checkpoint.matrix import Blocks
from tokenloom.quantizer.grids import Grid, Rounded

Bytes: TypeAlias = npt.NDArray[np.uint8]

# The field of Rounded for each of the reader's, and the type of each of its words.
_FIELDS = {
    "words": ("codes", "<u4"),
    "scales": ("scales", "<u2"),
    "offsets": ("offsets", "<u2"),
    "sub_scales": ("sub_scales", "u1"),
    "sub_minimums": ("sub_minimums", "u1"),
}


def _layout(grid: Grid) -> Blocks:
    assert grid.type
    assert grid.type.blocks
    return grid.type.blocks


def _byte_moves(gather: Gather, word_bytes: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yields each field's byte in the words and in the block, how far left it is there, its mask and its flips."""
    for word, bit, mask, flips in zip(*[iter(gather.moves)] * 4, strict=True):
        for byte in range(word_bytes):
            if own := mask >> 8 * byte & 255:
                lowest = (own & -own).bit_length() - 1
                place, within = divmod((bit + 8 * byte + lowest) % 2**32, 8)
                yield word * word_bytes + byte, place, within - lowest, own, flips >> 8 * byte & 255


def _shifted(values: Bytes, left: int) -> Bytes:
    return values << np.uint8(left) if left >= 0 else values >> np.uint8(-left)


def _centre(grid: Grid, name: str) -> int:
    """Sub-scales that have a sign are stored from 0 up."""
    return 2 ** (grid.small_bits - 1) if name == "sub_scales" and grid.symmetric else 0


def pack(rounded: Rounded) -> Bytes:
    """Returns [rows, bytes]."""
    layout, (rows, columns) = _layout(rounded.grid), rounded.codes.shape
    blocks = np.zeros((layout.bytes, rows * columns // layout.columns), np.uint8)
    for name, gather in layout.gathers.items():
        field, word = _FIELDS[name]
        values = np.ascontiguousarray(getattr(rounded, field)).view(np.uint8) + np.uint8(_centre(rounded.grid, name))
        values = np.ascontiguousarray(values.reshape(blocks.shape[1], -1).T)
        for source, place, left, mask, flips in _byte_moves(gather, np.dtype(word).itemsize):
            blocks[place] |= _shifted((values[source] ^ flips) & mask, left)
    return np.ascontiguousarray(blocks.T).reshape(rows, -1)


def unpack(data: Bytes, grid: Grid) -> Rounded:
    layout, fields = _layout(grid), dict[str, Any]()
    blocks = np.ascontiguousarray(data.reshape(-1, layout.bytes).T)
    for name, gather in layout.gathers.items():
        field, word = _FIELDS[name]
        values = np.zeros((gather.words * np.dtype(word).itemsize, blocks.shape[1]), np.uint8)
        for target, place, left, mask, flips in _byte_moves(gather, np.dtype(word).itemsize):
            values[target] |= _shifted(blocks[place], -left) & mask ^ flips
        own = np.ascontiguousarray(values.T).reshape(len(data), -1) - np.uint8(_centre(grid, name))
        fields[field] = own.view({"<u4": np.uint8, "<u2": np.float16, "u1": np.int8}[word])
    zero = 2 ** (grid.bits - 1) if grid.symmetric and not grid.table else 0
    return Rounded(grid, zeros=np.full_like(fields["codes"][:, :: grid.group_size], zero), **fields)
