"""LFM2, with and without experts, and LFM3. Most of their layers are gated short convolutions."""

from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import FULL, SLIDING, ConfigFields, Metadata
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Attention, Layer, Mixer, Mlp, MoeBlock
from tokenloom.models.experts import gguf_sigmoid_routing, routed_by_sigmoid
from tokenloom.models.hybrids import filters_shape, has_tensor, shared_size
from tokenloom.models.llama_like import LlamaLike
from tokenloom.models.positions import Rope
from tokenloom.models.recurrent import ShortConv
from tokenloom.models.rope_config import read_rotary
from tokenloom.models.support import not_native

_CONV = "conv"
_MLP_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
_LFM3_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5}, SLIDING: {"rope_theta": 1e4}}


class Lfm2(LlamaLike, model_type="lfm2", gguf="lfm2", multimodal="lfm2_vl"):
    covers = "LFM2 and 2.5: gated short convolutions"
    defaults = {
        "vocab_size": 65536,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "block_ffn_dim_multiplier": 1.0,
    }
    implemented = {
        **LlamaLike.implemented,
        "hidden_act": ("silu", "swish"),
        "block_use_swiglu": (True,),
        "use_pos_enc": (True,),
    }
    layer_kinds: tuple[str, ...] = (FULL, _CONV)
    head_norms = True
    final_norm_name, attention_output_name, head_norm_name = "embedding_norm", "out_proj", "layernorm"
    tensor_names = {"token_embd": "embed_tokens", "token_embd_norm": "embedding_norm"}
    layer_names = (
        {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm", "attn_output": "self_attn.out_proj"}
        | {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
        | {f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in "qk"}
        | {f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")}
        | {f"ffn_{stored}": f"feed_forward.{name}" for stored, name in _MLP_PARTS.items()}
    )
    gguf_shapes = {"shortconv.conv": filters_shape}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config, (key_heads, attends) = metadata.sizes(), shared_size(metadata, "attention.head_count_kv")
        metadata.require("rope.dimension_count", config["head_dim"], "the head size")
        return config | {
            "num_key_value_heads": key_heads,
            "layer_types": [FULL if each else _CONV for each in attends],
            "norm_eps": config["rms_norm_eps"],
            "intermediate_size": metadata.count("feed_forward_length"),
            "block_auto_adjust_ff_dim": False,
            "conv_L_cache": metadata.count("shortconv.l_cache"),
            "conv_bias": has_tensor(metadata, ".shortconv.conv.bias"),
            "rope_parameters": metadata.rope(),
        }

    def __init__(self, config: Config, weights: Weights) -> None:
        if config.get("tie_embedding") is not None:
            tied = config.flag("tie_embedding", default=True)
            config = Config(config.path, {**config.values, "tie_word_embeddings": tied})
        super().__init__(config, weights)
        self.epsilon = self.config.number("norm_eps", "rms_norm_eps", default=1e-5)

    def layer(self, name: str, index: int) -> Layer:
        return Layer(
            self.norm(f"{name}.operator_norm"),
            self.mixer(name, index),
            self.norm(f"{name}.ffn_norm"),
            self.mlp(name, index),
        )

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        return super().gguf_keys(model) | gguf_keys.key_heads_by_layer(model)

    def layer_kind(self, index: int) -> str:
        attends = self.config.get("full_attn_idxs") is None or index in self.config.numbers("full_attn_idxs")
        return self.kind(index, FULL if attends else _CONV)

    def mixer(self, name: str, index: int) -> Mixer:
        if self.layer_kind(index) != _CONV:
            return super().mixer(name, index)
        name, width, bias = f"{name}.conv", self.width, self.config.flag("conv_bias", default=False)
        if (taps := self.config.count("conv_L_cache")) == 1:  # it would have no state
            not_native(self.config, "conv_L_cache")
        return ShortConv(
            inputs=(self.linear(f"{name}.in_proj", 3 * width, width, bias),),
            output=self.linear(f"{name}.out_proj", width, width, bias),
            convolution=self.weights.take(f"{name}.conv.weight", width, 1, taps),
            convolution_bias=self.weights.bias(f"{name}.conv", width, bias),
            width=width,
        )

    def has_bias(self, letter: str) -> bool:
        return False

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        config = self.config
        inner = config.count("block_ff_dim", "intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", default=True):
            inner = 2 * inner // 3
            if config.get("block_ffn_dim_multiplier") is not None:
                multiple = config.count("block_multiple_of", default=256)
                inner = -(-int(config.number("block_ffn_dim_multiplier") * inner) // multiple) * multiple
        return self.feed_forward(name, inner)

    def feed_forward(self, name: str, inner: int) -> Mlp:
        return Mlp(
            gate=self.linear(f"{name}.feed_forward.w1", inner, self.width),
            up=self.linear(f"{name}.feed_forward.w3", inner, self.width),
            down=self.linear(f"{name}.feed_forward.w2", self.width, inner),
            activation=self.activation,
        )


class Lfm2Moe(Lfm2, model_type="lfm2_moe", gguf="lfm2moe"):
    covers = "the same, with experts routed by sigmoid"
    defaults = {**Lfm2.defaults, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}
    layer_names = {
        **Lfm2.layer_names,
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        **{f"ffn_{stored}_exps": f"feed_forward.experts.{{}}.{name}" for stored, name in _MLP_PARTS.items()},
    }
    gguf_spellings = {rf"(experts\.\d+)\.{stored}_proj": rf"\1.{name}" for stored, name in _MLP_PARTS.items()}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        return super().gguf_config(metadata) | {
            **metadata.experts(),
            **gguf_sigmoid_routing(metadata, normalised=True),
            "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
            "num_dense_layers": metadata.size("leading_dense_block_count"),
            "use_expert_bias": has_tensor(metadata, ".exp_probs_b.bias"),
        }

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        config, block = self.config, f"{name}.feed_forward"
        if index < config.count("num_dense_layers", default=2, low=0):
            return self.feed_forward(name, config.count("intermediate_size"))
        experts = self.experts(f"{block}.gate", f"{block}.experts", "moe_intermediate_size")
        biased = config.flag("use_expert_bias", default=True)
        bias = self.weights.take(f"{block}.expert_bias", len(experts.mlps)) if biased else None
        return MoeBlock(routed_by_sigmoid(experts, config, bias, epsilon=1e-6))


class Lfm3(Lfm2, model_type="lfm3", gguf="lfm3", multimodal="lfm3_vl"):
    covers = "gated short convolutions, windows, a gate for each head, norms after each sublayer"
    defaults = {
        **Lfm2.defaults,
        "vocab_size": 128000,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
    }
    layer_kinds = (FULL, SLIDING, _CONV)
    attention_output_name, head_norm_name = "o_proj", "norm"
    has_bias = LlamaLike.has_bias
    tensor_names = {"token_embd": "embed_tokens", "output_norm": "embedding_norm", "rope_freqs": "rope_divisors"}
    layer_names = (
        {**Lfm2.layer_names, "attn_output": "self_attn.o_proj", "attn_gate": "self_attn.g_proj"}
        | {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
        | {"post_attention_norm": "post_operator_norm", "post_ffw_norm": "post_ffn_norm"}
    )
    gguf_spellings = {"gate_proj": "g_proj"}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config, slides = super().gguf_config(metadata), metadata.per_layer("attention.sliding_window_pattern")
        if not isinstance(metadata.get("attention.sliding_window_pattern"), list):
            metadata.refuse("attention.sliding_window_pattern", "a flag for each layer")
        if "rope_freqs.weight" not in metadata.tensors:  # it stops the full layers' later frequencies
            raise CheckpointError(f"{metadata.path} has no tensor 'rope_freqs.weight'. Convert the model again")
        kinds = zip(config["layer_types"], slides, strict=True)
        local = {"rope_theta": metadata.number("rope.freq_base_swa", low=1)}
        return config | {
            "layer_types": [SLIDING if kind == FULL and sliding else kind for kind, sliding in kinds],
            "sliding_window": metadata.count("attention.sliding_window"),
            "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
            "attention_bias": has_tensor(metadata, ".attn_output.bias"),
            "use_attention_gate": has_tensor(metadata, ".attn_gate.weight"),
            "use_sandwich_norm": has_tensor(metadata, ".post_attention_norm.weight"),
        }

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self._rotaries: dict[str, Rope] = {}

    def model(self) -> Architecture:
        model = super().model()
        self.weights.ignore(r"^rope_divisors\.")  # if no layer has full attention
        return model

    def layer(self, name: str, index: int) -> Layer:
        layer = super().layer(name, index)
        if not self.config.flag("use_sandwich_norm", default=True):
            return layer
        return replace(
            layer, after_mixer=self.norm(f"{name}.post_operator_norm"), after_mlp=self.norm(f"{name}.post_ffn_norm")
        )

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        return super().gguf_keys(model) | gguf_keys.sliding_layers(model) | gguf_keys.local_rope(model)

    def layer_kind(self, index: int) -> str:
        return self.kind(index, FULL if index % 4 == 2 else SLIDING if index and index % 4 == 0 else _CONV)

    def attention(self, name: str, index: int) -> Attention:
        attention = super().attention(name, index)
        if not self.config.flag("use_attention_gate", default=True):
            return attention
        gate = f"{name}.gate_proj" if self.weights.has_layer(f"{name}.gate_proj") else f"{name}.g_proj"
        return replace(attention, head_gate=self.linear(gate, self.heads, self.width, unrounded=True))

    def window(self, index: int) -> int:
        return self.config.count("sliding_window") if self.layer_kind(index) == SLIDING else 0

    def rotary(self, index: int) -> Rope:
        if (kind := self.layer_kind(index)) not in self._rotaries:
            stated = self.config.section("rope_parameters")
            if not (ropes := stated if stated.values else stated.with_defaults(_LFM3_ROPES)).get(kind):
                self.config.refuse("rope_parameters", f"an object with {kind}")
            rotary = read_rotary(self.config, self.head_dim, self.context_length, ropes.section(kind))
            self._rotaries[kind] = self.with_stored_divisors(rotary) if kind == FULL else rotary
        return self._rotaries[kind]

    def mlp(self, name: str, index: int) -> Mlp:
        return self.feed_forward(name, self.config.count("intermediate_size"))
