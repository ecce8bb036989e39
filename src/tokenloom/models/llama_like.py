"""The layout that most families share with Llama. They subclass it, and change what differs."""

import math
from collections.abc import Mapping
from functools import cached_property

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import FULL, SLIDING, ConfigFields, Metadata
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import gguf_keys, parts
from tokenloom.models.architecture import Architecture, Attention, Experts, Layer, Linear, Mixer, Mlp, MoeBlock, Norm
from tokenloom.models.experts import Stacks, read_experts
from tokenloom.models.family import Family
from tokenloom.models.positions import Rope
from tokenloom.models.rope_config import read_rotary
from tokenloom.models.support import NotNativeError

_ROOTS = ("model.language_model.", "language_model.model.", "model.text_model.", "backbone.", "model.")


class LlamaLike(Family):
    """RMS norms, RoPE and a gated MLP. Methods take the common `name` of some tensors, and their layer's `index`."""

    implemented = {**Family.implemented, "per_layer_config": ({},)}
    activation_field = "hidden_act"
    layer_kinds: tuple[str, ...] = (FULL, SLIDING)
    norm_offset = 0.0
    head_norms = False
    partial_rotary = False
    interleaved_experts = False
    embedding_name, final_norm_name = "embed_tokens", "norm"
    attention_output_name, head_norm_name = "o_proj", "norm"  # the second follows "q_" and "k_"
    tensor_names = {"token_embd": "embed_tokens", "output_norm": "norm"}
    layer_names = (
        {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
        | {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
        | {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
        | {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
        | {f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")}
        | {"ffn_gate_inp": "mlp.gate", "post_attention_norm": "post_attention_layernorm"}
    )

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config = metadata.sizes()
        if not cls.partial_rotary:
            metadata.require("rope.dimension_count", config["head_dim"], "the head size")
        return config | {
            "intermediate_size": metadata.size("feed_forward_length") or None,
            "num_key_value_heads": metadata.count("attention.head_count_kv", default=config["num_attention_heads"]),
            "attention_bias": "blk.0.attn_output.bias" in metadata.tensors,
            "rope_parameters": metadata.partial_rope(config["head_dim"]) if cls.partial_rotary else metadata.rope(),
        }

    @classmethod
    def gguf_split(cls, config: Config, layer: int, name: str, rows: int) -> Mapping[str, int]:
        if name == "attn_qkv":
            keys = config.count("num_key_value_heads") * config.count("head_dim")
            return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
        return {"ffn_gate_exps": rows // 2, "ffn_up_exps": rows - rows // 2} if name == "ffn_gate_up_exps" else {}

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        config = self.config
        self.width, self.heads = config.count("hidden_size"), config.count("num_attention_heads")
        self.depth = config.count("num_hidden_layers")
        self.key_heads = config.count("num_key_value_heads", default=self.heads)
        self.head_dim = config.count("head_dim", default=self.width // self.heads)
        self.context_length = config.count("max_position_embeddings", "max_sequence_length", default=2048)
        self.epsilon = config.number("rms_norm_eps", default=1e-6)
        self.activation = parts.activation(
            config, self.activation_field, self.defaults.get(self.activation_field, "silu")
        )
        self.root = weights.prefix(*_ROOTS)
        weights.ignore(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        head_dim = gguf_keys.widest_attention(model).head_dim
        keys = super().gguf_keys(model) | dict.fromkeys(("attention.key_length", "attention.value_length"), head_dim)
        return keys | gguf_keys.windows(model) | gguf_keys.experts(model) | gguf_keys.recurrences(model)

    def model(self) -> Architecture:
        embedding = self.weights.table(self.root + self.embedding_name, self.config.count("vocab_size"), self.width)
        head = "language_model.lm_head" if self.weights.has_layer("language_model.lm_head") else "lm_head"
        layers = tuple(self.layer(f"{self.root}layers.{i}", i) for i in range(self.depth))
        rotaries = [layer.mixer.rotary for layer in layers if isinstance(layer.mixer, Attention)]
        return Architecture(
            embedding=embedding,
            layers=layers,
            final_norm=self.norm(self.root + self.final_norm_name),
            head=parts.head(self.config, self.weights, embedding, tied_by_default=False, name=head),
            context_length=next((r.long_rope.original for r in rotaries if r and r.long_rope), self.context_length),
        )

    def layer(self, name: str, index: int) -> Layer:
        return Layer(
            self.norm(f"{name}.input_layernorm"),
            self.mixer(name, index),
            self.norm(f"{name}.post_attention_layernorm"),
            self.mlp(name, index),
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        offset = 0.0 if self.weights.conversions.norm_offset_added else self.norm_offset
        return Norm(self.weights.take(f"{name}.weight", width or self.width), self.epsilon, offset=offset)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False, unrounded: bool = False) -> Linear:
        return parts.linear(self.weights, name, outputs, inputs, bias, unrounded)

    def mixer(self, name: str, index: int) -> Mixer:
        return self.attention(f"{name}.self_attn", index)

    def attention(self, name: str, index: int) -> Attention:
        parts.divide(self.config, self.heads, self.key_heads, "the heads must share the key heads evenly")
        rotary, output = self.rotary(index), f"{name}.{self.attention_output_name}"
        return Attention(
            self.qkv(name),
            self.linear(output, self.width, self.heads * self.head_dim, self.has_bias("o")),
            self.heads,
            self.key_heads,
            self.head_dim,
            1 / math.sqrt(self.head_dim),
            rotary=rotary,
            window=self.window(index),
            query_norm=self.norm(f"{name}.q_{self.head_norm_name}", self.head_dim) if self.head_norms else None,
            key_norm=self.norm(f"{name}.k_{self.head_norm_name}", self.head_dim) if self.head_norms else None,
        )

    def qkv(self, name: str) -> tuple[Linear, ...]:
        return self.projections(name, self.head_dim, q=self.heads, k=self.key_heads, v=self.key_heads)

    def projections(self, name: str, head_dim: int, **heads: int) -> tuple[Linear, ...]:
        return tuple(
            self.linear(f"{name}.{letter}_proj", count * head_dim, self.width, self.has_bias(letter))
            for letter, count in heads.items()
        )

    def has_bias(self, letter: str) -> bool:
        return self.config.flag("attention_bias", default=False)

    def rotary(self, index: int) -> Rope | None:
        return self._rotary

    @cached_property
    def _rotary(self) -> Rope:
        return self.with_stored_divisors(self.read_rotary())

    def read_rotary(self) -> Rope:
        return read_rotary(self.config, self.head_dim, self.context_length, partial=self.partial_rotary)

    def with_stored_divisors(self, rotary: Rope) -> Rope:
        name = "rope_divisors.weight"
        return rotary.divided_by(self.weights.take(name, rotary.dim // 2)) if name in self.weights else rotary

    def window(self, index: int) -> int:
        return 0

    def kind(self, index: int, usual: str) -> str:
        """Returns the layer's entry in `layer_types`, or `usual` for an older config that has none."""
        if (kinds := self.config.get("layer_types")) is None:
            return usual
        if not isinstance(kinds, list) or len(kinds) != self.depth or not isinstance(kinds[index], str):
            self.config.refuse("layer_types", f"a list of {self.depth} names")
        if kinds[index] not in self.layer_kinds:
            raise NotNativeError(
                f"{self.config.path}: layer_types has {kinds[index][:80]!r}, which is not implemented natively for "
                "this family"
            )
        return str(kinds[index])

    @property
    def slides(self) -> bool:
        """Whether `use_sliding_window` turns the window on, in the families that have that switch."""
        return self.config.flag("use_sliding_window", default=False) and self.config.get("sliding_window") is not None

    def window_if(self, index: int, usually: bool) -> int:
        sliding = self.kind(index, SLIDING if usually else FULL) == SLIDING
        return self.config.count("sliding_window") if sliding else 0

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        bias = self.config.flag("mlp_bias", default=False)
        return self.gated_mlp(f"{name}.mlp", self.config.count("intermediate_size"), bias)

    def gated_mlp(self, name: str, inner: int, bias: bool = False) -> Mlp:
        return Mlp(
            gate=self.linear(f"{name}.gate_proj", inner, self.width, bias),
            up=self.linear(f"{name}.up_proj", inner, self.width, bias),
            down=self.linear(f"{name}.down_proj", self.width, inner, bias),
            activation=self.activation,
        )

    def experts(self, router: str, name: str, inner_field: str, chosen_field: str = "num_experts_per_tok") -> Experts:
        count = self.config.count("num_local_experts", "n_routed_experts", "num_experts")
        chosen = self.config.count(chosen_field)
        if chosen > count:
            self.config.refuse(chosen_field, f"at most the number of experts, {count}")
        scores = self.linear(router, count, self.width, bias=self.interleaved_experts, unrounded=True)
        inner = self.config.count(inner_field)
        mlps = read_experts(self.weights, name, count, self.width, inner, self.activation, self.stacks(name))
        return Experts(scores, mlps, chosen)

    def stacks(self, name: str) -> Stacks:
        return Stacks(f"{name}.gate_up_proj", f"{name}.down_proj", self.interleaved_experts, self.interleaved_experts)
