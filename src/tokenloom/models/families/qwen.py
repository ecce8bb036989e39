"""Qwen2 and 2.5, Qwen3, and Qwen3 MoE."""

from dataclasses import replace

from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models.architecture import Mlp, MoeBlock
from tokenloom.models.llama_like import LlamaLike


class Qwen2(LlamaLike, model_type="qwen2", gguf="qwen2"):
    covers = "Qwen2 and 2.5: windows"
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096}

    def has_bias(self, letter: str) -> bool:
        return letter != "o"

    def window(self, index: int) -> int:
        return self.window_if(index, self.slides and index >= self.config.count("max_window_layers", default=28, low=0))


class Qwen3(Qwen2, model_type="qwen3", gguf="qwen3"):
    covers = "query and key norms"
    defaults = {**Qwen2.defaults, "head_dim": 128}
    head_norms = True
    has_bias = LlamaLike.has_bias


def gguf_experts(metadata: Metadata) -> ConfigFields:
    inner = metadata.size("expert_feed_forward_length")
    return metadata.experts() | {
        "moe_intermediate_size": inner or metadata.count("feed_forward_length") // metadata.count("expert_used_count"),
        "norm_topk_prob": metadata.flag("expert_weights_norm", default=True),
    }


class Qwen3Moe(Qwen3, model_type="qwen3_moe", gguf="qwen3moe"):
    covers = "experts"
    defaults = {**Qwen2.defaults, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        return super().gguf_config(metadata) | gguf_experts(metadata)

    def window(self, index: int) -> int:
        return self.config.count("sliding_window") if self.slides else 0

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        dense = self.config.numbers("mlp_only_layers") if self.config.get("mlp_only_layers") else ()
        if index in dense or (index + 1) % self.config.count("decoder_sparse_step", default=1):
            return super().mlp(name, index)
        experts = self.experts(f"{name}.mlp.gate", f"{name}.mlp.experts", "moe_intermediate_size")
        return MoeBlock(replace(experts, normalised=self.config.flag("norm_topk_prob", default=False)))
