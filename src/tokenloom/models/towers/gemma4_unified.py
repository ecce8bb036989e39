"""The Gemma 4 that has no layers for pictures: each large patch is projected straight to a token."""

from tokenloom.models import parts
from tokenloom.models.architecture import Dense, Norm
from tokenloom.models.towers.gemma4 import KeepsShape
from tokenloom.models.towers.tower import Tower

_EPSILON = 1e-5  # PyTorch's default, which its layer norms keep


class Reader(KeepsShape):
    roots = ("model.vision_embedder.",)
    names = {
        "v.patch_norm.1": "vision_embedder.patch_ln1",
        "v.patch_embd": "vision_embedder.patch_dense",
        "v.patch_norm.2": "vision_embedder.patch_ln2",
        "v.position_embd.weight": "vision_embedder.pos_embedding",
        "v.patch_norm.3": "vision_embedder.pos_norm",
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    defaults = {"mm_embed_dim": 3840, "patch_size": 16}

    def _norm(self, index: int, width: int) -> Norm:
        return parts.layer_norm(self.weights, self.name(f"v.patch_norm.{index}"), width, _EPSILON)

    def tower(self) -> Tower:
        side, is_gguf = self.patch * self.merge, self.files.is_gguf
        projection = Dense(self.linear(self.name("v.patch_embd"), self.width, 3 * side**2))
        return Tower(
            side,
            (self._norm(1, 3 * side**2), projection, self._norm(2, self.width)),
            self.axis_tables(self.name("v.position_embd.weight"), interleaved=not is_gguf),
            layers=(),
            merge=1,
            projector=self.to_text(),
            after_positions=(self._norm(3, self.width),),
            channels_last=not is_gguf,
        )
