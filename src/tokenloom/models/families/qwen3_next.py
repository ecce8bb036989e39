"""Qwen3-Next, which is Qwen3.5 with experts but for how a DeltaNet's projections are stored."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from tokenloom.checkpoint.weights import Conversions
from tokenloom.models.architecture import Linear, Mlp, MoeBlock
from tokenloom.models.families.qwen import is_dense
from tokenloom.models.families.qwen3_5 import Qwen35, Qwen35Moe
from tokenloom.models.recurrent import DeltaNet


def _ungrouped(first: int, groups: int, sizes: Sequence[int]) -> list[int]:
    """Lists the columns from `first` on part by part, where each of some groups holds a piece of every part."""
    pieces = zip(accumulate(sizes, initial=first), sizes, strict=False)
    return [start + group * sum(sizes) + i for start, size in pieces for group in range(groups) for i in range(size)]


class Qwen3Next(Qwen35Moe, model_type="qwen3_next", gguf="qwen3next"):
    covers = "the same"
    defaults = {**Qwen35Moe.defaults, "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10}
    implemented = Qwen35.implemented
    layer_names = {**Qwen35Moe.layer_names, "ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"}
    gguf_conversions = Conversions(norm_offset_added=True, decay_exponentiated=True)

    def delta_inputs(self, name: str, channels: int, values: int, heads: int) -> tuple[Linear, ...]:
        """Newer GGUF files have the first projection in Qwen3.5's two parts."""
        fused = self.weights.has_layer(f"{name}.in_proj_qkvz")
        rows = {"qkvz": channels + values} if fused else {"qkv": channels, "z": values}
        large = [self.linear(f"{name}.in_proj_{part}", count, self.width) for part, count in rows.items()]
        return *large, self.linear(f"{name}.in_proj_ba", 2 * heads, self.width, unrounded=True)

    def delta(self, name: str) -> DeltaNet:
        """A fused projection goes by key head, with all that belongs to each side by side."""
        delta = super().delta(name)
        groups, each = delta.key_heads, delta.value_heads // delta.key_heads
        sizes = [delta.key_dim, delta.key_dim, each * delta.value_dim, each * delta.value_dim]
        large = _ungrouped(0, groups, sizes) if len(delta.inputs) == 2 else range(groups * sum(sizes))
        return replace(delta, order=array("i", [*large, *_ungrouped(len(large), groups, [each, each])]))

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        return Qwen35.mlp(self, name, index) if is_dense(self.config, index) else super().mlp(name, index)
