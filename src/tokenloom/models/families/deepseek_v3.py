"""DeepSeek-V3 and R1, which have GLM-4.5's experts, and multi-head latent attention."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Attention, Latent, Norm
from tokenloom.models.families.glm4_moe import Glm4Moe, gguf_experts
from tokenloom.models.positions import Rope
from tokenloom.models.rope_config import gguf_yarn_gain, read_rotary, rope_section, yarn_gain
from tokenloom.models.support import check_fields

_LATENT_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_LATENT_EPSILON = 1e-6  # as in transformers, whatever the config gives the other norms
# Files from before October 2025 do not say how experts are grouped. Of their models, only DeepSeek's own had groups.
_DEEPSEEK_V3 = {"embedding_length": 7168, "expert_count": 256, "expert_used_count": 8}


def _transposed(matrix: Matrix) -> Matrix:
    """Views a float matrix the other way round."""

    def read(first: int, count: int) -> dict[str, View]:
        data, row_stride, column_stride = matrix.read(0, matrix.shape[0])["floats"]
        return {"floats": View(data[first * column_stride * matrix.bits // 8 :], column_stride, row_stride)}

    return replace(matrix, shape=(matrix.shape[1], matrix.shape[0]), read=read)


def _gguf_rope(metadata: Metadata) -> ConfigFields:
    """The converter stores a tenth of `mscale_all_dim`, and no `mscale`. In published models the two are equal."""
    rope, strength = metadata.rope(), 10 * metadata.number("rope.scaling.yarn_log_multiplier", default=0)
    is_scaled = strength and rope["rope_type"] == "yarn"
    return gguf_yarn_gain(metadata, rope, 1) | {"mscale_all_dim": strength} if is_scaled else rope


class DeepSeekV3(Glm4Moe, model_type="deepseek_v3", gguf="deepseek2"):
    covers = "DeepSeek-V3 and R1: latent attention, grouped sigmoid routing"
    defaults = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }
    layer_names = {
        **Glm4Moe.layer_names,
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
        **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    }
    gguf_mlp_norm = "ffn_norm"
    gguf_shapes = dict.fromkeys(("attn_k_b", "attn_v_b"), lambda shape: (math.prod(shape[:-1]), shape[-1]))

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        """DeepSeek-V2 has the same architecture in GGUF. It routes by softmax, and has no bias for choosing experts."""
        if not any(name.endswith(".exp_probs_b.bias") for name in metadata.tensors):
            metadata.refuse("expert_gating_func", "sigmoid routing with a bias, as in DeepSeek-V3 and not V2")
        experts = gguf_experts(metadata)
        if metadata.get("expert_group_count") is None and _DEEPSEEK_V3.items() <= metadata.values.items():
            experts |= {"n_group": 8, "topk_group": 4}
        rotated, key_dim = metadata.count("rope.dimension_count"), metadata.count("attention.key_length")
        value_dim = metadata.count("attention.value_length")
        return experts | {
            "hidden_size": metadata.count("embedding_length"),
            "intermediate_size": metadata.size("feed_forward_length") or None,
            "num_hidden_layers": metadata.layers(),
            "num_attention_heads": metadata.count("attention.head_count"),
            "max_position_embeddings": metadata.count("context_length"),
            "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
            "q_lora_rank": metadata.size("attention.q_lora_rank") or None,
            "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": (metadata.size("attention.key_length_mla") or key_dim) - rotated,
            "v_head_dim": metadata.size("attention.value_length_mla") or value_dim,
            "attention_bias": "blk.0.attn_output.bias" in metadata.tensors,
            "rope_parameters": _gguf_rope(metadata),
        }

    @classmethod
    def gguf_split(cls, config: Config, layer: int, name: str, rows: int) -> Mapping[str, int]:
        return super().gguf_split(config, layer, name, rows) if name.startswith("ffn") else {}

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        rank, plain, rotated, values = map(self.config.count, _LATENT_SIZES)
        sizes = {"kv_lora_rank": rank, "q_lora_rank": self.config.count("q_lora_rank", default=0, low=0)}
        sizes |= {"key_length": rank + rotated, "value_length": rank}
        sizes |= {"key_length_mla": plain + rotated, "value_length_mla": values}
        keys = super().gguf_keys(model) | {f"attention.{name}": size for name, size in sizes.items()}
        return gguf_keys.with_log_multiplier({"expert_shared_count": 0} | keys, self.config, 0.1)

    def read_rotary(self) -> Rope:
        if (dim := self.config.count("qk_rope_head_dim")) % 2:
            self.config.refuse("qk_rope_head_dim", "even")
        return read_rotary(self.config, dim, self.context_length)

    def score_scale(self, rotary: Rope, key_dim: int) -> float:
        rope = rope_section(self.config)
        if not rotary.blended and rotary.factor != 1:  # transformers would scale the scores of other kinds too
            check_fields(rope, {"mscale_all_dim": (0,)})
        gain = yarn_gain(rotary.factor, rope.number("mscale_all_dim", default=0))
        return gain * gain / math.sqrt(key_dim)

    def latent_norm(self, name: str, width: int) -> Norm:
        return replace(self.norm(name, width), epsilon=_LATENT_EPSILON)

    def attention(self, name: str, index: int) -> Attention:
        config, rotary, bias = self.config, self._rotary, self.has_bias("q")
        rank, plain_dim, value_dim = map(config.count, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        latent, outputs = self.latent(name, rank, plain_dim, value_dim), self.heads * (plain_dim + rotary.dim)
        if config.get("q_lora_rank") is None:
            queries = self.linear(f"{name}.q_proj", outputs, self.width)
        else:
            inner = config.count("q_lora_rank")
            queries = self.linear(f"{name}.q_a_proj", inner, self.width, bias)
            latent = replace(
                latent,
                query_norm=self.latent_norm(f"{name}.q_a_layernorm", inner),
                queries=self.linear(f"{name}.q_b_proj", outputs, inner),
            )
        return Attention(
            (queries, self.linear(f"{name}.kv_a_proj_with_mqa", rank + rotary.dim, self.width, bias)),
            self.linear(f"{name}.o_proj", self.width, self.heads * value_dim, bias),
            self.heads,
            key_heads=1,
            head_dim=rank + rotary.dim,
            scale=self.score_scale(rotary, plain_dim + rotary.dim),
            rotary=rotary,
            key_norm=self.latent_norm(f"{name}.kv_a_layernorm", rank),
            latent=latent,
        )

    def latent(self, name: str, rank: int, key_dim: int, value_dim: int) -> Latent:
        """Reads each head's matrices. Newer GGUF files hold those of the keys apart, and already transposed."""
        paired = self.config.flag("rope_interleave", default=True)
        if self.weights.has_layer(f"{name}.k_b_proj"):
            if self.weights.has_layer(f"{name}.kv_b_proj"):  # some have both
                self.weights.ignore(rf"^{name}\.kv_b_proj\.")
            (keys,) = self.by_head(f"{name}.k_b_proj", key_dim, rank)
            (values,) = self.by_head(f"{name}.v_b_proj", rank, value_dim)
            return Latent(keys, values, paired)
        keys, values = self.by_head(f"{name}.kv_b_proj", rank, key_dim, value_dim)
        if keys[0].encoding.bits:
            return Latent(keys, values, paired, keys_transposed=True)
        return Latent(tuple(map(_transposed, keys)), values, paired)

    def by_head(self, name: str, inputs: int, *heights: int) -> list[tuple[Matrix, ...]]:
        """Cuts up a layer in which each head has a matrix of each height. Returns those of each height."""
        step = sum(heights)
        whole = self.linear(name, self.heads * step, inputs)
        del self.weights.layers[whole.weight]  # it is never used whole
        starts = (range(sum(heights[:i]), self.heads * step, step) for i in range(len(heights)))
        return [
            tuple(whole.weight.rows(range(start, start + height)) for start in own)
            for own, height in zip(starts, heights, strict=True)
        ]
