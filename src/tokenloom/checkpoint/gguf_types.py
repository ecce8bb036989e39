"""GGUF's tensor types, each as an exact rearrangement into the packed family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.matrix import Encoding

Bytes: TypeAlias = npt.NDArray[Any]  # [blocks, bytes]

_IQ4_TABLE = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8).tobytes()

UNREAD = {
    9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
    34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip


@dataclass(frozen=True)
class TensorType:
    """`split` turns blocks into their fields, with a byte for each code, and scales still as raw bytes."""

    name: str
    block: int
    block_bytes: int
    encoding: Encoding
    split: Callable[[Bytes], dict[str, Bytes]] | None = None


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes gives the lowest fields of them all, then the next lowest, and so on."""
    runs = data.reshape(len(data), -1, 1, run)
    return (runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (2**bits - 1)).reshape(len(data), -1)


def _negated(half: Bytes) -> Bytes:
    return half ^ np.array([0, 0x80], np.uint8)


def _simple(bits: int, minimum: bool) -> Callable[[Bytes], dict[str, Bytes]]:
    def split(b: Bytes) -> dict[str, Bytes]:
        codes = _fields(b[:, -16:], 4, 16)
        if bits == 5:
            codes |= np.unpackbits(b[:, -20:-16], axis=1, bitorder="little") << 4
        return {"words": codes, "scales": b[:, :2]} | ({"offsets": b[:, 2:4]} if minimum else {})

    return split


def _q8_0(b: Bytes) -> dict[str, Bytes]:
    return {"words": b[:, 2:] ^ 0x80, "scales": b[:, :2]}


def _q2_k(b: Bytes) -> dict[str, Bytes]:
    small = {"sub_scales": b[:, :16] & 15, "sub_minimums": b[:, :16] >> 4}
    return {"words": _fields(b[:, 16:80], 2, 32), "scales": b[:, 80:82], "offsets": _negated(b[:, 82:]), **small}


def _q3_k(b: Bytes) -> dict[str, Bytes]:
    return {
        "words": _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2,
        "sub_scales": _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4,
        "scales": b[:, 108:],
    }


def _q4_k(b: Bytes) -> dict[str, Bytes]:
    # Twelve bytes hold eight 6-bit scales and minimums: the first four whole, the rest as nibbles and spare top bits.
    scales, minimums, nibbles = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    return {
        "words": _fields(b[:, -128:], 4, 32),
        "scales": b[:, :2],
        "offsets": _negated(b[:, 2:4]),
        "sub_scales": np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4]),
        "sub_minimums": np.hstack([minimums & 63, nibbles >> 4 | minimums >> 6 << 4]),
    }


def _q5_k(b: Bytes) -> dict[str, Bytes]:
    fields = _q4_k(b)
    return fields | {"words": fields["words"] | _fields(b[:, 16:48], 1, 32) << 4}


def _q6_k(b: Bytes) -> dict[str, Bytes]:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return {"words": codes, "sub_scales": b[:, 192:208] ^ 0x80, "scales": b[:, 208:]}


def _iq4_xs(b: Bytes) -> dict[str, Bytes]:
    sub_scales = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    return {"words": _fields(b[:, 8:], 4, 16), "sub_scales": sub_scales, "scales": b[:, :2]}


TYPES = {
    0: TensorType("F32", 1, 4, Encoding("float32")),
    1: TensorType("F16", 1, 2, Encoding("float16")),
    30: TensorType("BF16", 1, 2, Encoding("bfloat16")),
    2: TensorType("Q4_0", 32, 18, Encoding("float16", 4, 32), _simple(4, minimum=False)),
    3: TensorType("Q4_1", 32, 20, Encoding("float16", 4, 32, "minimum"), _simple(4, minimum=True)),
    6: TensorType("Q5_0", 32, 22, Encoding("float16", 5, 32), _simple(5, minimum=False)),
    7: TensorType("Q5_1", 32, 24, Encoding("float16", 5, 32, "minimum"), _simple(5, minimum=True)),
    8: TensorType("Q8_0", 32, 34, Encoding("float16", 8, 32), _q8_0),
    10: TensorType("Q2_K", 256, 84, Encoding("float16", 2, 256, "minimum", 4, 16), _q2_k),
    11: TensorType("Q3_K", 256, 110, Encoding("float16", 3, 256, "centre", 6, 16), _q3_k),
    12: TensorType("Q4_K", 256, 144, Encoding("float16", 4, 256, "minimum", 6, 32), _q4_k),
    13: TensorType("Q5_K", 256, 176, Encoding("float16", 5, 256, "minimum", 6, 32), _q5_k),
    14: TensorType("Q6_K", 256, 210, Encoding("float16", 6, 256, "centre", 8, 16), _q6_k),
    20: TensorType("IQ4_NL", 32, 18, Encoding("float16", 4, 32, table=_IQ4_TABLE), _simple(4, minimum=False)),
    23: TensorType("IQ4_XS", 256, 136, Encoding("float16", 4, 256, "centre", 6, 32, _IQ4_TABLE), _iq4_xs),
}
