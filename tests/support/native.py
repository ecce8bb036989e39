"""Building arguments for single native operations, and the float64 twins of their inputs."""

from array import array

import numpy as np

from support import coded_groups
from tokenloom import _native
from tokenloom.backends.cpu.runtime import Runtime

PORTABLE = Runtime(1, "portable")
TABLE = np.array([-128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127], np.int8)

FLOAT_FORMATS = {number: {"bits": 0, "number": number} for number in ("float32", "float16", "bfloat16")}
_PLAIN = {"number": "float16", "group": 32, "offset": "centre"}
_SUPER = {"number": "float16", "group": 256}
CODE_FORMATS = {
    **{f"{bits}-bit": _PLAIN | {"bits": bits} for bits in (2, 3, 4, 5, 6, 8)},
    "8-bit-whole-row": _PLAIN | {"bits": 8, "group": 4096, "number": "float32"},
    "4-bit-groups-of-48": _PLAIN | {"bits": 4, "group": 48, "number": "bfloat16"},
    "4-bit-zero-points": _PLAIN | {"bits": 4, "group": 128, "offset": "zero_point", "small_bits": 4},
    "8-bit-zero-points": _PLAIN | {"bits": 8, "group": 256, "offset": "zero_point", "small_bits": 8},
    "5-bit-minimums": _PLAIN | {"bits": 5, "offset": "minimum"},
    "table": _PLAIN | {"bits": 4, "table": TABLE},
    "narrow-table": _PLAIN | {"bits": 4, "table": np.int8([-32, *range(-7, 7), 31])},
    "table-sub-scales": _SUPER | {"bits": 4, "table": TABLE, "offset": "centre", "sub_block": 32, "small_bits": 6},
    "2-bit-sub-minimums": _SUPER | {"bits": 2, "offset": "minimum", "sub_block": 16, "small_bits": 4},
    "4-bit-sub-minimums": _SUPER | {"bits": 4, "offset": "minimum", "sub_block": 32, "small_bits": 6},
    "3-bit-sub-scales": _SUPER | {"bits": 3, "offset": "centre", "sub_block": 16, "small_bits": 6},
    "5-bit-sub-minimums": _SUPER | {"bits": 5, "offset": "minimum", "sub_block": 32, "small_bits": 6},
    "6-bit-sub-scales": _SUPER | {"bits": 6, "offset": "centre", "sub_block": 16, "small_bits": 8},
    "1-bit": _PLAIN | {"bits": 1, "group": 128, "table": np.int8([-1, 1] * 8)},
    "e4m3-scales": _PLAIN | {"bits": 4, "group": 16, "number": "e4m3", "table": TABLE // 8, "factor": -0.25},
    "levels": _PLAIN | {"bits": 4, "group": 64, "table": TABLE, "levels": np.float32(TABLE + 0.25)},
    **coded_groups.FORMATS,
}
FORMATS = FLOAT_FORMATS | CODE_FORMATS | {"e4m3": _PLAIN | {"bits": 8, "group": 128, "number": "float32", "e4m3": True}}
_MAGNITUDES = [(i % 8 + 8 * (i > 7)) * 2.0 ** (max(i // 8, 1) - 10) for i in range(127)]
E4M3 = np.array([*_MAGNITUDES, np.nan, *(-each for each in _MAGNITUDES), np.nan])


def fitting(name, columns):
    """The nearest width, from `columns` up, that a format can have. Those with sub-scales come in whole groups."""
    return -(-columns // 256) * 256 if "sub_block" in FORMATS[name] else columns


def to_bfloat16(x):
    bits = np.asarray(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def stored_as(x, number):
    """The raw array, and the float64 values that it holds."""
    if number == "e4m3":
        raw = np.nanargmin(np.abs(x[..., None] - E4M3), axis=-1).astype(np.uint8)
        return raw, E4M3[raw]
    if number == "bfloat16":
        raw = to_bfloat16(x)
        return raw, (raw.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return x.astype(number), x.astype(number).astype(np.float64)


def view(values):
    steps = [stride // values.itemsize for stride in values.strides]
    return {"data": values.ravel("K"), "row_stride": steps[0], "column_stride": steps[1]}


def empty_matrix(format, rows, columns):
    matrix = format | {"rows": rows, "columns": columns}
    return matrix | {"data": np.zeros(-(-rows // 16) * _native.tile_bytes(matrix), np.uint8)}


def bit_stream(codes, bits):
    planes = (codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1).astype(np.uint8)
    padded = np.pad(planes, ((0, 0), (0, -planes.shape[1] % 32)))
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint32)


def _words_and_codes(rng, format, shape, extreme):
    count = 2**32 if "coding" in format else 2 ** format["bits"]
    if "coding" in format:
        shape = shape[0], shape[1] // 256 * coded_groups.planes(format)
    drawn = np.repeat([[0], [count - 1]], shape[1], axis=1) if extreme else rng.integers(0, count, shape)
    if "coding" in format:
        words = drawn.astype(np.uint32)
        return words, coded_groups.codes_of(format, words)
    if "e4m3" in format:
        drawn = drawn - np.isnan(E4M3[drawn])
    return bit_stream(drawn, format["bits"]), drawn


def random_matrix(runtime, rng, format, rows, columns, extreme=False, exact=True):
    """A packed matrix, and the float64 weights that it stands for in that precision.

    With `extreme`, there are two rows: one with the lowest codes and one with the highest.
    """
    matrix = empty_matrix(format, rows, columns)
    bits, number = format["bits"], format["number"]
    if not bits:
        raw, weights = stored_as(rng.standard_normal((rows, columns)), number)
        runtime.run("pack_floats", {"from": view(raw), "number": number, "to": matrix})
        return matrix, weights

    def per(width, draw):
        values = draw((rows, -(-columns // width)))
        return values, np.arange(columns) // width

    def floats(name):
        values, index = per(format["group"], rng.standard_normal)
        raw, exact = stored_as(values, number)
        args[name] = view(raw)
        return exact[:, index]

    def smalls(name, width):
        values, index = per(width, lambda shape: rng.integers(0, 2 ** format["small_bits"], shape))
        args[name] = view(values.astype(np.uint8))
        return values[:, index]

    words, codes = _words_and_codes(rng, format, (rows, columns), extreme)
    args = {"to": matrix, "words": view(words), "code_bits": bits}
    scales, offset = floats("scales") * format.get("factor", 1), format["offset"]
    if "coding" in format:
        scales = scales * (2 * smalls("sub_scales", format["sub_block"]) + 1)
    elif "sub_block" in format:
        bias = 2 ** (format["small_bits"] - 1) if offset == "centre" else 0
        scales = scales * (smalls("sub_scales", format["sub_block"]) - bias)
    if offset == "centre":
        values = format.get("table", E4M3 if "e4m3" in format else np.arange(2**bits) - 2 ** (bits - 1))
        weights = scales * (format.get("levels", values) if exact else values)[codes]
    elif offset == "zero_point":
        weights = scales * (codes - smalls("offsets", format["group"]))
    else:
        weights = scales * codes + floats("offsets") * (
            smalls("sub_minimums", format["sub_block"]) if "sub_block" in format else 1
        )
    runtime.run("pack_codes", args)
    return matrix, weights


def rows(data, wanted_only=False):
    return {"data": data, "width": data.shape[1], "wanted_only": wanted_only}


def sequence(count, start=0, wanted=0, tokens=None, pages=None, **more):
    tokens = array("i", [0] * (start + count) if tokens is None else tokens)
    pages = array("i", range(-(-(start + count) // 16)) if pages is None else pages)
    return {"tokens": tokens, "pages": pages, "start": start, "count": count, "wanted": wanted, **more}


def run(runtime, op, args, *sequences):
    program = runtime.program()
    program.add(op, args)
    program.run({"sequences": list(sequences)})


def linear(runtime, x, parts, exact=False, activation="none", gated=False, residual=None):
    parts = [part if "matrix" in part else {"matrix": part} for part in parts]
    out = np.zeros((len(x), sum(part["matrix"]["rows"] for part in parts) // (2 if gated else 1)), np.float32)
    args = {"in": rows(x), "out": rows(out), "parts": parts, "exact": exact, "activation": activation, "gated": gated}
    run(runtime, "linear", args | {"residual": None if residual is None else rows(residual)}, sequence(len(x)))
    return out


def read_back(runtime, matrix):
    out = np.zeros((matrix["rows"], matrix["columns"]), np.float32)
    run(runtime, "embed", {"table": matrix, "out": rows(out)}, sequence(len(out), tokens=range(len(out))))
    return out


def assert_same_bits(a, b):
    assert a.shape == b.shape
    np.testing.assert_array_equal(np.ascontiguousarray(a).view(np.uint8), np.ascontiguousarray(b).view(np.uint8))
