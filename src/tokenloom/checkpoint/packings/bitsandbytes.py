"""bitsandbytes' NF4, FP4 and int8."""

import math
from collections.abc import Callable

import numpy as np

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import parse_object
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, WHOLE_ROW, Encoding, Matrix, View
from tokenloom.checkpoint.packings.eight_bit import as_words
from tokenloom.checkpoint.packings.groups import Values, round_up
from tokenloom.checkpoint.tensor import FLOAT_TYPES, Tensor
from tokenloom.checkpoint.weights import MISMATCH, Packing, Weights

_KINDS = ("nf4", "fp4")
_FLOAT32 = ("float32",)


def _read_int8(weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
    codes = weights.take(f"{layer}.weight", outputs, inputs, types=("int8",))
    scales = np.array(weights.take(f"{layer}.SCB", outputs).floats())[:, None] / np.float32(127)
    if (name := f"{layer}.weight_format") in weights and weights.take_any_shape(name, ("uint8",)).raw().any():
        weights.refuse(name, "is a GPU's tiled order, and Tokenloom reads only rows. Save it with a newer bitsandbytes")

    def read(first: int, count: int) -> dict[str, View]:
        rows = slice(first, first + count)
        return {"words": as_words(codes.raw()[rows], is_signed=True), "scales": View.of(scales[rows])}

    encoding = Encoding("float32", 8, round_up(inputs))
    return Matrix((outputs, inputs), encoding, read, (codes.file,), code_bits=8, group_size=WHOLE_ROW)


def _read_state(weights: Weights, name: str) -> Config:
    """Takes a 4-bit weight's settings, which are JSON in a tensor of bytes."""
    names = [f"{name}.quant_state.bitsandbytes__{kind}" for kind in _KINDS]
    stored = weights.take(next((each for each in names if each in weights), names[0]), None, types=("uint8",))
    where = stored.file.path / stored.name
    return Config(where, parse_object(stored.raw().tobytes(), where))


def _read_scales(weights: Weights, name: str, state: Config, count: int) -> tuple[Tensor, Callable[[Values], Values]]:
    """Takes the scales of `count` blocks, and returns their tensor and a function from blocks' indices to scales."""
    if f"{name}.nested_absmax" not in weights:
        plain = weights.take(f"{name}.absmax", count, types=_FLOAT32)
        return plain, lambda blocks: plain.raw()[blocks]
    # With double quantisation, the scales are themselves 8-bit codes, in blocks, less their mean.
    size, mean = state.count("nested_blocksize"), np.float32(state.number("nested_offset"))
    state.choice("nested_dtype", among=_FLOAT32)
    codes = weights.take(f"{name}.absmax", count, types=("uint8",))
    levels = np.array(weights.take(f"{name}.nested_quant_map", 256, types=_FLOAT32).floats())
    outer = np.array(weights.take(f"{name}.nested_absmax", -(-count // size), types=_FLOAT32).floats())
    return codes, lambda blocks: levels[codes.raw()[blocks]] * outer[blocks // size] + mean


def _read_4_bits(weights: Weights, name: str, outputs: int, inputs: int) -> Matrix:
    """Codes and blocks run on from row to row. The codes' bytes may pose as floats, for FSDP's sake."""
    state = _read_state(weights, name)
    state.choice("quant_type", among=_KINDS)
    if state.get("shape") != [outputs, inputs]:
        state.refuse("shape", f"{[outputs, inputs]}, as the config calls for. {MISMATCH}")
    block = state.count("blocksize")
    if (group := math.gcd(block, inputs)) % GROUP_MULTIPLE:
        weights.refuse(
            name, f"has {inputs} inputs in blocks of {block}, and Tokenloom needs both in multiples of {GROUP_MULTIPLE}"
        )
    codes = weights.take_any_shape(name, ("uint8", "int8", *FLOAT_TYPES))
    if (found := codes.size * codes.item_bytes) != (wanted := outputs * inputs // 2):
        weights.refuse(name, f"has {found} bytes, but {[outputs, inputs]} codes take {wanted}")
    levels = weights.take(f"{name}.quant_map", 16, types=_FLOAT32).floats()
    if not all(abs(level) <= 1 for level in levels):  # NaN too
        weights.refuse(f"{name}.quant_map", "has a value outside -1 to 1")
    stored, scales_of = _read_scales(weights, name, state, -(-outputs * inputs // block))

    def read(first: int, count: int) -> dict[str, View]:
        pairs = codes.raw().ravel().view(np.uint32).reshape(outputs, -1)[first : first + count]
        blocks = np.arange(first * inputs, (first + count) * inputs, group).reshape(count, -1) // block
        words = pairs >> 4 & 0x0F0F0F0F | (pairs & 0x0F0F0F0F) << 4  # the first of a pair is stored in the high nibble
        return {"words": View.of(words), "scales": View.of(scales_of(blocks))}

    encoding, files = Encoding("float32", 4, group, levels=levels.tobytes()), dict.fromkeys([codes.file, stored.file])
    return Matrix((outputs, inputs), encoding, read, tuple(files), code_bits=4, group_size=block)


class Bitsandbytes(Packing):
    marks = ("weight.absmax", "SCB")

    def __init__(self, settings: Config, *_: object) -> None:
        settings.choice("bnb_4bit_quant_type", among=_KINDS, default="fp4")

    def read(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
        if f"{layer}.SCB" in weights:
            return _read_int8(weights, layer, outputs, inputs)
        return _read_4_bits(weights, f"{layer}.weight", outputs, inputs)
