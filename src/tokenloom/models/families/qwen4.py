"""Qwen4 without experts: Qwen3.5 with several residual streams, and sparse attention."""

from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.weights import Weights
from tokenloom.models.architecture import Architecture, Attention, HyperConnection, Indexer, Layer, Linear, Norm
from tokenloom.models.families.qwen3_5 import Qwen35
from tokenloom.models.recurrent import DeltaNet
from tokenloom.models.support import check_fields


class Qwen4(Qwen35, model_type="qwen4_text", multimodal="qwen4"):
    covers = "hyper-connections, sparse attention"
    drafting_heads = False
    defaults = {
        **Qwen35.defaults,
        "partial_rotary_factor": 1.0,
        "num_key_value_heads": 2,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 16,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }
    implemented = {
        **Qwen35.implemented,
        "output_gate_type": ("silu", "swish", "sigmoid"),
        "indexer_kv_heads": (1,),
        "ple_layer_ids": ([],),
    }
    layer_kinds = (*Qwen35.layer_kinds, "indexed_attention", "qwen_sparse_attention")
    final_norm_name = "hyper_connection_mixer.hc_norm"

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.streams = self.config.count("hc_count")

    def model(self) -> Architecture:
        return replace(super().model(), merge=self.connection(f"{self.root}hyper_connection_mixer", writes=False))

    def norm(self, name: str, width: int | None = None) -> Norm:
        """Norms of the whole width are of every stream."""
        if width:
            return super().norm(name, width)
        return replace(super().norm(name, self.streams * self.width), groups=self.streams)

    def connection(self, name: str, writes: bool = True) -> HyperConnection:
        width, rank = self.streams * self.width, self.config.count("hc_lowrank")
        return HyperConnection(
            self.streams,
            self.linear(f"{name}.input_mix_weight_down", rank, width),
            self.linear(f"{name}.input_mix_weight_up", width, rank),
            self.linear(f"{name}.block_inject_weight", self.streams, width, unrounded=True) if writes else None,
        )

    def layer(self, name: str, index: int) -> Layer:
        first, second = f"{name}.attn_hyper_connection", f"{name}.mlp_hyper_connection"
        return Layer(
            self.norm(f"{first}.hc_norm"),
            self.mixer(name, index),
            self.norm(f"{second}.hc_norm"),
            self.mlp(name, index),
            mixer_connection=self.connection(first),
            mlp_connection=self.connection(second),
        )

    def delta(self, name: str) -> DeltaNet:
        return replace(super().delta(name), sigmoid_gates=self.config.get("output_gate_type") == "sigmoid")

    def attention(self, name: str, index: int) -> Attention:
        config, attention, name = self.config, super().attention(name, index), f"{name}.indexer"
        heads, dim, budget = (config.count(f"indexer_{each}") for each in ("n_heads", "head_dim", "budget"))
        ratio = config.count("indexer_compress_ratio")
        check_fields(config, {"indexer_compress_ratio": (2, 4, 8, 16)})  # a run lies within a page
        if budget % ratio:
            config.refuse("indexer_budget", f"a multiple of indexer_compress_ratio, {ratio}")
        if attention.rotary and dim < attention.rotary.dim:
            config.refuse("indexer_head_dim", f"at least the rotated part of a head, {attention.rotary.dim}")
        norms = self.norm(f"{name}.q_layernorm", dim), self.norm(f"{name}.k_layernorm", dim)
        qkv = (*attention.qkv, *self.index_projections(name, heads * dim, dim))
        return replace(attention, qkv=qkv, indexer=Indexer(heads, dim, budget, ratio, *norms))

    def index_projections(self, name: str, queries: int, key: int) -> tuple[Linear, ...]:
        return (self.linear(f"{name}.index_qk_proj", queries + key, self.width, unrounded=True),)
