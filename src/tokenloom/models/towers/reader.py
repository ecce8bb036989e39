"""The base class of every kind of tower: its tensors, how it cuts a picture into tiles, and the text around them."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL.Image import Image, Resampling

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import Encoding, Matrix, View
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import parts
from tokenloom.models.architecture import Attention, Layer, Linear, Mlp, Norm
from tokenloom.models.positions import Rope
from tokenloom.models.support import check_fields
from tokenloom.models.towers.tower import Tower

MOST_TOKENS = 4096  # of a tile. Attention's cost grows with the square, and a phone's photo could be 12,000
_LONGEST_SIDE = 2**14  # of a tile, in pixels


class Layout(NamedTuple):
    """The text that stands for a picture, and each tile's rows and columns of tokens."""

    text: str
    grids: list[tuple[int, int]]


class TowerFiles(NamedTuple):
    """Transformers' `vision_config`, the whole model's config, the processor's, and the tensors."""

    vision: Config
    model: Config
    processor: Config
    weights: Weights
    text_width: int
    is_gguf: bool


def as_floats(tensor: Tensor) -> npt.NDArray[np.float32]:
    return np.frombuffer(tensor.floats(), np.float32).reshape(tensor.shape)


def as_matrix(values: npt.NDArray[np.float32], like: Tensor) -> Matrix:
    def read(first: int, count: int) -> dict[str, View]:
        return {"floats": View.of(values[first : first + count])}

    return Matrix((len(values), values.shape[1]), Encoding("float32"), read, (like.file,), unrounded=True)


