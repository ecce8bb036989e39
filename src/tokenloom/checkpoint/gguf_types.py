"""GGUF's tensor types, each as an exact rearrangement into the packed family."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from tokenloom.checkpoint.bit_fields import SIGN, Bits, Value, half, joined, runs
from tokenloom.checkpoint.matrix import Blocks, Encoding
from tokenloom.checkpoint.packings import mxfp4

_IQ4_TABLE = array("b", [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]).tobytes()
_ONE_LESS = bytes([0, *range(255)])
_UNSIGNED = bytes([*range(127), 0, *range(128)])

UNREAD = {
    9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
}  # fmt: skip


@dataclass(frozen=True)
class TensorType:
    """A GGUF type: a float `number`, or blocks, which are described only when a file has them."""

    name: str
    block: int
    block_bytes: int
    describe: Callable[["TensorType"], Blocks] | None = None
    number: str | None = None
    prepare: Callable[[memoryview], memoryview] = lambda blocks: blocks  # what cannot be done by moving bits

    @cached_property
    def blocks(self) -> Blocks | None:
        return self.describe(self) if self.describe else None

    def holds(self, encoding: Encoding, **fields: list[Value]) -> Blocks:
        return Blocks.of(self.block, self.block_bytes, encoding, **fields)


def _small(kind: TensorType, bits: int, codes: list[Value], table: bytes | None = None) -> Blocks:
    """Describes a type that starts with its one scale. Those that end in _1 have a minimum next."""
    minimum = {"offsets": half(2)} if kind.name.endswith("_1") else {}
    encoding = Encoding("float16", bits, kind.block, "minimum" if minimum else "centre", table=table)
    return kind.holds(encoding, words=codes, scales=half(0), **minimum)


def _ternary(kind: TensorType, codes_at: int, run: int, scale_at: int) -> Blocks:
    """A value is its code less 1. With the code inverted and the scale negated, it is centred like any other."""
    codes = runs(codes_at, codes_at + kind.block // 4, 2, run, flip=3)
    return kind.holds(Encoding("float16", 2, kind.block), words=codes, scales=half(scale_at, SIGN))


def _q2_k(kind: TensorType) -> Blocks:
    smalls = runs(0, 16, 4, 16)
    fields = {"scales": half(80), "offsets": half(82, SIGN), "sub_scales": smalls[:16], "sub_minimums": smalls[16:]}
    return kind.holds(Encoding("float16", 2, 256, "minimum", 4, 16), words=runs(16, 80, 2, 32), **fields)


def _q3_k(kind: TensorType) -> Blocks:
    codes = joined(runs(32, 96, 2, 32), runs(0, 32, 1, 32))
    sub_scales = joined(runs(96, 104, 4, 8), runs(104, 108, 2, 4))
    return kind.holds(
        Encoding("float16", 3, 256, "centre", 6, 16), words=codes, scales=half(108), sub_scales=sub_scales
    )


def _q4_k(kind: TensorType, bits: int, codes: list[Value]) -> Blocks:
    def six_bits(start: int, nibble: int) -> list[Value]:
        """Locates eight 6-bit scales. Four are whole, and the rest are a nibble and the spare top bits of those."""
        whole: list[Value] = [(Bits(start + i, 0, 6),) for i in range(4)]
        return whole + [(Bits(12 + i, 4 * nibble, 4), Bits(start + i, 6, 2)) for i in range(4)]

    fields = {"scales": half(0), "offsets": half(2, SIGN), "sub_scales": six_bits(4, 0), "sub_minimums": six_bits(8, 1)}
    return kind.holds(Encoding("float16", bits, 256, "minimum", 6, 32), words=codes, **fields)


def _q6_k(kind: TensorType) -> Blocks:
    codes, sub_scales = joined(runs(0, 128, 4, 64), runs(128, 192, 2, 32)), runs(192, 208, flip=SIGN)
    return kind.holds(
        Encoding("float16", 6, 256, "centre", 8, 16), words=codes, scales=half(208), sub_scales=sub_scales
    )


def _iq4_xs(kind: TensorType) -> Blocks:
    encoding = Encoding("float16", 4, 256, "centre", 6, 32, _IQ4_TABLE)
    sub_scales = joined(runs(4, 8, 4), runs(2, 4, 2))
    return kind.holds(encoding, words=runs(8, 136, 4, 16), scales=half(0), sub_scales=sub_scales)


def _mxfp4(kind: TensorType) -> Blocks:
    """Its scale is a bfloat16 with only an exponent."""
    scales: list[Value] = [(Bits(None, width=7), Bits(0, 0, 1)), (Bits(0, 1, 7),)]
    return kind.holds(mxfp4.ENCODING, words=runs(1, 17, 4, 16), scales=scales)


def _halve_mxfp4_scales(blocks: memoryview) -> memoryview:
    """Halves the scales, since the table's values are doubled to be integers. A subnormal scale becomes 0."""
    copy = bytearray(blocks)
    copy[::17] = copy[::17].translate(_ONE_LESS)
    return memoryview(copy)


