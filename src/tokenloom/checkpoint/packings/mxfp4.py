"""gpt-oss's stacked experts in MXFP4: 4-bit floats, in blocks of 32 that share a power of two."""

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


def _matrix(codes: Tensor, exponents: Tensor) -> Matrix:
    outputs, blocks = exponents.shape

    def read(first: int, count: int) -> dict[str, View]:
        stored = exponents.data[first * blocks : (first + count) * blocks].tobytes()
        scales = bytearray(2 * len(stored))
        scales[0::2], scales[1::2] = stored.translate(_LOW), stored.translate(_HIGH)
        words = View(codes.data[first * codes.strides[0] :], codes.strides[0] // 4, 1)
        return {"words": words, "scales": View(memoryview(scales), blocks, 1)}

    files = tuple(dict.fromkeys([codes.file, exponents.file]))
    return Matrix((outputs, blocks * BLOCK), ENCODING, read, files, code_bits=4, group_size=BLOCK)


def read_stack(weights: Weights, name: str, count: int, outputs: int, inputs: int) -> list[Matrix]:
    if inputs % BLOCK:
        weights.refuse(name, f"has {inputs} inputs, and MXFP4 packs them in blocks of {BLOCK}")
    codes = weights.take(f"{name}_blocks", count, outputs, inputs // BLOCK, BLOCK // 2, types=("uint8",))
    exponents = weights.take(f"{name}_scales", count, outputs, inputs // BLOCK, types=("uint8",))
    for tensor in (codes, exponents):
        if tensor.strides != row_major(tensor.shape):
            weights.refuse(tensor.name, "is a strided view. Save the model as safetensors")
    return [_matrix(codes.at(i), exponents.at(i)) for i in range(count)]