class TowerReader:
    """Tensors are asked for by their names in an mmproj file. `names` has those in a folder, perhaps after "model."."""

    marker: ClassVar[str]  # what the chat template writes for a picture
    token: ClassVar[str]  # the one whose rows are replaced
    on_grid = False  # whether the text model gives a picture's tokens rows and columns as their positions
    roots: ClassVar[tuple[str, ...]] = ("model.",)  # one of which shows that they are
    layer_prefix: ClassVar[str] = ""
    names: ClassVar[Mapping[str, str]] = {}
    layer_names: ClassVar[Mapping[str, str]] = {}
    defaults: ClassVar[Mapping[str, Any]] = {}
    processor_defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, files: TowerFiles) -> None:
        self.files, self.weights = files, files.weights
        self.config = files.vision.with_defaults(self.defaults)
        self.processor = processor = files.processor.with_defaults(self.processor_defaults)
        check_fields(processor, {"do_resize": (True,), "do_pan_and_scan": (False,), "do_center_crop": (False,)})
        self.resample = Resampling(int(processor.number("resample", default=Resampling.BICUBIC.value, high=5)))
        self.width, self.patch = self.config.count("hidden_size", "mm_embed_dim"), self.config.count("patch_size")
        self.epsilon = self.config.number("layer_norm_eps", "rms_norm_eps", default=1e-6)
        self.root = "" if files.is_gguf else self.weights.prefix(*self.roots)[: len("model.")]

    def tower(self) -> Tower:
        raise NotImplementedError

    def layout(self, width: int, height: int) -> Layout:
        raise NotImplementedError

    def tiles(self, image: Image) -> list[Image]:
        raise NotImplementedError

    def levels(self) -> npt.NDArray[np.float32]:
        """Returns the tower's input for each value of each channel, [256, 3]."""
        processor = self.processor
        scale = processor.number("rescale_factor", default=1 / 255) if processor.flag("do_rescale", default=True) else 1
        levels = (np.arange(256.0)[:, None].repeat(3, 1) * scale).astype(np.float32)
        if not processor.flag("do_normalize", default=True):
            return levels
        stated = processor.with_defaults({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
        mean, deviation = stated.numbers("image_mean", 3), stated.numbers("image_std", 3, low=1e-6)
        normalised: npt.NDArray[np.float32] = np.divide(
            levels - np.array(mean, np.float32), deviation, dtype=np.float32
        )
        return normalised

    def side(self, config: Config, name: str, default: int | None = None) -> int:
        if (pixels := config.count(name, default=default)) > _LONGEST_SIDE:
            config.refuse(name, f"at most {_LONGEST_SIDE}")
        return pixels

    def name(self, name: str, layer: int | None = None) -> str:
        if self.files.is_gguf:
            return name if layer is None else f"v.blk.{layer}.{name}"
        return self.root + (
            self.names[name] if layer is None else f"{self.layer_prefix}.{layer}.{self.layer_names[name]}"
        )

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = True) -> Linear:
        return parts.linear(self.weights, name, outputs, inputs, bias)

    def norm(self, name: str, width: int | None = None) -> Norm:
        return parts.layer_norm(self.weights, name, width or self.width, self.epsilon)

    def flat(self, name: str, rows: int, columns: int) -> Tensor:
        """Takes a tensor of several axes, such as a convolution's, as a matrix."""
        if (stored := self.weights.take_any_shape(name)).size != rows * columns:
            self.weights.refuse(
                name, f"has the shape {list(stored.shape)}, but the config calls for {rows} by {columns}"
            )
        return stored.reshaped(rows, columns)

    def grid(self, name: str, count: int | None) -> Matrix:
        table = self.weights.table(name, None if self.files.is_gguf else count, self.width)
        if math.isqrt(table.shape[0]) ** 2 != table.shape[0]:
            self.weights.refuse(name, "must have a square number of rows")
        return table

    def axial_rope(self, head_dim: int, base: float, axes: tuple[int, int], two_rotations: bool = False) -> Rope:
        if head_dim % 4:
            self.config.refuse("hidden_size", "such that a head's size is a multiple of 4")
        base = self.config.section("rope_parameters").number("rope_theta", default=base, low=1)
        each = tuple(axis for axis in axes for _ in range(head_dim // 4))
        return Rope(head_dim, base, axes=each, axial=True, two_rotations=two_rotations)

    def plain_layers(self, rotary_base: float | None = None) -> tuple[Layer, ...]:
        """Reads a ViT's layers: layer norms first, biases everywhere, and no gate."""
        width, heads = self.width, self.config.count("num_attention_heads", "num_heads")
        head_dim = parts.divide(self.config, width, heads, "the heads must share the width evenly")
        rotary = self.axial_rope(head_dim, rotary_base, (1, 2)) if rotary_base else None

        def layer(index: int) -> Layer:
            fused = "attn_qkv" in self.layer_names
            names = ["attn_qkv"] if fused else ["attn_q", "attn_k", "attn_v"]
            qkv = tuple(self.linear(self.name(name, index), 3 * width if fused else width, width) for name in names)
            output = self.linear(self.name("attn_out", index), width, width)
            scale = 1 / math.sqrt(head_dim)
            attention = Attention(qkv, output, heads, heads, head_dim, scale, rotary=rotary, lookahead="text")
            first, second = (self.norm(self.name(name, index)) for name in ("ln1", "ln2"))
            return Layer(first, attention, second, self._mlp(index))

        return tuple(map(layer, range(self.config.count("num_hidden_layers", "depth"))))

    def _mlp(self, index: int) -> Mlp:
        """Early mmproj files give the two matrices each other's names, and may state the wrong inner width."""
        up, down = self.name("ffn_up", index), self.name("ffn_down", index)
        inner, stored = self.config.count("intermediate_size"), self.weights.stored()
        if self.files.is_gguf and f"{up}.weight" in stored:
            outputs, inputs = (*stored[f"{up}.weight"].shape, 0)[:2]
            up, down, inner = (up, down, outputs) if inputs == self.width else (down, up, inputs)
        activation = parts.activation(self.config, "hidden_act", "gelu_pytorch_tanh")
        return Mlp(self.linear(up, inner, self.width), self.linear(down, self.width, inner), activation)
