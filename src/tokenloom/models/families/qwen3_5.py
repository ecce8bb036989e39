"""Qwen3.5, in which most layers are Gated DeltaNets."""

from dataclasses import replace

from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Attention, DeltaNet, Linear, Mixture
from tokenloom.models.families.llama import FULL, Llama
from tokenloom.models.families.qwen import routed

_LINEAR = "linear_attention"


class Qwen35(Llama):
    """Its rotary sections are for images. For text, all three have the same position."""

    defaults = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    implemented = {
        **Llama.implemented,
        "hidden_act": ("silu", "swish"),
        "output_gate_type": ("silu", "swish"),
        "attn_output_gate": (True,),
    }
    layer_kinds = (FULL, _LINEAR)
    norm_offset = 1.0
    head_norms = True
    partial_rotary = True

    def model(self) -> Architecture:
        self.weights.ignore(r"^(model\.)?mtp\.")  # a head that drafts tokens
        return super().model()

    def mixer(self, name: str, index: int) -> Attention | DeltaNet:
        usual = _LINEAR if (index + 1) % self.config.count("full_attention_interval", default=4) else FULL
        if self.kind(index, usual) == _LINEAR:
            return self.delta(f"{name}.linear_attn")
        return replace(self.attention(f"{name}.self_attn", index), gated=True)

    def qkv(self, name: str) -> tuple[Linear, ...]:
        return self.projections(name, self.head_dim, q=2 * self.heads, k=self.key_heads, v=self.key_heads)

    def delta(self, name: str) -> DeltaNet:
        config, weights = self.config, self.weights
        key_heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
        key_dim, value_dim = config.count("linear_key_head_dim"), config.count("linear_value_head_dim")
        parts.divide(config, value_heads, key_heads, "the linear value heads must share the key heads evenly")
        values = value_heads * value_dim
        channels = 2 * key_heads * key_dim + values
        return DeltaNet(
            inputs=(
                self.linear(f"{name}.in_proj_qkv", channels, self.width),
                self.linear(f"{name}.in_proj_z", values, self.width),
                parts.unrounded(weights, f"{name}.in_proj_b", value_heads, self.width),
                parts.unrounded(weights, f"{name}.in_proj_a", value_heads, self.width),
            ),
            output=self.linear(f"{name}.out_proj", self.width, values),
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            convolution=weights.take(f"{name}.conv1d.weight", channels, 1, config.count("linear_conv_kernel_dim")),
            rates=weights.take(f"{name}.A_log", value_heads),
            decay_bias=weights.take(f"{name}.dt_bias", value_heads),
            norm=replace(self.norm(f"{name}.norm", value_dim), offset=0.0),
            log_rates=not self.from_gguf,
            tiled=self.from_gguf,
        )


class Qwen35Moe(Qwen35):
    defaults = {**Qwen35.defaults, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    implemented = {**Qwen35.implemented, "norm_topk_prob": (True,), "mlp_only_layers": ([],)}

    def mlp(self, name: str, index: int) -> Mixture:
        inner = self.config.count("shared_expert_intermediate_size", default=512)
        return Mixture(
            routed(self, f"{name}.mlp", normalised=True),
            shared=self.gated_mlp(f"{name}.mlp.shared_expert", inner),
            shared_gate=parts.unrounded(self.weights, f"{name}.mlp.shared_expert_gate", 1, self.width),
        )
