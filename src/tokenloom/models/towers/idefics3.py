"""SmolVLM and Idefics 3: a picture is scaled to a set length and cut into tiles, and a small whole comes last."""

import math

from PIL.Image import Image

from tokenloom.models.architecture import Dense
from tokenloom.models.towers.reader import Layout
from tokenloom.models.towers.siglip import Siglip, siglip_names
from tokenloom.models.towers.tower import Tower

_EDGE, _LONGEST = "<fake_token_around_image>", 4096


def _scaled(size: tuple[int, int], longer: int) -> tuple[int, int]:
    """Gives the longer side that length, and rounds the other down."""
    ratio = size[0] / size[1]
    return (longer, int(longer / ratio)) if size[0] >= size[1] else (int(longer * ratio), longer)


class Reader(Siglip):
    marker = token = "<image>"
    layer_prefix = "vision_model.encoder.layers"
    names = siglip_names("vision_model") | {"mm.model.fc": "connector.modality_projection.proj"}
    defaults = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16} | {
        "image_size": 224,
        "patch_size": 32,
    }
    processor_defaults = {"resample": 1}

    def read_merge(self) -> int:
        if self.processor.section("max_image_size").count("longest_edge", default=self.tile) != self.tile:
            self.processor.refuse("max_image_size", f"the tower's own size, {self.tile}")
        return self.files.model.count("scale_factor", default=2)

    def tower(self) -> Tower:
        inputs = self.width * self.merge**2
        projection = self.linear(self.name("mm.model.fc"), self.files.text_width, inputs, bias=False)
        return self.with_projector((Dense(projection),), averages=False)

    def _sizes(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the sizes that a picture is scaled to in turn. The second is of whole tiles."""
        longest = min(self.processor.section("size").count("longest_edge", default=4 * self.tile), _LONGEST)
        width, height = (max(side + side % 2 * (side != longest), 1) for side in _scaled((width, height), longest))
        if not self.processor.flag("do_image_splitting", default=True):
            return (width, height), (self.tile, self.tile)
        whole = _scaled((width, height), math.ceil(max(width, height) / self.tile) * self.tile)
        across, down = (max(math.ceil(side / self.tile), 1) * self.tile for side in whole)
        return (width, height), (across, down)

    def layout(self, width: int, height: int) -> Layout:
        columns, rows = (side // self.tile for side in self._sizes(width, height)[1])
        run, grid = self.token * self.tokens**2, (self.tokens, self.tokens)
        whole = f"{_EDGE}<global-img>{run}{_EDGE}"
        if rows * columns == 1:
            return Layout(whole, [grid])
        lines = ("".join(f"{_EDGE}<row_{y + 1}_col_{x + 1}>{run}" for x in range(columns)) for y in range(rows))
        return Layout("\n".join([*lines, "", whole]), [grid] * (rows * columns + 1))

    def tiles(self, image: Image) -> list[Image]:
        for size in self._sizes(*image.size):
            image = image.resize(size, self.resample)
        side = self.tile
        corners = [(x, y) for y in range(0, image.height, side) for x in range(0, image.width, side)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return tiles if len(tiles) == 1 else [*tiles, image.resize((side, side), self.resample)]
