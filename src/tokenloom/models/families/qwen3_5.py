"""Qwen3.5, in which most layers are Gated DeltaNets."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import FULL, ConfigFields, Metadata
from tokenloom.checkpoint.weights import Conversions
from tokenloom.models import gguf_keys, parts
from tokenloom.models.architecture import Architecture, Attention, Linear, Mixer, Mlp, MoeBlock
from tokenloom.models.draft_head import DraftHead
from tokenloom.models.families.qwen import WithPictures, gguf_experts
from tokenloom.models.llama_like import LlamaLike
from tokenloom.models.recurrent import DeltaNet

_LINEAR = "linear_attention"


class Qwen35(WithPictures, model_type="qwen3_5_text", gguf="qwen35", multimodal="qwen3_5"):
    covers = "Gated DeltaNet layers, gated attention"
    multimodal_ties_head = False
    drafting_heads = True
    usual_sections = (11, 11, 10)
    defaults = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    implemented = {
        **LlamaLike.implemented,
        "hidden_act": ("silu", "swish"),
        "output_gate_type": ("silu", "swish"),
        "attn_output_gate": (True,),
    }
    layer_kinds: tuple[str, ...] = (FULL, _LINEAR)
    norm_offset = 1.0
    head_norms = True
    partial_rotary = True
    layer_names = {
        **LlamaLike.layer_names,
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    }
    draft_names = {
        "nextn.eh_proj.weight": "mtp.fc.weight",
        "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
        "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
        "nextn.shared_head_norm.weight": "mtp.norm.weight",
    }
    gguf_mlp_norm = "post_attention_norm"
    gguf_shapes = {
        "ssm_conv1d": lambda shape: (shape[0], 1, math.prod(shape[1:])),
        "ffn_gate_inp_shexp": lambda shape: (1, math.prod(shape)),
    }
    gguf_conversions = Conversions(norm_offset_added=True, decay_exponentiated=True, value_heads_tiled=True)

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        recurrent = metadata.per_layer("attention.recurrent_layers", 0)
        if metadata.get("attention.recurrent_layers") is None:
            period = metadata.count("full_attention_interval", default=4)
            recurrent = [(i + 1) % period for i in range(len(recurrent))]
        value_heads = metadata.count("ssm.time_step_rank")
        return super().gguf_config(metadata) | {
            "layer_types": [_LINEAR if each else FULL for each in recurrent],
            "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
            "linear_num_key_heads": metadata.count("ssm.group_count"),
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": metadata.count("ssm.state_size"),
            "linear_value_head_dim": metadata.count("ssm.inner_size") // value_heads,
        }

    @classmethod
    def gguf_split(cls, config: Config, layer: int, name: str, rows: int) -> Mapping[str, int]:
        if name == "attn_qkv_gate":
            gates = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
            return {"attn_qkv": rows - gates, "attn_gate": gates}
        if name == "ssm_beta_alpha":
            return {"ssm_beta": rows // 2, "ssm_alpha": rows - rows // 2}
        if name == "attn_qkv" and (config.get("layer_types") or [])[layer : layer + 1] == [_LINEAR]:
            return {}  # a DeltaNet's stays whole
        return super().gguf_split(config, layer, name, rows)

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        recurrent = [isinstance(layer.mixer, DeltaNet) for layer in model.layers]
        period = {"full_attention_interval": recurrent.index(False) + 1}
        return super().gguf_keys(model) | period | {"attention.recurrent_layers": recurrent}

    def model(self) -> Architecture:
        self.weights.ignore(r"^(model\.)?mtp\.")  # `draft_head` reads these
        return super().model()

    def draft_head(self, model: Architecture) -> DraftHead | None:
        """The multi-token prediction layer, which is like a layer of full attention. Of several, the first serves."""
        root, kinds = self.weights.prefix("model.mtp.", "mtp."), [type(layer.mixer) for layer in model.layers]
        if not root or {*kinds} != {Attention, DeltaNet}:  # it keeps a hidden state beside the recurrent ones
            return None
        assert model.final_norm
        return DraftHead(
            projection=self.linear(f"{root}fc", self.width, 2 * self.width),
            layers=(self.layer(f"{root}layers.0", kinds.index(Attention)),),
            final_norm=self.norm(f"{root}norm") if f"{root}norm.weight" in self.weights else model.final_norm,
            embedding_norm=self.norm(f"{root}pre_fc_norm_embedding"),
            hidden_norm=self.norm(f"{root}pre_fc_norm_hidden"),
        )

    def mixer(self, name: str, index: int) -> Mixer:
        usual = _LINEAR if (index + 1) % self.config.count("full_attention_interval", default=4) else FULL
        if self.kind(index, usual) == _LINEAR:
            return self.delta(f"{name}.linear_attn")
        return replace(self.attention(f"{name}.self_attn", index), gated=True)

    def qkv(self, name: str) -> tuple[Linear, ...]:
        return self.projections(name, self.head_dim, q=2 * self.heads, k=self.key_heads, v=self.key_heads)

    def delta_inputs(self, name: str, channels: int, values: int, heads: int) -> tuple[Linear, ...]:
        return (
            self.linear(f"{name}.in_proj_qkv", channels, self.width),
            self.linear(f"{name}.in_proj_z", values, self.width),
            self.linear(f"{name}.in_proj_b", heads, self.width, unrounded=True),
            self.linear(f"{name}.in_proj_a", heads, self.width, unrounded=True),
        )

    def delta(self, name: str) -> DeltaNet:
        config, weights = self.config, self.weights
        key_heads, value_heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
        key_dim, value_dim = config.count("linear_key_head_dim"), config.count("linear_value_head_dim")
        parts.divide(config, value_heads, key_heads, "the linear value heads must share the key heads evenly")
        values = value_heads * value_dim
        channels = 2 * key_heads * key_dim + values
        return DeltaNet(
            inputs=self.delta_inputs(name, channels, values, value_heads),
            output=self.linear(f"{name}.out_proj", self.width, values),
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            convolution=weights.take(f"{name}.conv1d.weight", channels, 1, config.count("linear_conv_kernel_dim")),
            rates=weights.take(f"{name}.A_log", value_heads),
            decay_bias=weights.take(f"{name}.dt_bias", value_heads),
            norm=replace(self.norm(f"{name}.norm", value_dim), offset=0.0),
            log_rates=not weights.conversions.decay_exponentiated,
            tiled=weights.conversions.value_heads_tiled,
        )


class Qwen35Moe(Qwen35, model_type="qwen3_5_moe_text", gguf="qwen35moe", multimodal="qwen3_5_moe"):
    covers = "the same, with experts and a shared one"
    defaults = {**Qwen35.defaults, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    implemented = {**Qwen35.implemented, "norm_topk_prob": (True,), "mlp_only_layers": ([],)}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        shared = metadata.count("expert_shared_feed_forward_length", "feed_forward_length")
        return super().gguf_config(metadata) | gguf_experts(metadata) | {"shared_expert_intermediate_size": shared}

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        inner = self.config.count("shared_expert_intermediate_size", default=512)
        experts = self.experts(f"{name}.mlp.gate", f"{name}.mlp.experts", "moe_intermediate_size")
        return MoeBlock(
            replace(experts, normalised=self.config.flag("norm_topk_prob", default=True)),
            shared=self.gated_mlp(f"{name}.mlp.shared_expert", inner),
            shared_gate=self.linear(f"{name}.mlp.shared_expert_gate", 1, self.width, unrounded=True),
        )
