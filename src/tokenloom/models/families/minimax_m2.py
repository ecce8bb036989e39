"""MiniMax-M2."""

from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.weights import Weights
from tokenloom.models.architecture import Attention, MoeBlock
from tokenloom.models.experts import MIXTRAL_SPELLINGS, gguf_sigmoid_routing, routed_by_sigmoid
from tokenloom.models.llama_like import LlamaLike


class MiniMaxM2(LlamaLike, model_type="minimax_m2", gguf="minimax-m2"):
    covers = "sigmoid routing, norms across all heads"
    defaults = {
        "max_position_embeddings": 196608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    implemented = {
        **LlamaLike.implemented,
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0,),
        "sliding_window": (),
    }
    partial_rotary = True
    layer_names = {**LlamaLike.layer_names, "exp_probs_b.bias": "mlp.e_score_correction_bias"}
    gguf_spellings = MIXTRAL_SPELLINGS

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        metadata.count("rope.dimension_count")  # published models rotate half of a head
        config = super().gguf_config(metadata) | metadata.experts() | gguf_sigmoid_routing(metadata, normalised=True)
        return config | {"intermediate_size": metadata.count("expert_feed_forward_length")}

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        if self.config.get("rotary_dim") is not None:  # the fraction is a little high, as its product is floored
            fraction = min((self.config.count("rotary_dim") + 0.25) / self.head_dim, 1)
            self.config = self.config.with_defaults({"partial_rotary_factor": fraction})
        weights.ignore(r"^(model\.)?mtp\.")

    def attention(self, name: str, index: int) -> Attention:
        queries = self.norm(f"{name}.q_norm", self.heads * self.head_dim)
        keys = self.norm(f"{name}.k_norm", self.key_heads * self.head_dim)
        return replace(super().attention(name, index), joint_norms=(queries, keys))

    def mlp(self, name: str, index: int) -> MoeBlock:
        name += ".mlp" if self.weights.has_layer(f"{name}.mlp.gate") else ".block_sparse_moe"
        experts = self.experts(f"{name}.gate", f"{name}.experts", "intermediate_size")
        bias = self.weights.take(f"{name}.e_score_correction_bias", len(experts.mlps))
        return MoeBlock(routed_by_sigmoid(experts, self.config, bias))
