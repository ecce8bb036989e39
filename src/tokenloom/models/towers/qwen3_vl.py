"""Qwen3-VL and Qwen3.5: a picture keeps its size, rounded to whole tokens, within a range of pixels."""

import math

from PIL.Image import Image

from tokenloom.errors import ArgumentError
from tokenloom.models.architecture import Dense, Linear
from tokenloom.models.towers.reader import MOST_TOKENS, Layout, TowerFiles, TowerReader, as_floats, as_matrix
from tokenloom.models.towers.tower import Steps, Tower

_LONGEST_RATIO = 200


class Reader(TowerReader):
    marker, token = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
    on_grid = True
    roots = ("model.visual.",)
    layer_prefix = "visual.blocks"
    names = {
        "v.patch_embd": "visual.patch_embed.proj",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }
    layer_names = {"ln1": "norm1", "attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln2": "norm2"} | {
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
    defaults = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16}

    def __init__(self, files: TowerFiles) -> None:
        super().__init__(files)
        self.merge = self.config.count("spatial_merge_size", default=2)
        self.unit, size = self.patch * self.merge, self.processor.section("size")
        most = self.processor.count("max_pixels", default=size.count("longest_edge", default=2**24))
        self.most = min(most, MOST_TOKENS * self.unit**2)
        self.least = min(
            self.processor.count("min_pixels", default=size.count("shortest_edge", default=2**16)), self.most
        )

    def tower(self) -> Tower:
        listed = self.config.numbers("deepstack_visual_indexes") if self.config.get("deepstack_visual_indexes") else ()
        return Tower(
            self.patch,
            (Dense(self._patch_embedding()),),
            (self.grid(self.name("v.position_embd"), self.config.count("num_position_embeddings", default=2304)),),
            self.plain_layers(rotary_base=10000),
            self.merge,
            self._merger(self.name("mm.0"), self.name("mm.2")),
            final=(self.norm(self.name("v.post_ln")),),
            deep={int(layer): self._deep(index, int(layer)) for index, layer in enumerate(listed)},
        )

    def _patch_embedding(self) -> Linear:
        """The convolution is over the frames of a video. A picture is every frame, so their filters are added."""
        name, pixels = self.name("v.patch_embd"), self.patch**2
        if self.files.is_gguf:
            stored, second = (self.flat(f"{name}.{end}", self.width, 3 * pixels) for end in ("weight", "weight.1"))
            filters = as_floats(stored) + as_floats(second)
        else:
            frames = self.config.count("temporal_patch_size", default=2)
            stored = self.flat(f"{name}.weight", self.width, 3 * frames * pixels)
            filters = as_floats(stored).reshape(self.width, 3, frames, pixels).sum(2).reshape(self.width, -1)
        return Linear(as_matrix(filters, stored), self.weights.take(f"{name}.bias", self.width))

    def _merger(self, first: str, second: str) -> Steps:
        wide = self.width * self.merge**2
        return Dense(self.linear(first, wide, wide), "gelu"), Dense(self.linear(second, self.files.text_width, wide))

    def _deep(self, index: int, layer: int) -> Steps:
        name = f"v.deepstack.{layer}" if self.files.is_gguf else f"{self.root}visual.deepstack_merger_list.{index}"
        stem = f"{name}.fc" if self.files.is_gguf else f"{name}.linear_fc"
        return self.norm(f"{name}.norm", self.width * self.merge**2), *self._merger(f"{stem}1", f"{stem}2")

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        if max(width, height) > _LONGEST_RATIO * min(width, height):
            raise ArgumentError(f"it is over {_LONGEST_RATIO} times as long as it is wide", code="bad_picture")
        rows, columns = (round(side / self.unit) for side in (height, width))
        if rows * columns * self.unit**2 > self.most:
            shrink = math.sqrt(width * height / self.most)
            rows, columns = (max(math.floor(side / shrink / self.unit), 1) for side in (height, width))
        elif rows * columns * self.unit**2 < self.least:
            grow = math.sqrt(self.least / (width * height))
            rows, columns = (math.ceil(side * grow / self.unit) for side in (height, width))
        return rows, columns

    def layout(self, width: int, height: int) -> Layout:
        rows, columns = self._grid(width, height)
        return Layout(self.marker.replace(self.token, self.token * rows * columns), [(rows, columns)])

    def tiles(self, image: Image) -> list[Image]:
        rows, columns = self._grid(*image.size)
        return [image.resize((columns * self.unit, rows * self.unit), self.resample)]
