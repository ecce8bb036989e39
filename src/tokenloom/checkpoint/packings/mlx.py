"""MLX's quantised layers: affine, or in MXFP4, NVFP4 or MXFP8. As in mlx-lm, a layer's tensors tell its format."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, Encoding, Matrix, View
from tokenloom.checkpoint.packings import mlx_layout, mxfp4, nvfp4
from tokenloom.checkpoint.tensor import Tensor, row_major
from tokenloom.checkpoint.weights import MISMATCH, Packing, Weights

BITS = (2, 3, 4, 5, 6, 8)
_ROTATE_NEIGHBOURS = ("deepseek_v3", "glm4_moe_lite")  # which is what `rope_traditional` asks for
_LARGEST_NVFP4 = 6 * 448  # a code times a scale. MLX's global scale is the weight that this stands for


def _affine(weights: Weights, layer: str, codes: Tensor, bits: int, inputs: int) -> Matrix:
    scales = weights.take(f"{layer}.scales", codes.shape[0], None)
    biases = weights.take(f"{layer}.biases", *scales.shape, types=(scales.dtype,))
    group, rest = divmod(inputs, scales.shape[1])
    if rest or group % GROUP_MULTIPLE:
        weights.refuse(scales.name, f"has {scales.shape[1]} groups, which no group size gives for {inputs} inputs")
    parts = {"words": codes, "scales": scales, "offsets": biases}

    def read(first: int, count: int) -> dict[str, View]:
        return {name: View.from_row(tensor, first) for name, tensor in parts.items()}

    encoding, files = Encoding(scales.dtype, bits, group, "minimum"), dict.fromkeys(t.file for t in parts.values())
    return Matrix((codes.shape[0], inputs), encoding, read, tuple(files), code_bits=bits, group_size=group)


def _mxfp8(weights: Weights, layer: str, codes: Tensor, inputs: int) -> Matrix:
    from tokenloom.checkpoint.packings import eight_bit  # the other modes need no NumPy

    if codes.strides != row_major(codes.shape):
        weights.refuse(codes.name, "is a strided view. Save the model as safetensors")
    codes = replace(codes, dtype=eight_bit.E4M3, item_bytes=1, shape=(codes.shape[0], inputs), strides=(inputs, 1))
    scales = weights.take(f"{layer}.scales", codes.shape[0], -(-inputs // mxfp4.BLOCK), types=("uint8",))
    return eight_bit.scaled_matrix(weights, codes, scales, [(1, mxfp4.BLOCK)])


class Mlx(Packing):
    marks = ("scales",)

    def __init__(self, settings: Config, *_: object) -> None:
        if settings.get("model_file"):
            settings.refuse("model_file", "absent: Tokenloom never runs code from a checkpoint")
        self.family = mlx_layout.known_family(settings)
        if settings.get("rope_traditional") and self.family not in _ROTATE_NEIGHBOURS:
            settings.refuse("rope_traditional", "false: in this family, Tokenloom's RoPE pairs the halves of a head")
        overrides = [settings.section(name) for name, value in settings.values.items() if isinstance(value, dict)]
        for each in (settings, *overrides):
            each.choice("mode", among=("affine", "mxfp4", "nvfp4", "mxfp8"), default="affine")
            if each.count("bits", default=4) not in BITS:
                each.refuse("bits", "2, 3, 4, 5, 6 or 8")

    def open(self, origin: Path, tensors: Mapping[str, Tensor]) -> Weights:
        restored = mlx_layout.restore(self.family, tensors)
        return Weights(origin, restored, self, mlx_layout.conversions(self.family, tensors))

    def read(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
        codes, scales = weights.take(f"{layer}.weight", outputs, None, types=("uint32",)), f"{layer}.scales"
        bits, rest = divmod(32 * codes.shape[1], inputs)
        is_affine = weights.peek(scales).dtype != "uint8"
        if rest or bits not in (BITS if is_affine else (4, 8)):
            weights.refuse(codes.name, f"has {codes.shape[1]} words, which do not fit {inputs} inputs. {MISMATCH}")
        if is_affine:
            return _affine(weights, layer, codes, bits, inputs)
        if bits == 8:
            return _mxfp8(weights, layer, codes, inputs)
        if weights.peek(scales).shape[-1:] != (inputs // nvfp4.BLOCK,):
            return mxfp4.read_layer(weights, codes, scales, inputs)
        name = f"{layer}.global_scale"
        factor = nvfp4.global_scale(weights, name) / _LARGEST_NVFP4 if name in weights else 1.0
        return nvfp4.read_layer(weights, codes, scales, inputs, factor)
