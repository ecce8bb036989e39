"""Gemma 4: a picture keeps its shape, and is scaled to fill a number of tokens."""

import math
from dataclasses import replace

import numpy as np
import numpy.typing as npt
from PIL.Image import Image

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import parts
from tokenloom.models.architecture import Attention, Dense, Layer, Linear, Mlp, Norm
from tokenloom.models.towers.reader import Layout, TowerFiles, TowerReader, as_floats, as_matrix
from tokenloom.models.towers.tower import Steps, Tower

_BUDGETS = (70, 140, 280, 560, 1120)
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_NO_BOUND = 1e38


class KeepsShape(TowerReader):
    marker, token = "<|image|>", "<pad>"  # whose per-layer embeddings a picture's tokens get
    processor_defaults = {"do_normalize": False}

    def __init__(self, files: TowerFiles) -> None:
        super().__init__(files)
        self.merge = self.config.count("pooling_kernel_size", default=3)
        self.budget = self.processor.count("max_soft_tokens", default=280)
        if self.budget not in _BUDGETS:
            self.processor.refuse("max_soft_tokens", " or ".join(map(str, _BUDGETS)))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        side = self.patch * self.merge
        factor = math.sqrt(self.budget * side**2 / (width * height))
        rows, columns = math.floor(factor * height / side), math.floor(factor * width / side)
        if not rows:
            return 1, min(width // height, self.budget)
        return (rows, columns) if columns else (min(height // width, self.budget), 1)

    def layout(self, width: int, height: int) -> Layout:
        rows, columns = self._grid(width, height)
        return Layout(f"<|image>{self.token * rows * columns}<image|>", [(rows, columns)])

    def tiles(self, image: Image) -> list[Image]:
        rows, columns = (count * self.patch * self.merge for count in self._grid(*image.size))
        return [image.resize((columns, rows), self.resample)]

    def axis_tables(self, name: str, interleaved: bool = False) -> tuple[Matrix, Matrix]:
        count = self.weights.peek(name).size // (2 * self.width)
        both = Matrix.of(self.flat(name, 2 * count, self.width))
        if interleaved:
            return both.rows(range(0, 2 * count, 2)), both.rows(range(1, 2 * count, 2))
        return both.rows(range(count)), both.rows(range(count, 2 * count))

    def to_text(self) -> Steps:
        projection = self.linear(self.name("mm.input_projection"), self.files.text_width, self.width, bias=False)
        return Norm(None, self.epsilon), Dense(projection)


class Reader(KeepsShape):
    roots = ("model.vision_tower.",)
    layer_prefix = "vision_tower.encoder.layers"
    names = {
        "v.patch_embd.weight": "vision_tower.patch_embedder.input_proj.weight",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "vision_tower.std_bias",
        "v.std_scale": "vision_tower.std_scale",
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    layer_names = (
        {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")}
        | {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
        | {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
        | {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
        | {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}
    )
    defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12} | {
        "patch_size": 16
    }

    def levels(self) -> npt.NDArray[np.float32]:
        return 2 * (super().levels() - np.float32(0.5))

    def tower(self) -> Tower:
        filters = Matrix.of(self.flat(self.name("v.patch_embd.weight"), self.width, 3 * self.patch**2))
        return Tower(
            self.patch,
            (Dense(Linear(replace(filters, unrounded=True))),),
            self.axis_tables(self.name("v.position_embd.weight")),
            tuple(map(self._layer, range(self.config.count("num_hidden_layers")))),
            self.merge,
            (*self._scaling(), *self.to_text()),
            averages=True,
            channels_last=not self.files.is_gguf,
        )

    def _scaling(self) -> Steps:
        """Multiplies by the root of the width, and perhaps standardises, as products with diagonal matrices."""
        root = np.full(self.width, math.sqrt(self.width), np.float32)
        like = self.weights.anew().peek(self.name("v.patch_embd.weight"))
        if self.name("v.std_bias") not in self.weights:
            return (Dense(Linear(as_matrix(np.diag(root), like))),)
        bias, scale = (self.weights.take(self.name(name), self.width) for name in ("v.std_bias", "v.std_scale"))
        negated = Linear(as_matrix(np.diag(-root), like), bias)
        return Dense(negated), Dense(Linear(as_matrix(np.diag(-as_floats(scale)), like)))

    def _clipped(self, part: str, index: int, outputs: int, inputs: int) -> Linear:
        name = self.name(part, index)
        linear = self.linear(name if self.files.is_gguf else f"{name}.linear", outputs, inputs, bias=False)
        if f"{name}.{_BOUNDS[0]}" not in self.weights:
            return linear
        stored = (self.flat(f"{name}.{bound}", 1, 1).floats()[0] for bound in _BOUNDS)
        low, high, least, most = (min(max(bound, -_NO_BOUND), _NO_BOUND) for bound in stored)
        return replace(linear, bounds=(low, high, least, most))

    def _rms(self, part: str, index: int, width: int) -> Norm:
        return Norm(self.weights.take(f"{self.name(part, index)}.weight", width), self.epsilon)

    def _layer(self, index: int) -> Layer:
        config, width, inner = self.config, self.width, self.config.count("intermediate_size")
        heads = config.count("num_attention_heads")
        key_heads, head_dim = (
            config.count("num_key_value_heads", default=heads),
            config.count("head_dim", default=width // heads),
        )
        counts = {"attn_q": heads, "attn_k": key_heads, "attn_v": key_heads}
        attention = Attention(
            tuple(self._clipped(part, index, count * head_dim, width) for part, count in counts.items()),
            self._clipped("attn_out", index, width, heads * head_dim),
            heads,
            key_heads,
            head_dim,
            scale=1.0,
            rotary=self.axial_rope(head_dim, 100, (2, 1), two_rotations=True),
            query_norm=self._rms("attn_q_norm", index, head_dim),
            key_norm=self._rms("attn_k_norm", index, head_dim),
            value_norm=Norm(None, self.epsilon),
            lookahead="text",
        )
        up, gate = (self._clipped(part, index, inner, width) for part in ("ffn_up", "ffn_gate"))
        activation = parts.activation(config, "hidden_activation", "gelu_pytorch_tanh")
        return Layer(
            self._rms("ln1", index, width),
            attention,
            self._rms("ln2", index, width),
            Mlp(up, self._clipped("ffn_down", index, width, inner), activation, gate),
            after_mixer=self._rms("attn_post_norm", index, width),
            after_mlp=self._rms("ffn_post_norm", index, width),
        )
