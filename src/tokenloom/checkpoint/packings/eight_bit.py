"""What the formats with a byte for each weight share: FP8 or int8, with a scale for each block, row or tensor."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, WHOLE_ROW, Encoding, Matrix, View
from tokenloom.checkpoint.packings.groups import Values, round_up
from tokenloom.checkpoint.tensor import FLOAT_TYPES, Tensor
from tokenloom.checkpoint.weights import MISMATCH, Packing, Weights

Block: TypeAlias = tuple[int, int]  # the rows and columns that share a scale
E4M3 = "float8_e4m3"
EXPONENTS = ("float8_e8m0", "uint8")  # e stands for 2 ** (e - 127), and 255 for NaN
SCALE_TYPES = (*FLOAT_TYPES, *EXPONENTS)
_POWERS = np.array([0x40, *(exponent << 7 for exponent in range(1, 255)), 0x7FC0], np.uint16)  # in bfloat16
_ACTIVATION_SCALES = re.compile(r"(\.(input|output)(_global)?|\.(q|k|v|kv)|[._]activation)_(scale|zero_point)$")


class WeightsOnly(Packing):
    """A format that may also say how to round activations and the KV cache. Tokenloom keeps those more precisely."""

    def open(self, origin: Path, tensors: Mapping[str, Tensor]) -> Weights:
        return Weights(origin, {name: t for name, t in tensors.items() if not _ACTIVATION_SCALES.search(name)}, self)


def stated_block(settings: Config, name: str) -> list[Block]:
    """Reads the size of a block, as a list that is empty if none is stated."""
    if (block := settings.get(name)) is None:
        return []
    if not isinstance(block, list) or len(block) != 2 or not all(type(n) is int and 0 < n < 2**31 for n in block):
        settings.refuse(name, "two positive integers")
    if block[1] % GROUP_MULTIPLE:
        settings.refuse(name, f"a multiple of {GROUP_MULTIPLE} wide")
    return [(block[0], block[1])]


def as_words(codes: Values, is_signed: bool = False) -> View:
    """Views rows of bytes as whole words. Signed codes are moved up by half their range."""
    codes = codes ^ np.uint8(0x80) if is_signed else codes
    if spare := -codes.shape[1] % 4:
        codes = np.pad(codes, ((0, 0), (0, spare)))
    return View.of(np.ascontiguousarray(codes).view(np.uint32))


def scaled_matrix(
    weights: Weights, codes: Tensor, scales: Tensor, blocks: Iterable[Block], zeros: Tensor | None = None
) -> Matrix:
    """Makes scale * (code - zero). The scales are for the first of `blocks` that fits them, or for rows or the tensor.

    The last block of a row or a column may be short, so the shapes alone do not tell a block's size.
    """
    outputs, inputs = codes.shape
    grid, is_signed = (*scales.shape, 1, 1)[: max(2, len(scales.shape))], codes.dtype == "int8"
    fitting = (
        (h, w) for h, w in (*blocks, (outputs, inputs), (1, inputs)) if (-(-outputs // h), -(-inputs // w)) == grid
    )
    height, width = next(fitting, None) or weights.refuse(
        scales.name,
        f"has the shape {list(scales.shape)}, which fits neither the rows of {[outputs, inputs]} weights nor the "
        f"blocks that the config states. {MISMATCH}",
    )
    if width < inputs and width % GROUP_MULTIPLE:
        weights.refuse(scales.name, f"is for groups of {width}, and Tokenloom needs a multiple of {GROUP_MULTIPLE}")

    def read(first: int, count: int) -> dict[str, View]:
        rows = np.arange(first, first + count) // height
        values = scales.raw().reshape(grid)[rows]
        return {
            "words": as_words(codes.raw()[first : first + count], is_signed),
            "scales": View.of(_POWERS[values] if scales.dtype in EXPONENTS else values),
            **({"offsets": View.of(zeros.raw().reshape(grid)[rows] ^ np.uint8(0x80))} if zeros else {}),
        }

    number, group = "bfloat16" if scales.dtype in EXPONENTS else scales.dtype, round_up(min(width, inputs))
    encoding = Encoding(number, 8, group, "zero_point", 8) if zeros else Encoding(number, 8, group, e4m3=not is_signed)
    files = tuple(dict.fromkeys(tensor.file for tensor in (codes, scales, zeros) if tensor))
    return Matrix(
        (outputs, inputs), encoding, read, files, code_bits=8, group_size=WHOLE_ROW if width == inputs else width
    )


def scaled_stack(
    weights: Weights, name: str, scales_name: str, shape: tuple[int, int, int], transposed: bool, blocks: list[Block]
) -> list[Matrix]:
    """Takes a stack of experts in FP8, and its stack of scales."""
    count, outputs, inputs = shape
    codes = weights.take(name, count, *((inputs, outputs) if transposed else (outputs, inputs)), types=(E4M3,))
    axes = weights.peek(scales_name).shape[1:]
    scales = weights.take(scales_name, count, *(None for _ in axes), types=SCALE_TYPES)
    pairs = [(codes.at(i), scales.at(i)) for i in range(count)]
    if transposed:
        blocks = [(width, height) for height, width in blocks]
        return [scaled_matrix(weights, each.transposed(), own.transposed(), blocks) for each, own in pairs]
    # Without blocks, an expert's gate and up may each have a scale.
    return [scaled_matrix(weights, *pair, blocks or [(-(-outputs // 2), inputs)]) for pair in pairs]
