"""Gemma 3: a picture is squeezed into one tile."""

import math

from PIL.Image import Image

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Dense, Linear, Norm
from tokenloom.models.towers.reader import Layout, TowerFiles
from tokenloom.models.towers.siglip import Siglip, siglip_names
from tokenloom.models.towers.tower import Tower


class Reader(Siglip):
    marker, token = "<start_of_image>", "<pad>"  # the usual token is past the end of some vocabularies
    roots = ("model.vision_tower.",)
    layer_prefix = "vision_tower.encoder.layers"
    names = siglip_names("vision_tower") | {
        "mm.soft_emb_norm.weight": "multi_modal_projector.mm_soft_emb_norm.weight",
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    }
    defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12} | {
        "image_size": 224,
        "patch_size": 16,
    }
    processor_defaults = {"resample": 2}

    def __init__(self, files: TowerFiles) -> None:
        super().__init__(files)
        self._is_nested = any(".vision_model." in name for name in files.weights.stored())  # as before Transformers 5

    def name(self, name: str, layer: int | None = None) -> str:
        found = super().name(name, layer)
        return found.replace("vision_tower.", "vision_tower.vision_model.") if self._is_nested else found

    def read_merge(self) -> int:
        if self.files.is_gguf:
            return self.files.model.count("scale_factor", default=4)
        return max(self.patches // math.isqrt(self.files.model.count("mm_tokens_per_image", default=256)), 1)

    def tower(self) -> Tower:
        gains = self.weights.take(self.name("mm.soft_emb_norm.weight"), self.width)
        projection = self.weights.take(self.name("mm.input_projection.weight"), self.width, self.files.text_width)
        norm = Norm(gains, self.epsilon, offset=float(not self.files.is_gguf))
        return self.with_projector((norm, Dense(Linear(Matrix.of(projection.transposed())))), averages=True)

    def layout(self, width: int, height: int) -> Layout:
        return Layout(f"\n\n{self.marker}{self.token * self.tokens**2}<end_of_image>\n\n", [(self.tokens, self.tokens)])

    def tiles(self, image: Image) -> list[Image]:
        return [image.resize((self.tile, self.tile), self.resample)]
