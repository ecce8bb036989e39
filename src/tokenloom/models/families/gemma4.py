"""Gemma 4."""

import math
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import experts, parts
from tokenloom.models.architecture import (
    Architecture,
    Attention,
    Experts,
    Layer,
    LayerEmbedding,
    LayerInput,
    Mixture,
    Mlp,
    Norm,
)
from tokenloom.models.families.gemma import Gemma3
from tokenloom.models.families.llama import FULL, SLIDING
from tokenloom.models.support import check_fields, not_native

_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


class Gemma4(Gemma3):
    defaults = {
        **Gemma3.defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "rope_parameters": {FULL: _PROPORTIONAL},
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
    }
    implemented = {"is_causal": (True,), "use_bidirectional_attention": ("vision",), "attn_logit_softcapping": ()}
    norm_offset = 0.0

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.own_width = self.config.count("hidden_size_per_layer_input", default=0, low=0)
        self.first_shared = self.depth - config.count("num_kv_shared_layers", default=0, low=0)
        self.sources: dict[str, Attention] = {}  # the last layer of each kind that has a cache

    def model(self) -> Architecture:
        model = super().model()
        if shared := "|".join(str(index) for index in range(self.first_shared, self.depth)):
            self.weights.ignore(rf"layers\.({shared})\.self_attn\.[kv]_(proj|norm)\.")  # stored, and never used
        return replace(model, layer_embedding=self.layer_embedding(model.vocab_size)) if self.own_width else model

    def layer_embedding(self, vocab_size: int) -> LayerEmbedding:
        rows, width = self.config.count("vocab_size_per_layer_input"), self.depth * self.own_width
        if rows < vocab_size:
            not_native(self.config, "vocab_size_per_layer_input")
        return LayerEmbedding(
            self.weights.table(f"{self.root}embed_tokens_per_layer", rows, width),
            self.linear(f"{self.root}per_layer_model_projection", width, self.width),
            self.norm(f"{self.root}per_layer_projection_norm", self.own_width),
            self.own_width,
        )

    def layer(self, name: str, index: int) -> Layer:
        layer = replace(super().layer(name, index), scale=self.weights.take(f"{name}.layer_scalar", 1).floats()[0])
        if not self.own_width:
            return layer
        gate = self.linear(f"{name}.per_layer_input_gate", self.own_width, self.width)
        output = self.linear(f"{name}.per_layer_projection", self.width, self.own_width)
        norm = self.norm(f"{name}.post_per_layer_input_norm")
        return replace(layer, own_input=LayerInput(index, gate, self.activation, output, norm))

    def window(self, index: int) -> int:
        return 0 if index == self.depth - 1 else super().window(index)

    def head_shape(self, index: int, values_are_keys: bool) -> tuple[int, int]:
        """The number of key heads, and their size."""
        config = self.config
        if "per_layer_config" in config.values:
            layers = config.section("per_layer_config")
            own = layers.section(*(f"{index:0{digits}}" for digits in range(1, 5)))
            check_fields(own, dict.fromkeys(own.values.keys() - {"head_dim", "num_key_value_heads"}, ()))
            key_heads = own.count("num_key_value_heads", default=self.key_heads)
            return key_heads, own.count("head_dim", default=self.head_dim)
        if self.window(index):
            return self.key_heads, self.head_dim
        key_heads = config.count("num_global_key_value_heads", default=self.key_heads)
        return key_heads if values_are_keys else self.key_heads, config.count("global_head_dim", default=512)

    def attention(self, name: str, index: int) -> Attention:
        kind = SLIDING if (window := self.window(index)) else FULL
        values_are_keys = kind == FULL and self.config.flag("attention_k_eq_v", default=False)
        key_heads, head_dim = self.head_shape(index, values_are_keys)
        parts.divide(self.config, self.heads, key_heads, "the heads must share the key heads evenly")
        queries = Attention(
            self.projections(name, head_dim, q=self.heads),
            self.linear(f"{name}.o_proj", self.width, self.heads * head_dim, self.has_bias("o")),
            self.heads,
            key_heads,
            head_dim,
            scale=1.0,
            rotary=self.rotary_for(kind, head_dim),
            window=window,
            query_norm=self.norm(f"{name}.q_norm", head_dim),
        )
        if index >= self.first_shared:
            source = self.sources.get(kind)
            if not source or (source.key_heads, source.head_dim) != (key_heads, head_dim):
                self.config.refuse("num_kv_shared_layers", "few enough to leave each kind of layer one with a cache")
            return replace(queries, source=source)
        cached = dict.fromkeys("k" if values_are_keys else "kv", key_heads)
        self.sources[kind] = replace(
            queries,
            qkv=queries.qkv + self.projections(name, head_dim, **cached),
            key_norm=self.norm(f"{name}.k_norm", head_dim),
            value_norm=Norm(None, self.epsilon),
            values_are_keys=values_are_keys,
        )
        return self.sources[kind]

    def mlp(self, name: str, index: int) -> Mlp | Mixture:
        doubled = self.config.flag("use_double_wide_mlp", default=False) and index >= self.first_shared
        dense = self.gated_mlp(f"{name}.mlp", self.config.count("intermediate_size") * (2 if doubled else 1))
        if not self.config.flag("enable_moe_block", default=False):
            return dense
        router_scale = self.weights.take(f"{name}.router.scale", self.width)
        return Mixture(
            self.routed(name),
            shared=dense,
            router_norm=Norm(router_scale, self.epsilon, gain=1 / math.sqrt(self.width)),
            experts_norm=self.norm(f"{name}.pre_feedforward_layernorm_2"),
            after_experts=self.norm(f"{name}.post_feedforward_layernorm_2"),
            after_shared=self.norm(f"{name}.post_feedforward_layernorm_1"),
        )

    def routed(self, name: str) -> Experts:
        count, chosen = experts.counts(self.config, "top_k_experts")
        router = parts.unrounded(self.weights, f"{name}.router.proj", count, self.width)
        inner = self.config.count("moe_intermediate_size")
        mlps = experts.Stored(self.weights, f"{name}.experts", count, self.width, inner).mlps(self.activation)
        return Experts(router, mlps, chosen, scales=self.weights.take(f"{name}.router.per_expert_scale", count))


class Gemma4Unified(Gemma4):
    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