def _nvfp4(kind: TensorType) -> Blocks:
    encoding = replace(mxfp4.ENCODING, number="e4m3", group=16, factor=0.5)
    return kind.holds(encoding, words=runs(4, 36, 4, 8), scales=runs(0, 4))


def _clean_nvfp4_scales(blocks: memoryview) -> memoryview:
    """In GGUF these scales have no sign, and 127 stands for 0."""
    copy = bytearray(blocks)
    for at in range(4):
        copy[at::36] = copy[at::36].translate(_UNSIGNED)
    return memoryview(copy)


def _coded(kind: TensorType) -> Blocks:
    from tokenloom.checkpoint.gguf_coded_types import BLOCKS

    return BLOCKS[kind.name]()


TYPES = {
    0: TensorType("F32", 1, 4, number="float32"),
    1: TensorType("F16", 1, 2, number="float16"),
    30: TensorType("BF16", 1, 2, number="bfloat16"),
    43: TensorType("F8_E4M3", 4, 4),  # bare codes, which are read a word at a time
    2: TensorType("Q4_0", 32, 18, lambda kind: _small(kind, 4, runs(2, 18, 4, 16))),
    3: TensorType("Q4_1", 32, 20, lambda kind: _small(kind, 4, runs(4, 20, 4, 16))),
    6: TensorType("Q5_0", 32, 22, lambda kind: _small(kind, 5, joined(runs(6, 22, 4, 16), runs(2, 6, 1)))),
    7: TensorType("Q5_1", 32, 24, lambda kind: _small(kind, 5, joined(runs(8, 24, 4, 16), runs(4, 8, 1)))),
    8: TensorType("Q8_0", 32, 34, lambda kind: _small(kind, 8, runs(2, 34, flip=SIGN))),
    41: TensorType("Q1_0", 128, 18, lambda kind: _small(kind, 1, runs(2, 18, 1), array("b", [-1, 1] * 8).tobytes())),
    42: TensorType("Q2_0", 64, 18, lambda kind: _ternary(kind, 2, 1, 0)),
    10: TensorType("Q2_K", 256, 84, _q2_k),
    11: TensorType("Q3_K", 256, 110, _q3_k),
    12: TensorType("Q4_K", 256, 144, lambda kind: _q4_k(kind, 4, runs(16, 144, 4, 32))),
    13: TensorType("Q5_K", 256, 176, lambda kind: _q4_k(kind, 5, joined(runs(48, 176, 4, 32), runs(16, 48, 1, 32)))),
    14: TensorType("Q6_K", 256, 210, _q6_k),
    19: TensorType("IQ1_S", 256, 50, _coded),
    29: TensorType("IQ1_M", 256, 56, _coded),
    16: TensorType("IQ2_XXS", 256, 66, _coded),
    17: TensorType("IQ2_XS", 256, 74, _coded),
    22: TensorType("IQ2_S", 256, 82, _coded),
    18: TensorType("IQ3_XXS", 256, 98, _coded),
    21: TensorType("IQ3_S", 256, 110, _coded),
    20: TensorType("IQ4_NL", 32, 18, lambda kind: _small(kind, 4, runs(2, 18, 4, 16), _IQ4_TABLE)),
    23: TensorType("IQ4_XS", 256, 136, _iq4_xs),
    34: TensorType("TQ1_0", 256, 54, _coded),
    35: TensorType("TQ2_0", 256, 66, lambda kind: _ternary(kind, 0, 32, 64)),
    39: TensorType("MXFP4", 32, 17, _mxfp4, prepare=_halve_mxfp4_scales),
    40: TensorType("NVFP4", 64, 36, _nvfp4, prepare=_clean_nvfp4_scales),
}
