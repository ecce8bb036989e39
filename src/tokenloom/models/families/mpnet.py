"""MPNet."""

from dataclasses import replace
from functools import cached_property

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Attention
from tokenloom.models.families import roberta
from tokenloom.models.positions import DistanceBias


class MpNet(roberta.Roberta, model_type="mpnet"):
    covers = "encoders and cross-encoders, with biases by distance"
    implemented = {**roberta.Roberta.implemented, "relative_attention_num_buckets": (32,)}
    root_name = "mpnet."
    layer_names = {
        **roberta.Roberta.layer_names,
        **{f"attn_{name}": f"attention.attn.{name}" for name in "qkv"},
        "attn_output": "attention.attn.o",
        "attn_output_norm": "attention.LayerNorm",
    }

    def positions(self) -> Matrix:
        return self.positions_after(1)

    def segments(self) -> None:
        return None

    @cached_property
    def _bias(self) -> DistanceBias:
        return DistanceBias(self.weights.take(f"{self.root}encoder.relative_attention_bias.weight", 32, self.heads))

    def attention(self, name: str) -> Attention:
        return replace(super().attention(name), distance_bias=self._bias)
