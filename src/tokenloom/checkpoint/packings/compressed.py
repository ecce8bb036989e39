"""compressed-tensors' formats. One model may mix them, so a layer's own tensors tell which it has."""

import math

import numpy as np

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.checkpoint.packings import eight_bit, groups, mxfp4, nvfp4
from tokenloom.checkpoint.packings.groups import WORDS, Values, words_for
from tokenloom.checkpoint.weights import Weights

BITS = (4, 8)
_PACKED = "pack-quantized"
_FORMATS = (
    _PACKED,
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "mxfp8", "nvfp4-pack", "mxfp4-pack")),
    "mixed-precision",
)


def _schemes(settings: Config) -> list[Config]:
    """Returns each config group's scheme for its weights, and refuses what cannot be read."""
    for name in ("transform_config", "moe_sparsity_config"):
        if settings.get(name):
            settings.refuse(name, "absent")
    settings.section("sparsity_config").choice("format", among=("dense",), default="dense")
    config_groups = settings.section("config_groups")
    weighted = [group for group in map(config_groups.section, config_groups.values) if group.get("weights")]
    usual = settings.choice("format", among=_FORMATS if weighted else (*_FORMATS, "dense"))  # if only the cache is
    for group in weighted:
        scheme, is_packed = group.section("weights"), group.choice("format", among=_FORMATS, default=usual) == _PACKED
        is_float = scheme.choice("type", among=("int",) if is_packed else ("int", "float"), default="int") == "float"
        strategies = ("group", "channel") if is_packed else ("group", "channel", "tensor", "block", "tensor_group")
        scheme.choice("strategy", among=strategies, default="group")
        if (bits := scheme.count("num_bits", default=8)) not in BITS:
            scheme.refuse("num_bits", "4 or 8")
        if is_float and not scheme.flag("symmetric", default=True):
            scheme.refuse("symmetric", "true for weights of the type float")
        if is_float and bits == 4 and scheme.get("group_size") not in (nvfp4.BLOCK, mxfp4.BLOCK):
            scheme.refuse("group_size", f"{nvfp4.BLOCK} or {mxfp4.BLOCK} for 4-bit floats")
    return [group.section("weights") for group in weighted]


def _read_fp4(weights: Weights, name: str, outputs: int, inputs: int) -> Matrix:
    codes = weights.take(f"{name}_packed", outputs, inputs // 2, types=("uint8",))
    if weights.peek(f"{name}_scale").dtype in eight_bit.EXPONENTS:
        return mxfp4.read_layer(weights, codes, f"{name}_scale", inputs)
    divisor = nvfp4.global_scale(weights, f"{name}_global_scale")
    return nvfp4.read_layer(weights, codes, f"{name}_scale", inputs, 1 / divisor if divisor else math.inf)


class CompressedTensors(eight_bit.WeightsOnly):
    marks = ("weight_packed", "weight_scale")

    def __init__(self, settings: Config, *_: object) -> None:
        schemes = _schemes(settings)
        integers = [scheme for scheme in schemes if scheme.get("type") != "float"]
        self.needs_zeros = bool(integers) and not any(scheme.flag("symmetric", default=True) for scheme in integers)
        self.group_sizes = [scheme.get("group_size") for scheme in schemes]
        self.blocks = [block for scheme in schemes for block in eight_bit.stated_block(scheme, "block_structure")]
        self.blocks += [(1, size) for size in self.group_sizes if type(size) is int and size > 0]

    def read(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
        name = f"{layer}.weight"
        if name in weights:
            return self._read_bytes(weights, name, outputs, inputs)
        if weights.peek(f"{name}_packed").dtype == "uint8":
            return _read_fp4(weights, name, outputs, inputs)
        return self._read_words(weights, layer, outputs, inputs)

    def read_stack(self, weights: Weights, name: str, shape: tuple[int, int, int], transposed: bool) -> list[Matrix]:
        """llm-compressor keeps Granite's experts stacked."""
        if f"{name}_scale" not in weights:
            return []
        return eight_bit.scaled_stack(weights, name, f"{name}_scale", shape, transposed, self.blocks)

    def _read_bytes(self, weights: Weights, name: str, outputs: int, inputs: int) -> Matrix:
        codes = weights.take(name, outputs, inputs, types=(eight_bit.E4M3, "int8"))
        scales, zeros = weights.take_any_shape(f"{name}_scale", eight_bit.SCALE_TYPES), None
        if f"{name}_zero_point" in weights or (self.needs_zeros and codes.dtype == "int8"):
            zeros = weights.take(f"{name}_zero_point", *scales.shape, types=(codes.dtype,))
            if not zeros.raw().any():  # early versions stored them for symmetric layers too
                zeros = None
            elif codes.dtype != "int8":
                weights.refuse(zeros.name, "is not zero, as it must be for weights in FP8")
        return eight_bit.scaled_matrix(weights, codes, scales, self.blocks, zeros)

    def _read_words(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
        name = f"{layer}.weight"
        codes = weights.take(f"{name}_packed", outputs, None, types=WORDS)
        bits = groups.bits_from_words(weights, codes.name, codes.shape[1], inputs, BITS)
        shape = weights.take(f"{name}_shape", 2, types=("int64", "int32")).raw().tolist()
        if shape != [outputs, inputs]:
            weights.refuse(f"{name}_shape", f"is {shape}, but the config calls for {[outputs, inputs]}")
        scales = weights.take(f"{name}_scale", outputs, None)
        count = scales.shape[1]
        index = weights.take(f"{name}_g_idx", inputs, types=("int32", "int64")) if f"{name}_g_idx" in weights else None
        if index and (index.raw().view(index.dtype) == -1).all():  # allocated, and never used
            index = None

        stored = None
        if self.needs_zeros or f"{name}_zero_point" in weights:
            stored = weights.take(f"{name}_zero_point", None, count, types=(*WORDS, "int8"))
            if stored.shape[0] != (outputs if stored.dtype == "int8" else words_for(outputs, bits)):
                weights.refuse(stored.name, f"has the shape {list(stored.shape)}, which does not fit {outputs} outputs")

        def zeros() -> Values:
            assert stored is not None
            if stored.dtype == "int8":  # signed and unpacked, before version 0.9.4
                return np.asarray(stored.raw() + np.uint8(2 ** (bits - 1)))
            return groups.unpack(stored.raw().T, bits, outputs).T

        if stored and zeros().max() >= 2**bits:
            weights.refuse(stored.name, f"has a zero point out of range for {bits} bits")
        return groups.grouped_matrix(
            (outputs, inputs),
            bits,
            groups.find_groups(weights, layer, inputs, count, self.group_sizes, index),
            lambda first, rows: View.from_row(codes, first),
            scales,
            zeros if stored else None,
            [codes.file, *([stored.file] if stored else [])],
        )
