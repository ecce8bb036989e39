"""GGUF's tensor types, each as an exact rearrangement into the packed family."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tokenloom.checkpoint.bit_fields import Bits, Gather, Value, joined, runs
from tokenloom.checkpoint.matrix import Blocks, Encoding
from tokenloom.checkpoint.packings import mxfp4

_IQ4_TABLE = array("b", [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]).tobytes()
_ONE_LESS = bytes([0, *range(255)])
_SIGN = 0x80  # inverting it adds 128 to a signed byte, or negates a float
_BYTES_PER_WORD = {"words": 4, "scales": 2, "offsets": 2}

UNREAD = {
    9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
    34: "TQ1_0", 35: "TQ2_0", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip


@dataclass(frozen=True)
class TensorType:
    """A GGUF type. `fields` locates each part of its encoding in a block: a byte for a code, and two for a float."""

    name: str
    block: int
    block_bytes: int
    encoding: Encoding
    fields: Mapping[str, Sequence[Value]] = field(default_factory=dict)
    prepare: Callable[[memoryview], memoryview] = lambda blocks: blocks  # what cannot be done by moving bits

    @cached_property
    def blocks(self) -> Blocks | None:
        gathers = {name: Gather.of(values, _BYTES_PER_WORD.get(name, 1)) for name, values in self.fields.items()}
        return Blocks(self.block, self.block_bytes, gathers) if gathers else None


def _half(at: int, flip: int = 0) -> list[Value]:
    return [(Bits(at),), (Bits(at + 1, flip=flip),)]


def _small(name: str, size: int, bits: int, codes: list[Value], table: bytes | None = None) -> TensorType:
    """Describes a type with blocks of 32. Those that end in _1 have a minimum after the scale."""
    minimum = {"offsets": _half(2)} if name.endswith("_1") else {}
    encoding = Encoding("float16", bits, 32, "minimum" if minimum else "centre", table=table)
    return TensorType(name, 32, size, encoding, {"words": codes, "scales": _half(0), **minimum})


def _q4_k(name: str, size: int, bits: int, codes: list[Value]) -> TensorType:
    def six_bits(start: int, nibble: int) -> list[Value]:
        """Locates eight 6-bit scales. Four are whole, and the rest are a nibble and the spare top bits of those."""
        whole: list[Value] = [(Bits(start + i, 0, 6),) for i in range(4)]
        return whole + [(Bits(12 + i, 4 * nibble, 4), Bits(start + i, 6, 2)) for i in range(4)]

    fields = {"words": codes, "scales": _half(0), "offsets": _half(2, _SIGN)}
    fields |= {"sub_scales": six_bits(4, 0), "sub_minimums": six_bits(8, 1)}
    return TensorType(name, 256, size, Encoding("float16", bits, 256, "minimum", 6, 32), fields)


def _halve_mxfp4_scales(blocks: memoryview) -> memoryview:
    """Halves the scales, since the table's values are doubled to be integers. A subnormal scale becomes 0."""
    copy = bytearray(blocks)
    copy[::17] = copy[::17].translate(_ONE_LESS)
    return memoryview(copy)


# Its scale is a bfloat16 with only an exponent.
_MXFP4 = {"words": runs(1, 17, 4, 16), "scales": [(Bits(None, width=7), Bits(0, 0, 1)), (Bits(0, 1, 7),)]}
_Q2_K = {
    "words": runs(16, 80, 2, 32),
    "scales": _half(80),
    "offsets": _half(82, _SIGN),
    "sub_scales": runs(0, 16, 4, 16)[:16],
    "sub_minimums": runs(0, 16, 4, 16)[16:],
}
_Q3_K = {
    "words": joined(runs(32, 96, 2, 32), runs(0, 32, 1, 32)),
    "scales": _half(108),
    "sub_scales": joined(runs(96, 104, 4, 8), runs(104, 108, 2, 4)),
}
_Q6_K = {
    "words": joined(runs(0, 128, 4, 64), runs(128, 192, 2, 32)),
    "scales": _half(208),
    "sub_scales": runs(192, 208, flip=_SIGN),
}
_IQ4_XS = {"words": runs(8, 136, 4, 16), "scales": _half(0), "sub_scales": joined(runs(4, 8, 4), runs(2, 4, 2))}

TYPES = {
    0: TensorType("F32", 1, 4, Encoding("float32")),
    1: TensorType("F16", 1, 2, Encoding("float16")),
    30: TensorType("BF16", 1, 2, Encoding("bfloat16")),
    2: _small("Q4_0", 18, 4, runs(2, 18, 4, 16)),
    3: _small("Q4_1", 20, 4, runs(4, 20, 4, 16)),
    6: _small("Q5_0", 22, 5, joined(runs(6, 22, 4, 16), runs(2, 6, 1))),
    7: _small("Q5_1", 24, 5, joined(runs(8, 24, 4, 16), runs(4, 8, 1))),
    8: _small("Q8_0", 34, 8, runs(2, 34, flip=_SIGN)),
    10: TensorType("Q2_K", 256, 84, Encoding("float16", 2, 256, "minimum", 4, 16), _Q2_K),
    11: TensorType("Q3_K", 256, 110, Encoding("float16", 3, 256, "centre", 6, 16), _Q3_K),
    12: _q4_k("Q4_K", 144, 4, runs(16, 144, 4, 32)),
    13: _q4_k("Q5_K", 176, 5, joined(runs(48, 176, 4, 32), runs(16, 48, 1, 32))),
    14: TensorType("Q6_K", 256, 210, Encoding("float16", 6, 256, "centre", 8, 16), _Q6_K),
    20: _small("IQ4_NL", 18, 4, runs(2, 18, 4, 16), _IQ4_TABLE),
    23: TensorType("IQ4_XS", 256, 136, Encoding("float16", 4, 256, "centre", 6, 32, _IQ4_TABLE), _IQ4_XS),
    39: TensorType("MXFP4", 32, 17, mxfp4.ENCODING, _MXFP4, _halve_mxfp4_scales),
}
