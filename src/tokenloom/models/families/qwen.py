"""Qwen2 and 2.5, Qwen3 with and without experts, and the text part of Qwen3-VL."""

from collections.abc import Sequence
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Dense, Mlp, MoeBlock, Pooler
from tokenloom.models.experts import Stacks
from tokenloom.models.llama_like import LlamaLike
from tokenloom.models.positions import Rope
from tokenloom.models.rope_config import rope_section


class Qwen2(LlamaLike, model_type="qwen2", gguf="qwen2"):
    covers = "Qwen2 and 2.5: windows"
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096}

    def has_bias(self, letter: str) -> bool:
        return letter != "o"

    def window(self, index: int) -> int:
        return self.window_if(index, self.slides and index >= self.config.count("max_window_layers", default=28, low=0))


class Qwen3(Qwen2, model_type="qwen3", gguf="qwen3"):
    covers = "query and key norms, Qwen3-Embedding and Qwen3-Reranker"
    defaults = {**Qwen2.defaults, "head_dim": 128}
    head_norms = True
    has_bias = LlamaLike.has_bias
    tensor_names = {**Qwen2.tensor_names, "cls.output.weight": "score.weight"}

    def model(self) -> Architecture:
        """A converted Qwen3-Reranker keeps the head's rows for "yes" and "no", or else their difference."""
        model = super().model()
        if not (score := self.weights.stored().get("score.weight")):
            return model
        last = Dense(self.linear("score", min(score.shape[0], 2), self.width, unrounded=True))
        return replace(model, head=None, pooler=Pooler(("lasttoken",), (last,)))


def gguf_experts(metadata: Metadata) -> ConfigFields:
    inner = metadata.size("expert_feed_forward_length")
    return metadata.experts() | {
        "moe_intermediate_size": inner or metadata.count("feed_forward_length") // metadata.count("expert_used_count"),
        "norm_topk_prob": metadata.flag("expert_weights_norm", default=True),
    }


def is_dense(config: Config, index: int) -> bool:
    """Whether a layer of a model with experts has none."""
    listed = config.numbers("mlp_only_layers") if config.get("mlp_only_layers") else ()
    return index in listed or bool((index + 1) % config.count("decoder_sparse_step", default=1))


class Qwen3Moe(Qwen3, model_type="qwen3_moe", gguf="qwen3moe"):
    covers = "experts"
    defaults = {**Qwen2.defaults, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        return super().gguf_config(metadata) | gguf_experts(metadata)

    def window(self, index: int) -> int:
        return self.config.count("sliding_window") if self.slides else 0

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        if is_dense(self.config, index):
            return super().mlp(name, index)
        experts = self.experts(f"{name}.mlp.gate", f"{name}.mlp.experts", "moe_intermediate_size")
        return MoeBlock(replace(experts, normalised=self.config.flag("norm_topk_prob", default=False)))


class WithPictures(LlamaLike):
    """M-RoPE, which is plain RoPE until a prompt has a picture."""

    usual_sections = (24, 20, 20)

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config, sections = super().gguf_config(metadata), metadata.get("rope.dimension_sections")
        return config | {"rope_parameters": config["rope_parameters"] | {"mrope_section": sections}}

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        sections = [int(each) for each in self._sections]
        return super().gguf_keys(model) | {"rope.dimension_sections": [*sections, 0, 0, 0][:4]}

    @property
    def _sections(self) -> Sequence[float]:
        rope = rope_section(self.config)
        return rope.numbers("mrope_section") if rope.get("mrope_section") else self.usual_sections

    def read_rotary(self) -> Rope:
        return super().read_rotary().with_sections((*self._sections, 0, 0))


class Qwen3Vl(WithPictures, Qwen3, model_type="qwen3_vl_text", gguf="qwen3vl", multimodal="qwen3_vl"):
    multimodal_ties_head = False
    defaults = {"max_position_embeddings": 128000, "head_dim": 128, "num_key_value_heads": 32, "rope_theta": 5e5}
    window = LlamaLike.window


class Qwen3VlMoe(WithPictures, Qwen3Moe, model_type="qwen3_vl_moe_text", gguf="qwen3vlmoe", multimodal="qwen3_vl_moe"):
    multimodal_ties_head = False
    defaults = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 16,
        "rope_theta": 5e5,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": True,
    }
    implemented = {**Qwen3Moe.implemented, "norm_topk_prob": (True,)}
    window = LlamaLike.window

    def stacks(self, name: str) -> Stacks:
        """Published stacks are transposed, and others may not be. One of the two can be square."""
        stacks, inner = super().stacks(name), self.config.count("moe_intermediate_size")
        stack, outputs = (stacks.gate_up, 2 * inner) if inner == self.width else (stacks.down, self.width)
        transposed = stack in self.weights and self.weights.stored()[stack].shape[2:] == (outputs,)
        return stacks._replace(transposed=transposed)
