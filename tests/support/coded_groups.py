"""Formats whose codes stand for several weights, with random codebooks, and a plain reading of their planes."""

import numpy as np


def _format(bits, sub_block, largest, coding, index_bits=0):
    magnitudes = np.linspace(1, largest, 8).round()
    if bits == 2:
        magnitudes = np.pad(magnitudes[1::2], (0, 4))
    format = {"number": "float16", "group": 256, "offset": "centre", "small_bits": 4, "bits": bits, "factor": 0.125}
    format |= {"sub_block": sub_block, "coding": coding, "table": np.int8([*magnitudes, *-magnitudes])}
    if not index_bits:
        return format
    book = np.random.default_rng(index_bits).integers(0, 2**32, 2**index_bits, np.uint32)
    book[[0, -1]] = 0x77777777, 0xFFFFFFFF  # so that words of zeros and of ones give the extremes
    codes = {"octets": 0xFFFFFFFF if bits == 1 else 0x33333333, "quads": 0x07070707}[coding]
    return format | {"codebook": book & np.uint32(codes)}


FORMATS = {
    "unsigned-octets": _format(1, 32, 15, "octets", 12),
    "unsigned-octets-by-16": _format(1, 16, 15, "octets", 12),
    "8-bit-octets": _format(2, 32, 43, "octets", 8),
    "9-bit-octets": _format(2, 16, 43, "octets", 9),
    "10-bit-octets": _format(2, 16, 43, "octets", 10),
    "8-bit-quads": _format(3, 32, 31, "quads", 8),
    "9-bit-quads": _format(3, 32, 15, "quads", 9),
    "trits": _format(1, 32, 15, "trits"),
}


def _sizes(format):
    """The planes of a group's low index bytes, of its high index bits and of its signs."""
    low = 16 if format["coding"] == "quads" else 8
    return low, low * (len(format["codebook"]).bit_length() - 9) // 8, 8 if format["bits"] > 1 else 0


def planes(format):
    return 13 if format["coding"] == "trits" else sum(_sizes(format))


def _trits(data):
    digits = [((data[..., None, :] ^ 0x80) * np.uint8(3**i)).astype(int) * 3 >> 8 for i in range(5)]
    digits = np.concatenate(digits, axis=-2)
    parts = digits[..., :32], digits[..., 32:48], digits[..., :4, 48:]
    return np.concatenate([part.reshape(*data.shape[:-1], -1) for part in parts], axis=-1)


def codes_of(format, words):
    """Reads words [rows, groups * planes] as each weight's place in the table."""
    data = words.view(np.uint8).reshape(len(words), -1, 4 * planes(format))
    if format["coding"] == "trits":
        return _trits(data).reshape(len(words), -1)
    low, high, signs = _sizes(format)
    entry, bits, column = np.arange(4 * low), high * 8 // low, np.arange(256)
    indices = data[..., entry].astype(int)
    if bits:
        at = entry // 4 * bits
        indices |= (data[..., 4 * (low + at // 8) + entry % 4] >> at % 8 & 2**bits - 1) << 8
    per_entry, quad = 64 // low, column // 4 % 8
    codes = format["codebook"][indices[..., column // per_entry]] >> column % 4 * 8 + column % per_entry // 4 * 4 & 15
    if signs:
        codes |= (data[..., 4 * (low + high + column // 32) + column % 4] >> quad // 2 + quad % 2 * 4 & 1) << 3
    return codes.reshape(len(words), -1)
