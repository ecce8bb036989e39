"""Gemma 2 and 3, and EmbeddingGemma."""

import math
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import FULL, SLIDING, ConfigFields, Metadata
from tokenloom.checkpoint.weights import Conversions, Weights
from tokenloom.errors import CheckpointError
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Attention, Layer
from tokenloom.models.llama_like import LlamaLike
from tokenloom.models.positions import Rope
from tokenloom.models.rope_config import read_rotary

_NEUTRAL = (("rope_theta", None), ("rope_type", "default"))  # some configs have them beside each kind's own


def gguf_cap(metadata: Metadata, name: str, default: float = 0) -> ConfigFields:
    return {name: metadata.number(name, default=default) or None}


def gguf_local_rope(metadata: Metadata) -> ConfigFields:
    return {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", default=10000, low=1)}


class Gemma2(LlamaLike, model_type="gemma2", gguf="gemma2"):
    covers = "windows, soft caps"
    defaults = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }
    implemented = {**LlamaLike.implemented, "use_bidirectional_attention": (False,)}
    activation_field = "hidden_activation"
    norm_offset = 1.0
    layer_names = {
        **LlamaLike.layer_names,
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    gguf_conversions = Conversions(norm_offset_added=True)

    @classmethod
    def gguf_scaled(cls, metadata: Metadata, layers_of_27b: int) -> ConfigFields:
        """Reads the usual fields, and adds the query scale. GGUF has none, and it differs only in the 27B model."""
        config = super().gguf_config(metadata)
        is_27b = config["num_hidden_layers"] == layers_of_27b
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        return config | {"query_pre_attn_scalar": scalar}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        caps = gguf_cap(metadata, "attn_logit_softcapping", 50) | gguf_cap(metadata, "final_logit_softcapping", 30)
        return cls.gguf_scaled(metadata, layers_of_27b=46) | metadata.windows(period=2, default=4096) | caps

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        caps = {f"{which}_logit_softcapping": self.cap(which) for which in ("attn", "final")}
        return super().gguf_keys(model) | {
            name: float(cap) for name, cap in caps.items() if cap or self.gguf == "gemma2"
        }

    def model(self) -> Architecture:
        return replace(super().model(), embedding_scale=math.sqrt(self.width), soft_cap=self.cap("final"))

    def cap(self, which: str) -> float:
        name = f"{which}_logit_softcapping"
        return self.config.number(name, low=1e-6) if self.config.get(name) else 0.0

    def layer(self, name: str, index: int) -> Layer:
        return Layer(
            self.norm(f"{name}.input_layernorm"),
            self.mixer(name, index),
            self.norm(f"{name}.pre_feedforward_layernorm"),
            self.mlp(name, index),
            after_mixer=self.norm(f"{name}.post_attention_layernorm"),
            after_mlp=self.norm(f"{name}.post_feedforward_layernorm"),
        )

    def attention(self, name: str, index: int) -> Attention:
        scale = 1 / math.sqrt(self.config.number("query_pre_attn_scalar", low=1e-6))
        return replace(super().attention(name, index), scale=scale, soft_cap=self.cap("attn"))

    def window(self, index: int) -> int:
        return self.window_if(index, index % 2 == 0)


class Gemma3(Gemma2, model_type="gemma3_text", gguf="gemma3", multimodal="gemma3"):
    covers = "windows, two rotary bases, EmbeddingGemma"
    defaults = {
        **Gemma2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
        "rope_theta": 1e6,
    }
    implemented = {**LlamaLike.implemented, "attn_logit_softcapping": ()}
    head_norms = True

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config = cls.gguf_scaled(metadata, layers_of_27b=62) | metadata.windows(period=6)
        ropes = {FULL: config["rope_parameters"], SLIDING: gguf_local_rope(metadata)}
        return config | {"rope_parameters": ropes} | gguf_cap(metadata, "final_logit_softcapping")

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        return super().gguf_keys(model) | gguf_keys.local_rope(model)

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self._rotaries: dict[tuple[str, int], Rope] = {}

    def attention(self, name: str, index: int) -> Attention:
        attention = super().attention(name, index)
        if not self.config.flag("use_bidirectional_attention", default=False):
            return replace(attention, lookahead="picture")
        return replace(attention, lookahead="text", window=attention.window and attention.window // 2 + 1)

    def window(self, index: int) -> int:
        return self.window_if(index, bool((index + 1) % self.config.count("sliding_window_pattern", default=6)))

    def rotary(self, index: int) -> Rope:
        return self.rotary_for(SLIDING if self.window(index) else FULL, self.head_dim)

    def rotary_for(self, kind: str, head_dim: int) -> Rope:
        """Reads one kind of layer's RoPE. In older configs, `rope_theta` and `rope_scaling` are the full layers'."""
        if (kind, head_dim) not in self._rotaries:
            config, kinds = self.config, self.config.section("rope_parameters")
            others = [item for item in kinds.values.items() if item[0] not in (FULL, SLIDING)]
            if others and not (kinds.get(FULL) and kinds.get(SLIDING) and all(item in _NEUTRAL for item in others)):
                config.refuse("rope_parameters", f"an object with {FULL} and {SLIDING}")
            rope = kinds.section(kind)
            if kind == SLIDING:
                rope = rope.with_defaults({"rope_theta": config.number("rope_local_base_freq", default=1e4, low=1)})
            else:
                rope = config.section("rope_scaling").with_defaults(rope.values)
            rotary = read_rotary(config, head_dim, self.context_length, rope)
            self._rotaries[kind, head_dim] = rotary if kind == SLIDING else self.with_stored_divisors(rotary)
        return self._rotaries[kind, head_dim]


class EmbeddingGemma(Gemma3, gguf="gemma-embedding"):
    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        if "dense_2.weight" not in metadata.tensors:
            raise CheckpointError(
                f"{metadata.path} lacks EmbeddingGemma's dense layers, so its vectors would not be the model's. Get a "
                "newer file, or convert it with --sentence-transformers-dense-modules"
            )
        metadata.get("attention.causal")
        return super().gguf_config(metadata) | {"model_type": Gemma3.model_type, "use_bidirectional_attention": True}
