"""compressed-tensors' pack-quantized format."""

import numpy as np

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.checkpoint.packings import groups
from tokenloom.checkpoint.packings.groups import WORDS, Values, words_for
from tokenloom.checkpoint.weights import Packing, Weights

BITS = (4, 8)


def _schemes(settings: Config) -> list[Config]:
    """Returns each config group's scheme for its weights, and refuses what cannot be read."""
    settings.choice("format", among=("pack-quantized",))
    for name in ("kv_cache_scheme", "transform_config"):
        if settings.get(name):
            settings.refuse(name, "absent")
    settings.section("sparsity_config").choice("format", among=("dense",), default="dense")
    schemes, config_groups = [], settings.section("config_groups")
    for group in map(config_groups.section, config_groups.values):
        for name in ("input_activations", "output_activations"):
            if group.get(name):
                group.refuse(name, "null: Tokenloom reads quantised weights only")
        group.choice("format", among=("pack-quantized",), default="pack-quantized")
        scheme = group.section("weights")
        scheme.choice("type", among=("int",), default="int")
        scheme.choice("strategy", among=("group", "channel"), default="group")
        if scheme.count("num_bits", default=8) not in BITS:
            scheme.refuse("num_bits", "4 or 8")
        schemes.append(scheme)
    return schemes


class CompressedTensors(Packing):
    marks = ("weight_packed",)

    def __init__(self, settings: Config, *_: object) -> None:
        schemes = _schemes(settings)
        self.needs_zeros = bool(schemes) and not any(scheme.flag("symmetric", default=True) for scheme in schemes)
        self.group_sizes = [scheme.get("group_size") for scheme in schemes]

    def read(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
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
