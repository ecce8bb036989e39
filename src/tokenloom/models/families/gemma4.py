"""Gemma 4."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import FULL, SLIDING, ConfigFields, Metadata
from tokenloom.checkpoint.weights import Conversions, Weights
from tokenloom.errors import CheckpointError
from tokenloom.models import architecture, gguf_keys, parts
from tokenloom.models.architecture import Architecture, Attention, Layer, Mlp, MoeBlock, Norm
from tokenloom.models.families.gemma import Gemma3, gguf_cap, gguf_local_rope
from tokenloom.models.support import check_fields, not_native

_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}


def _gguf_full_rope(metadata: Metadata) -> ConfigFields:
    """Reads the full layers' RoPE, in which the converter stops the later frequencies by dividing them by 1e30."""
    divisors = metadata.floats("rope_freqs.weight")
    rotated = divisors.count(1)
    if not rotated or not all(divisor >= 1e29 for divisor in divisors[rotated:]):
        raise CheckpointError(f"{metadata.path}: 'rope_freqs.weight' must be ones and then 1e30s, as in Gemma 4")
    base, fraction = metadata.number("rope.freq_base", low=1), min((rotated + 0.25) / len(divisors), 1)
    return {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": fraction}


def _gguf_heads(metadata: Metadata, full_dim: int, kinds: list[str]) -> ConfigFields:
    local_dim = metadata.count("attention.key_length_swa")
    metadata.require("rope.dimension_count", full_dim, "the head size")
    for name in ("attention.value_length_swa", "rope.dimension_count_swa"):
        metadata.require(name, local_dim, "the head size")
    counts = set(zip(kinds, metadata.per_layer("attention.head_count_kv"), strict=True))
    if len(key_heads := dict(counts)) < len(counts):
        metadata.refuse("attention.head_count_kv", "the same in layers of the same kind")
    first_full = f"blk.{kinds.index(FULL) if FULL in kinds else 0}"
    return {
        "head_dim": local_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": key_heads.get(SLIDING) or key_heads.get(FULL),
        "num_global_key_value_heads": key_heads.get(FULL),
        "attention_k_eq_v": all(f"{first_full}.attn_{part}.weight" not in metadata.tensors for part in ("v", "qkv")),
    }


def _gguf_mlps(metadata: Metadata) -> ConfigFields:
    inner, count = metadata.per_layer("feed_forward_length"), metadata.size("expert_count")
    config = {"intermediate_size": inner[0], "use_double_wide_mlp": inner[-1] == 2 * inner[0]}
    if not count:
        return config
    chosen, width = metadata.count("expert_used_count"), metadata.count("expert_feed_forward_length")
    experts = {"num_experts": count, "top_k_experts": chosen, "moe_intermediate_size": width}
    return config | experts | {"enable_moe_block": True}


class Gemma4(Gemma3, model_type="gemma4_text", gguf="gemma4", multimodal="gemma4"):
    covers = "per-layer embeddings, shared caches, keys as values, two head sizes, experts"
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
    drafting_heads = True
    norm_offset = 0.0
    tensor_names = {**Gemma3.tensor_names, "per_layer_token_embd": "embed_tokens_per_layer"} | {
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
    }
    layer_names = (
        {**Gemma3.layer_names, "layer_output_scale.weight": "layer_scalar"}
        | {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"}
        | {"ffn_gate_inp": "router.proj", "pre_ffw_norm_2": "pre_feedforward_layernorm_2"}
        | {"ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"}
        | {f"post_ffw_norm_{i}": f"post_feedforward_layernorm_{i}" for i in (1, 2)}
        | {f"ffn_{name}_exps": f"experts.{{}}.{name}_proj" for name in ("gate", "up", "down")}
    )
    gguf_conversions = Conversions()

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config = metadata.sizes() | metadata.windows(period=6)
        table = metadata.tensors.get("per_layer_token_embd.weight")
        return config | {
            "num_kv_shared_layers": metadata.size("attention.shared_kv_layers"),
            "hidden_size_per_layer_input": metadata.size("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": table.shape[0] if table else None,
            # GGUF does not store this. The published models have it unless they have per-layer embeddings.
            "use_bidirectional_attention": None if table else "vision",
            "rope_parameters": {FULL: _gguf_full_rope(metadata), SLIDING: gguf_local_rope(metadata)},
            **_gguf_heads(metadata, config["head_dim"], config["layer_types"]),
            **_gguf_mlps(metadata),
            **gguf_cap(metadata, "final_logit_softcapping"),
        }

    @classmethod
    def gguf_split(cls, config: Config, layer: int, name: str, rows: int) -> Mapping[str, int]:
        if name == "attn_qkv" and config.get("layer_types")[layer : layer + 1] == [FULL]:
            keys = config.count("num_global_key_value_heads") * config.count("global_head_dim")
            return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
        return super().gguf_split(config, layer, name, rows)

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        dense = (layer.mlps[-1] for layer in model.layers)
        local = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
        return {
            **super().gguf_keys(model),
            **gguf_keys.sliding_layers(model),
            **dict.fromkeys(local, max(model.attentions, key=lambda each: each.window).head_dim),
            "attention.head_count_kv": gguf_keys.one_or_each(each.key_heads for each in model.attentions),
            "attention.shared_kv_layers": self.depth - self.first_shared,
            "embedding_length_per_layer_input": self.own_width,
            "feed_forward_length": gguf_keys.one_or_each(mlp.down.weight.shape[1] for mlp in dense),
        }

    def gguf_architecture(self, model: Architecture) -> str:
        return Gemma4.gguf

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

    def layer_embedding(self, vocab_size: int) -> architecture.LayerEmbedding:
        rows, width = self.config.count("vocab_size_per_layer_input"), self.depth * self.own_width
        if rows < vocab_size:
            not_native(self.config, "vocab_size_per_layer_input")
        return architecture.LayerEmbedding(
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
        return replace(layer, own_input=architecture.LayerInput(index, gate, self.activation, output, norm))

    def window(self, index: int) -> int:
        return 0 if index == self.depth - 1 else super().window(index)

    def head_shape(self, index: int, values_are_keys: bool) -> tuple[int, int]:
        """Returns a layer's number of KV heads, and their size."""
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
            lookahead="picture" if window and self.config.get("use_bidirectional_attention") else None,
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

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        doubled = self.config.flag("use_double_wide_mlp", default=False) and index >= self.first_shared
        dense = self.gated_mlp(f"{name}.mlp", self.config.count("intermediate_size") * (2 if doubled else 1))
        if not self.config.flag("enable_moe_block", default=False):
            return dense
        router_scale = self.weights.take(f"{name}.router.scale", self.width)
        experts = self.experts(f"{name}.router.proj", f"{name}.experts", "moe_intermediate_size", "top_k_experts")
        return MoeBlock(
            replace(experts, scales=self.weights.take(f"{name}.router.per_expert_scale", len(experts.mlps))),
            shared=dense,
            router_norm=Norm(router_scale, self.epsilon, gain=1 / math.sqrt(self.width)),
            experts_norm=self.norm(f"{name}.pre_feedforward_layernorm_2"),
            after_experts=self.norm(f"{name}.post_feedforward_layernorm_2"),
            after_shared=self.norm(f"{name}.post_feedforward_layernorm_1"),
        )


class Gemma4Unified(Gemma4, model_type="gemma4_unified_text", multimodal="gemma4_unified"):
    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
