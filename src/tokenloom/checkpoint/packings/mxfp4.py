"""MXFP4: 4-bit floats, in blocks of 32 that share a power of two."""

from array import array

from tokenloom.checkpoint.matrix import Encoding, Matrix, View
from tokenloom.checkpoint.tensor import Tensor, row_major
from tokenloom.checkpoint.weights import Weights

BLOCK = 32
_DOUBLED = [0, 1, 2, 3, 4, 6, 8, 12]
ENCODING = Encoding("bfloat16", 4, BLOCK, table=array("b", _DOUBLED + [-value for value in _DOUBLED]).tobytes())
# As the values are doubled, an exponent e stands for 2 ** (e - 128). These are its bits in bfloat16. 255 is NaN.
_SCALES = [0x20, 0x40, *((exponent - 1) << 7 for exponent in range(2, 255)), 0x7FC0]
_LOW, _HIGH = bytes(scale & 0xFF for scale in _SCALES), bytes(scale >> 8 for scale in _SCALES)


def check_layout(weights: Weights, codes: Tensor, scales: Tensor, inputs: int, block: int) -> None:
    if inputs % block:
        weights.refuse(codes.name, f"has {inputs} inputs, and its format packs them in blocks of {block}")
    for tensor in (codes, scales):
        if tensor.strides != row_major(tensor.shape):
            weights.refuse(tensor.name, "is a strided view. Save the model as safetensors")


def words_from(codes: Tensor, first: int) -> View:
    row_bytes = codes.strides[0] * codes.item_bytes
    return View(codes.data[first * row_bytes :], row_bytes // 4, 1)


def _matrix(codes: Tensor, exponents: Tensor) -> Matrix:
    outputs, blocks = exponents.shape

    def read(first: int, count: int) -> dict[str, View]:
        stored = exponents.data[first * blocks : (first + count) * blocks].tobytes()
        scales = bytearray(2 * len(stored))
        scales[0::2], scales[1::2] = stored.translate(_LOW), stored.translate(_HIGH)
        return {"words": words_from(codes, first), "scales": View(memoryview(scales), blocks, 1)}

    files = tuple(dict.fromkeys([codes.file, exponents.file]))
    return Matrix((outputs, blocks * BLOCK), ENCODING, read, files, code_bits=4, group_size=BLOCK)


def read_layer(weights: Weights, codes: Tensor, scales_name: str, inputs: int) -> Matrix:
    """Takes the scales of MXFP4 `codes`, whose rows hold two inputs in each byte."""
    exponents = weights.take(scales_name, codes.shape[0], -(-inputs // BLOCK), types=("uint8", "float8_e8m0"))
    check_layout(weights, codes, exponents, inputs, BLOCK)
    return _matrix(codes, exponents)


def read_stack(weights: Weights, name: str, count: int, outputs: int, inputs: int) -> list[Matrix]:
    """Takes gpt-oss's stacked experts in MXFP4."""
    blocks = -(-inputs // BLOCK)
    codes = weights.take(f"{name}_blocks", count, outputs, blocks, BLOCK // 2, types=("uint8",))
    exponents = weights.take(f"{name}_scales", count, outputs, blocks, types=("uint8",))
    check_layout(weights, codes, exponents, inputs, BLOCK)
    return [_matrix(codes.at(i), exponents.at(i)) for i in range(count)]
