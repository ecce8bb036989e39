"""Random blocks of GGUF's types, and their values.

The gguf package on PyPI decodes all but the newest three. test_gguf_types.py checks those against llama.cpp's own copy.
"""

import gguf
import numpy as np

from support.native import E4M3

# Where a block has float16 scales, with sizes that keep random weights near 0.05.
K_SCALES_AT = {
    "Q2_K": {80: 3e-3, 82: 4.5e-3},
    "Q3_K": {108: 1e-3},
    "Q4_K": {0: 1.5e-4, 2: 1.1e-3},
    "Q5_K": {0: 8e-5, 2: 1.2e-3},
    "Q6_K": {208: 4e-5},
    "IQ4_NL": {0: 7e-4},
    "IQ4_XS": {0: 4e-5},
}
SMALL_SCALES_AT = {
    "IQ1_S": {0: 7e-3},
    "IQ1_M": {},
    "IQ2_XXS": {0: 1e-3},
    "IQ2_XS": {0: 1e-3},
    "IQ2_S": {0: 1e-3},
    "IQ3_XXS": {0: 3e-4},
    "IQ3_S": {0: 3e-4},
    "TQ1_0": {52: 0.06},
    "TQ2_0": {64: 0.04},
    "NVFP4": {},
    "Q1_0": {0: 0.05},
    "Q2_0": {0: 0.04},
    "F8_E4M3": {},
}
SCALES_AT = K_SCALES_AT | SMALL_SCALES_AT
NEWEST = ["Q1_0", "Q2_0", "F8_E4M3"]
NUMBERS = {kind.name: kind.value for kind in gguf.GGMLQuantizationType} | {"Q2_0": 42, "F8_E4M3": 43}
SIZES = {kind.name: size for kind, size in gguf.GGML_QUANT_SIZES.items()} | {"Q2_0": (64, 18), "F8_E4M3": (1, 1)}


def random_blocks(kind, rng, shape):
    """The bytes of a tensor, with one axis for each of its own."""
    block, size = SIZES[kind]
    data = rng.integers(0, 256, (np.prod(shape) // block, size), np.uint8)

    def halves(scale):
        return np.float16(scale * rng.uniform(0.5, 1.5, (len(data), 1)))

    for at, scale in SCALES_AT[kind].items():
        data[:, at : at + 2] = halves(scale).view(np.uint8)
    if kind == "IQ1_M":  # its scale is in four nibbles
        data[:, 49::2] = data[:, 49::2] & 15 | (halves(7e-3).view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
    if kind == "NVFP4":
        data[:, :4] &= 15
    if kind == "F8_E4M3":
        data &= 0x9F
    return data.reshape(*shape[:-1], -1)


def add_tensor(writer, name, data, kind):
    """The writer takes a shape as it is, unless the data are unsigned bytes."""
    block, size = SIZES[kind]
    shape = (*data.shape[:-1], data.shape[-1] * data.itemsize // size * block)
    writer.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=NUMBERS[kind])


def decode(data, kind):
    if kind not in NEWEST:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    if kind == "F8_E4M3":
        return np.float32(E4M3[data])
    blocks = data.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    values = 2 * bits - 1 if kind == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (values * blocks[:, :2].copy().view(np.float16)).reshape(*data.shape[:-1], -1)
