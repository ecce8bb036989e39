"""Mistral, Ministral and Mixtral."""

from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models.architecture import MoeBlock
from tokenloom.models.families.llama import Llama
from tokenloom.models.llama_like import LlamaLike


class Mistral(LlamaLike, model_type="mistral", gguf="mistral3", multimodal="mistral3"):
    covers = "a window"
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    tensor_names, gguf_row_orders = Llama.tensor_names, Llama.gguf_row_orders

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        return super().gguf_config(metadata) | metadata.window()

    def window(self, index: int) -> int:
        return self.window_if(index, self.config.get("sliding_window") is not None)


class Ministral(Mistral, model_type="ministral"):
    """Mistral with a window in only some layers, which `layer_types` gives."""


class Mixtral(Mistral, model_type="mixtral", gguf="llama"):
    covers = "experts"
    defaults = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }

    def window(self, index: int) -> int:
        return self.config.count("sliding_window") if self.config.get("sliding_window") is not None else 0

    def mlp(self, name: str, index: int) -> MoeBlock:
        name += ".mlp" if self.weights.has_layer(f"{name}.mlp.gate") else ".block_sparse_moe"
        return MoeBlock(self.experts(f"{name}.gate", f"{name}.experts", "intermediate_size"))
