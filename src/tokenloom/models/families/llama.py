"""Llama 1 to 3."""

from tokenloom.checkpoint import row_orders
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models.llama_like import LlamaLike

# Mistral 7B v0.1 is the one published model of this architecture with a window, which GGUF does not store.
_MISTRAL_V01 = {"embedding_length": 4096, "feed_forward_length": 14336, "context_length": 32768, "rope.freq_base": 1e4}


class Llama(LlamaLike, model_type="llama", gguf="llama"):
    covers = "grouped keys, any head size, biases, tied heads"
    tensor_names = {**LlamaLike.tensor_names, "rope_freqs": "rope_divisors"}
    gguf_row_orders = {
        "attn_q": (row_orders.from_rotary_pairs, "num_attention_heads"),
        "attn_k": (row_orders.from_rotary_pairs, "num_key_value_heads"),
    }

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        """Also tells Mistral and Mixtral, which GGUF stores under Llama's name."""
        config = super().gguf_config(metadata)
        if metadata.size("expert_count"):
            return config | metadata.experts() | metadata.window() | {"model_type": "mixtral"}
        config |= metadata.window(default=4096 if _MISTRAL_V01.items() <= metadata.values.items() else 0)
        config["mlp_bias"] = "blk.0.ffn_up.bias" in metadata.tensors
        return config | ({"model_type": "mistral"} if config["sliding_window"] else {})
