"""gpt-oss."""

from dataclasses import replace

from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models.architecture import Attention, MoeBlock
from tokenloom.models.llama_like import LlamaLike

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(LlamaLike, model_type="gpt_oss", gguf="gpt-oss"):
    covers = "attention sinks, experts in floats or MXFP4"
    defaults = {
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    }
    implemented = {**LlamaLike.implemented, "swiglu_alpha": (1.702,)}
    interleaved_experts = True
    gguf_mlp_norm = "post_attention_norm"
    layer_names = {**LlamaLike.layer_names, "ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config = super().gguf_config(metadata) | metadata.experts() | metadata.windows(period=2)
        metadata.count("attention.sliding_window")  # a file without these two has lost them
        metadata.choice("rope.scaling.type", among=("none", "linear", "yarn"))
        inner = metadata.count("expert_feed_forward_length")
        return config | {"intermediate_size": inner, "rope_parameters": metadata.rope(truncate=False)}

    def window(self, index: int) -> int:
        return self.window_if(index, index % 2 == 0)

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), sinks=self.weights.take(f"{name}.sinks", self.heads))

    def mlp(self, name: str, index: int) -> MoeBlock:
        writer = str(self.config.section("quantization_config").get("meta")).lower()
        if "gptqmodel" in writer and self.weights.has_layer(f"{name}.mlp.experts.0.gate_proj"):
            self.weights.refuse(
                f"{name}.mlp.experts.0",
                "was written by GPTQModel, whose gate_proj and up_proj for gpt-oss each hold rows of both. "
                "Use the original MXFP4 checkpoint, or a GGUF file",
            )
        experts = self.experts(f"{name}.mlp.router", f"{name}.mlp.experts", "intermediate_size")
        limit = self.config.number("swiglu_limit", default=7, low=1e-6)
        mlps = tuple(replace(mlp, activation="gelu_quick", limit=limit) for mlp in experts.mlps)
        return MoeBlock(replace(experts, mlps=mlps))
