"""Phi-3, 3.5 and 4."""

from collections.abc import Mapping

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Linear, Mlp
from tokenloom.models.llama_like import LlamaLike
from tokenloom.models.rope_config import rope_section


class Phi3(LlamaLike, model_type="phi3", gguf="phi3"):
    covers = "Phi-3 and 4: partial rotary, LongRoPE"
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    partial_rotary = True
    layer_names = {**LlamaLike.layer_names, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        original = metadata.count("rope.scaling.original_context_length", "context_length")
        return super().gguf_config(metadata) | metadata.window() | {"original_max_position_embeddings": original}

    @classmethod
    def gguf_split(cls, config: Config, layer: int, name: str, rows: int) -> Mapping[str, int]:
        return {}  # Transformers has them fused too

    def __init__(self, config: Config, weights: Weights) -> None:
        rope = rope_section(config)
        if (rope.get("rope_type") or rope.get("type")) in ("su", "yarn"):  # its early names
            config = Config(config.path, {**config.values, "rope_scaling": {**rope.values, "rope_type": "longrope"}})
        super().__init__(config, weights)

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        usual = {"rope.scaling.original_context_length": self.context_length, "attention.sliding_window": 0}
        return usual | super().gguf_keys(model)

    def window(self, index: int) -> int:
        return self.config.count("sliding_window", default=0, low=0)

    def qkv(self, name: str) -> tuple[Linear, ...]:
        return (self.linear(f"{name}.qkv_proj", (self.heads + 2 * self.key_heads) * self.head_dim, self.width),)

    def mlp(self, name: str, index: int) -> Mlp:
        inner, both = self.config.count("intermediate_size"), f"{name}.mlp.gate_up_proj"
        gate, up = self.weights.halves(both, inner, self.width)
        self.weights.bias(both, 2 * inner, expected=False)
        return Mlp(Linear(up), self.linear(f"{name}.mlp.down_proj", self.width, inner), self.activation, Linear(gate))
