"""NVFP4: MXFP4's 4-bit floats, in blocks of 16 that share an FP8 scale, and one more scale for the whole tensor."""

from tokenloom.checkpoint.files import FETCH_AGAIN
from tokenloom.checkpoint.matrix import Encoding, Matrix, View
from tokenloom.checkpoint.packings import mxfp4
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Weights

BLOCK = 16


def global_scale(weights: Weights, name: str) -> float:
    stored = weights.take_any_shape(name)
    if stored.size != 1:
        weights.refuse(name, f"has the shape {list(stored.shape)}, but must be one number")
    return stored.floats()[0]


def read_layer(weights: Weights, codes: Tensor, scales_name: str, inputs: int, factor: float) -> Matrix:
    """Takes the scales of `codes`, whose rows hold two inputs in each byte. `factor` multiplies them all."""
    scales = weights.take(scales_name, codes.shape[0], -(-inputs // BLOCK), types=("float8_e4m3", "uint8"))
    mxfp4.check_layout(weights, codes, scales, inputs, BLOCK)
    if not 0 <= factor < 1e30:  # NaN too
        weights.refuse(codes.name, f"has a global scale that would multiply it by {factor:g}")

    def read(first: int, count: int) -> dict[str, View]:
        stored = scales.data[first * scales.strides[0] :][: count * scales.strides[0]].tobytes()
        if 0x7F in stored or 0xFF in stored:  # the kernels would read it as a number
            weights.refuse(scales.name, f"holds NaN. {FETCH_AGAIN}")
        return {"words": mxfp4.words_from(codes, first), "scales": View.from_row(scales, first)}

    encoding = Encoding("e4m3", 4, BLOCK, table=mxfp4.ENCODING.table, factor=factor / 2)  # the table is doubled
    files = tuple(dict.fromkeys([codes.file, scales.file]))
    return Matrix((codes.shape[0], inputs), encoding, read, files, code_bits=4, group_size=BLOCK)
