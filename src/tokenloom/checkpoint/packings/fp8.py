"""The `fp8` method of DeepSeek, Qwen, Mistral and Transformers: E4M3 weights, and scales that multiply them."""

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.packings.eight_bit import (
    E4M3,
    SCALE_TYPES,
    WeightsOnly,
    scaled_matrix,
    scaled_stack,
    stated_block,
)
from tokenloom.checkpoint.weights import Weights


class Fp8(WeightsOnly):
    marks = ("weight_scale_inv", "weight_scale")  # two names for the same thing

    def __init__(self, settings: Config, *_: object) -> None:
        settings.choice("fmt", among=("e4m3", "float8_e4m3fn"), default="e4m3")
        settings.choice("scale_fmt", among=("float", "ue8m0"), default="float")
        settings.choice("expert_dtype", among=("fp8",), default="fp8")
        self.blocks = stated_block(settings, "weight_block_size")

    def read(self, weights: Weights, layer: str, outputs: int, inputs: int) -> Matrix:
        codes = weights.take(f"{layer}.weight", outputs, inputs, types=(E4M3,))
        name = next(f"{layer}.{mark}" for mark in self.marks if f"{layer}.{mark}" in weights)
        return scaled_matrix(weights, codes, weights.take_any_shape(name, SCALE_TYPES), self.blocks)

    def read_stack(self, weights: Weights, name: str, shape: tuple[int, int, int], transposed: bool) -> list[Matrix]:
        if f"{name}_scale_inv" not in weights:
            return []
        return scaled_stack(weights, name, f"{name}_scale_inv", shape, transposed, self.blocks)
