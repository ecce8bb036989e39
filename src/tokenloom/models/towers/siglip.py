"""SigLIP, the tower of SmolVLM and Gemma 3. It takes square tiles of one size."""

from dataclasses import replace

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import parts
from tokenloom.models.architecture import Dense, Linear
from tokenloom.models.towers.reader import MOST_TOKENS, TowerFiles, TowerReader
from tokenloom.models.towers.tower import Steps, Tower


def siglip_names(root: str) -> dict[str, str]:
    names = {"v.patch_embd": "embeddings.patch_embedding", "v.position_embd": "embeddings.position_embedding"}
    return {name: f"{root}.{own}" for name, own in (names | {"v.post_ln": "post_layernorm"}).items()}


class Siglip(TowerReader):
    layer_names = {f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")} | {
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }

    def __init__(self, files: TowerFiles) -> None:
        super().__init__(files)
        self.tile = self.side(self.config, "image_size")
        self.patches = self.tile // self.patch  # along a side
        self.merge = self.read_merge()
        self.tokens = parts.divide(self.config, self.patches, self.merge, "a tile's patches must make whole tokens")
        if not 0 < self.tokens**2 <= MOST_TOKENS:
            self.config.refuse("image_size", f"such that a tile has from 1 to {MOST_TOKENS} tokens")

    def read_merge(self) -> int:
        raise NotImplementedError

    def with_projector(self, projector: Steps, averages: bool) -> Tower:
        name = self.name("v.patch_embd")
        filters = replace(Matrix.of(self.flat(f"{name}.weight", self.width, 3 * self.patch**2)), unrounded=True)
        return Tower(
            self.patch,
            (Dense(Linear(filters, self.weights.take(f"{name}.bias", self.width))),),
            (self.grid(self.name("v.position_embd"), self.patches**2),),
            self.plain_layers(),
            self.merge,
            projector,
            final=(self.norm(self.name("v.post_ln")),),
            averages=averages,
        )
