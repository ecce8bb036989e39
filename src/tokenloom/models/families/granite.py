"""Granite, with and without experts."""

from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.packings import has_stack
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Attention, Linear, Mlp, MoeBlock
from tokenloom.models.experts import Stacks
from tokenloom.models.families.llama import Llama
from tokenloom.models.llama_like import LlamaLike
from tokenloom.models.positions import Rope

_SSM_SIZES = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


class Granite(LlamaLike, model_type="granite", gguf="granite"):
    """Llama with four multipliers.

    Rather than multiply what each sublayer adds, it holds the residual stream divided by `residual_multiplier`. Only
    norms read the stream, and they give the same results once their `epsilon` is divided by its square.
    """

    covers = "multipliers of embeddings, scores, residuals and logits"
    tensor_names, gguf_row_orders = Llama.tensor_names, Llama.gguf_row_orders

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        """A Granite 4 that has no Mamba layer keeps the hybrid's keys, and a count of key heads for each layer."""
        for size in _SSM_SIZES:
            metadata.get(f"ssm.{size}")
        config = metadata.sizes()
        metadata.require("rope.dimension_count", config["head_dim"], "the head size")
        key_heads = {*metadata.per_layer("attention.head_count_kv", config["num_attention_heads"])} - {0}
        if len(key_heads) != 1:
            metadata.refuse("attention.head_count_kv", "the same in every layer that attends")
        rotates = metadata.flag("rope.scaling.finetuned", default=True)
        return config | {
            "intermediate_size": metadata.count("feed_forward_length"),
            "num_key_value_heads": key_heads.pop(),
            "attention_bias": any(name.endswith("attn_output.bias") for name in metadata.tensors),
            "mlp_bias": "blk.0.ffn_up.bias" in metadata.tensors,
            "rope_parameters": metadata.rope() if rotates or metadata.get("rope.freq_base") else None,
            "position_embedding_type": "rope" if rotates else "nope",
            "attention_multiplier": metadata.number("attention.scale", low=1e-9),
            "logits_scaling": metadata.number("logit_scale"),
            "embedding_multiplier": metadata.number("embedding_scale", default=1) or 1,
            "residual_multiplier": metadata.number("residual_scale", default=1) or 1,
        }

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.residual_multiplier = self.multiplier("residual_multiplier")
        self.epsilon /= self.residual_multiplier**2

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        names = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
        names |= {"embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier"}
        return {
            **super().gguf_keys(model),
            **{key: float(self.multiplier(name)) for key, name in names.items()},
            "attention.layer_norm_rms_epsilon": self.epsilon * self.residual_multiplier**2,
            "rope.scaling.finetuned": any(each.rotary for each in model.attentions),
        }

    def multiplier(self, name: str) -> float:
        return self.config.number(name, default=1, low=1e-6, high=1e6)

    def model(self) -> Architecture:
        model = super().model()
        return replace(
            model,
            embedding_scale=self.multiplier("embedding_multiplier") / self.residual_multiplier,
            final_norm=model.final_norm and replace(model.final_norm, gain=1 / self.multiplier("logits_scaling")),
            hidden_scales=(self.residual_multiplier, self.multiplier("logits_scaling")),
        )

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), scale=self.multiplier("attention_multiplier"))

    def rotary(self, index: int) -> Rope | None:
        return None if self.config.get("position_embedding_type") == "nope" else super().rotary(index)


class GraniteMoe(Granite, model_type="granitemoe", gguf="granitemoe"):
    """Its tensors have their published names, or those that Transformers 5 gives them in memory."""

    covers = "the same, with experts and perhaps a shared one"
    defaults = {"num_experts": 8, "num_experts_per_tok": 2}
    layer_names = {
        **Granite.layer_names,
        "ffn_gate_inp": "block_sparse_moe.router",
        **{f"ffn_{name}_exps": f"block_sparse_moe.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")},
        **{f"ffn_{name}_shexp": f"shared_mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    gguf_spellings = {r"router\.layer": "router", "output_linear": "down_proj"}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        shared = metadata.size("expert_shared_feed_forward_length")
        return super().gguf_config(metadata) | metadata.experts() | {"shared_intermediate_size": shared}

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        router = f"{name}.block_sparse_moe.router"
        router += ".layer" if self.weights.has_layer(f"{router}.layer") else ""
        experts = self.experts(router, f"{name}.block_sparse_moe.experts", "intermediate_size")
        inner = self.config.count("shared_intermediate_size", default=0, low=0)
        return MoeBlock(experts, self.shared_mlp(f"{name}.shared_mlp", inner) if inner else None)

    def stacks(self, name: str) -> Stacks:
        block = name.removesuffix(".experts")
        published = Stacks(f"{block}.input_linear.weight", f"{block}.output_linear.weight")
        return published if has_stack(self.weights, published.gate_up) else super().stacks(name)

    def shared_mlp(self, name: str, inner: int) -> Mlp:
        if not self.weights.has_layer(f"{name}.input_linear"):
            return self.gated_mlp(name, inner)  # GGUF has its halves apart
        gate, up = self.weights.halves(f"{name}.input_linear", inner, self.width)
        self.weights.bias(f"{name}.input_linear", 2 * inner, expected=False)
        return Mlp(Linear(up), self.linear(f"{name}.output_linear", self.width, inner), self.activation, Linear(gate))


class GraniteMoeShared(GraniteMoe, model_type="granitemoeshared", gguf="granitemoe"):
    pass
