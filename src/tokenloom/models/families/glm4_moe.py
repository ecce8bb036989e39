"""GLM-4.5 to 4.7."""

import re

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.weights import Weights
from tokenloom.models.architecture import Architecture, Mlp, MoeBlock
from tokenloom.models.experts import gguf_sigmoid_routing, routed_by_sigmoid
from tokenloom.models.llama_like import LlamaLike


def gguf_experts(metadata: Metadata) -> ConfigFields:
    """Reads the experts of a model that has them as DeepSeek-V3 does."""
    return gguf_sigmoid_routing(metadata, normalised=False) | {
        "n_routed_experts": metadata.count("expert_count"),
        "num_experts_per_tok": metadata.count("expert_used_count"),
        "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
        "n_shared_experts": metadata.size("expert_shared_count"),
        "first_k_dense_replace": metadata.size("leading_dense_block_count"),
    }


class Glm4Moe(LlamaLike, model_type="glm4_moe", gguf="glm4moe"):
    covers = "GLM-4.5 to 4.7: sigmoid routing, shared experts"
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "topk_group": 1,
    }
    implemented = {
        **LlamaLike.implemented,
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }
    partial_rotary = True
    gguf_mlp_norm = "post_attention_norm"
    layer_names = {
        **LlamaLike.layer_names,
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")},
    }

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        has = {"attention_bias": ("attn_q.bias", "attn_qkv.bias"), "use_qk_norm": ("attn_q_norm.weight",)}
        found = {field: any(f"blk.0.{name}" in metadata.tensors for name in names) for field, names in has.items()}
        return super().gguf_config(metadata) | gguf_experts(metadata) | found

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.head_norms = self.config.flag("use_qk_norm", default=False)

    def model(self) -> Architecture:
        index = self.depth  # layers that predict further tokens follow the last
        while f"{self.root}layers.{index}.enorm.weight" in self.weights:
            self.weights.ignore("^" + re.escape(f"{self.root}layers.{index}."))
            index += 1
        return super().model()

    def has_bias(self, letter: str) -> bool:
        return letter != "o" and super().has_bias(letter)

    def is_dense(self, index: int) -> bool:
        return index < self.config.count("first_k_dense_replace", low=0)

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        if self.is_dense(index):
            return super().mlp(name, index)
        config, name = self.config, f"{name}.mlp"
        experts = self.experts(f"{name}.gate", f"{name}.experts", "moe_intermediate_size")
        bias = self.weights.take(f"{name}.gate.e_score_correction_bias", len(experts.mlps))
        inner = config.count("n_shared_experts", low=0) * config.count("moe_intermediate_size")
        shared = self.gated_mlp(f"{name}.shared_experts", inner) if inner else None
        return MoeBlock(routed_by_sigmoid(experts, config, bias), shared)
