"""Mistral, Ministral, Devstral and Mixtral."""

from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Attention, MoeBlock, QueryGrowth
from tokenloom.models.experts import MIXTRAL_SPELLINGS
from tokenloom.models.families.llama import Llama
from tokenloom.models.llama_like import LlamaLike
from tokenloom.models.positions import Rope
from tokenloom.models.rope_config import gguf_yarn_gain, read_rotary, rope_section, yarn_gain

_GROWTH, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"


class Mistral(LlamaLike, model_type="mistral", gguf="mistral3", multimodal="mistral3"):
    covers = "a window"
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    tensor_names, gguf_row_orders = Llama.tensor_names, Llama.gguf_row_orders

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        """Also tells Ministral 3, which GGUF stores under the same name."""
        config = super().gguf_config(metadata) | metadata.window()
        rope, strength = config["rope_parameters"], metadata.number("rope.scaling.yarn_log_multiplier", default=0)
        if strength and rope["rope_type"] == "yarn":
            rope = gguf_yarn_gain(metadata, rope, yarn_gain(rope["factor"]) / yarn_gain(rope["factor"], strength))
        if growth := metadata.number("attention.temperature_scale", default=0):
            rope |= {_GROWTH: growth, _ORIGINAL: metadata.count("rope.scaling.original_context_length")}
        return config | {"rope_parameters": rope} | ({"model_type": "ministral3"} if growth else {})

    def gguf_architecture(self, model: Architecture) -> str:
        return self.gguf if model.attentions[0].growth else Llama.gguf

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        keys = super().gguf_keys(model)
        if not (growth := model.attentions[0].growth):
            return keys
        keys |= {"attention.temperature_scale": growth.rate, "rope.scaling.original_context_length": growth.period}
        return gguf_keys.with_log_multiplier(keys, self.config, 1)

    def window(self, index: int) -> int:
        return self.window_if(index, self.config.get("sliding_window") is not None)


class Ministral(Mistral, model_type="ministral"):
    """Mistral with a window in only some layers, which `layer_types` gives."""


class Ministral3(Mistral, model_type="ministral3", gguf="mistral3"):
    covers = "Ministral 3 and Devstral 2: queries that grow with position"
    defaults = {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, _ORIGINAL: 16384, _GROWTH: 0.1}
        | {"mscale": 1.0, "mscale_all_dim": 1.0},
    }

    def window(self, index: int) -> int:
        return self.config.count("sliding_window") if self.config.get("sliding_window") is not None else 0

    def read_rotary(self) -> Rope:
        rope = Config(self.config.path, {**rope_section(self.config).values, _GROWTH: None})
        return read_rotary(self.config, self.head_dim, self.context_length, rope)

    def attention(self, name: str, index: int) -> Attention:
        rope = rope_section(self.config)
        rate = rope.number(_GROWTH, default=0)
        growth = QueryGrowth(rate, rope.count(_ORIGINAL)) if rate else None
        return replace(super().attention(name, index), growth=growth)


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
    gguf_spellings = MIXTRAL_SPELLINGS

    def window(self, index: int) -> int:
        return self.config.count("sliding_window") if self.config.get("sliding_window") is not None else 0

    def mlp(self, name: str, index: int) -> MoeBlock:
        name += ".mlp" if self.weights.has_layer(f"{name}.mlp.gate") else ".block_sparse_moe"
        return MoeBlock(self.experts(f"{name}.gate", f"{name}.experts", "intermediate_size"))
