"""Nemotron-H. Each layer is only one of Mamba-2, attention without positions, an ungated MLP, or experts."""

from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import FULL, ConfigFields, Metadata
from tokenloom.checkpoint.packings import has_stack, read_stack
from tokenloom.checkpoint.weights import Conversions, Slice, Weights
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Experts, Layer, Linear, Mlp, MoeBlock
from tokenloom.models.experts import gguf_sigmoid_routing, routed_by_sigmoid
from tokenloom.models.families.llama import Llama
from tokenloom.models.hybrids import (
    MAMBA_KINDS,
    MAMBA_SHAPES,
    MambaFields,
    has_tensor,
    mamba_names,
    read_mamba,
    shared_size,
)
from tokenloom.models.llama_like import LlamaLike

_LETTERS = {"M": "mamba", "*": FULL, "-": "mlp", "E": "moe"}  # of `hybrid_override_pattern`
_MAMBA = MambaFields(
    heads="mamba_num_heads",
    head_dim="mamba_head_dim",
    state_size="ssm_state_size",
    groups="n_groups",
    taps="conv_kernel",
    convolution_bias="use_conv_bias",
    bias="use_bias",
)
_OLDER_NAMES = {
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}


def _layer_kinds(config: Config) -> list[object]:
    """Reads the list of layers, or the older string of letters. Its length counts, and not `num_hidden_layers`."""
    kinds = config.get("layers_block_type") or config.get("layer_types")
    if kinds is None and isinstance(pattern := config.get("hybrid_override_pattern"), str):
        kinds = [_LETTERS.get(letter, letter) for letter in pattern]
    if not isinstance(kinds, list) or not kinds:
        config.refuse("layers_block_type", "a list of each layer's kind, unless there is a hybrid_override_pattern")
    return kinds


def _gguf_kind(metadata: Metadata, index: int, attends: bool) -> str:
    """The tensors decide, since the converter gives a plain MLP no size if the config has fields for experts."""
    if f"blk.{index}.ffn_up.weight" in metadata.tensors:
        return "mlp"
    if f"blk.{index}.ffn_gate_inp.weight" in metadata.tensors:
        return "moe"
    return FULL if attends else "mamba"


class NemotronH(LlamaLike, model_type="nemotron_h", gguf="nemotron_h"):
    covers = "Nemotron-H, Nano 2 and 3: Mamba-2 layers, squared ReLU, experts that may be latent"
    defaults = {
        "vocab_size": 131072,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "mlp_hidden_act": "relu2",
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
    }
    implemented = {
        **LlamaLike.implemented,
        "mamba_hidden_act": ("silu", "swish"),
        "sliding_window": (),
        "block_configs": (),
    }
    activation_field = "mlp_hidden_act"
    layer_kinds = (FULL, "attention", "mlp", "moe", *MAMBA_KINDS)
    embedding_name, final_norm_name = "embeddings", "norm_f"
    tensor_names = {"token_embd": "embeddings", "output_norm": "norm_f"}
    layer_names = {
        "attn_norm": "norm",
        "attn_output": "mixer.o_proj",
        **{f"attn_{name}": f"mixer.{name}_proj" for name in "qkv"},
        **mamba_names("mixer"),
        **{f"ffn_{name}": f"mixer.{name}_proj" for name in ("up", "down")},
        **{f"ffn_{name}_exps": f"mixer.experts.{{}}.{name}_proj" for name in ("up", "down")},
        **{f"ffn_{name}_shexp": f"mixer.shared_experts.{name}_proj" for name in ("up", "down")},
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    }
    gguf_row_orders = Llama.gguf_row_orders
    gguf_shapes = MAMBA_SHAPES
    gguf_conversions = Conversions(decay_exponentiated=True)

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        """The converter writes RoPE's keys, though the model has none."""
        for key in ("dimension_count", "freq_base"):
            metadata.get(f"rope.{key}")
        head_dim = metadata.count("attention.key_length")
        metadata.require("attention.value_length", head_dim, "the head size")
        key_heads, attends = shared_size(metadata, "attention.head_count_kv")
        kinds = [_gguf_kind(metadata, index, each) for index, each in enumerate(attends)]
        up = metadata.tensors[f"blk.{kinds.index('mlp')}.ffn_up.weight"] if "mlp" in kinds else None
        config = _MAMBA.from_gguf(metadata) | {
            "model_type": NemotronH.model_type,
            "hidden_size": metadata.count("embedding_length"),
            "num_hidden_layers": len(kinds),
            "layers_block_type": kinds,
            "num_attention_heads": metadata.count("attention.head_count"),
            "num_key_value_heads": key_heads,
            "head_dim": head_dim,
            "intermediate_size": up.shape[0] if up and up.shape else None,
            "max_position_embeddings": metadata.count("context_length"),
            "layer_norm_epsilon": metadata.number("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
            "attention_bias": has_tensor(metadata, ".attn_output.bias"),
            "mlp_bias": has_tensor(metadata, ".ffn_up.bias") or has_tensor(metadata, ".ffn_up_shexp.bias"),
        }
        if not metadata.size("expert_count"):
            return config
        metadata.require("expert_shared_count", 1, "the number of shared experts")
        return config | {
            **gguf_sigmoid_routing(metadata, normalised=False),
            "n_routed_experts": metadata.count("expert_count"),
            "num_experts_per_tok": metadata.count("expert_used_count"),
            "moe_intermediate_size": metadata.count("expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": metadata.count("expert_shared_feed_forward_length"),
            "moe_latent_size": metadata.size("moe_latent_size") or None,
        }

    def __init__(self, config: Config, weights: Weights) -> None:
        kinds = _layer_kinds(config)
        changes = {new: config.get(old) for old, new in _OLDER_NAMES.items() if config.get(old) is not None}
        changes |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
        super().__init__(Config(config.path, {**config.values, **changes}), weights)
        self.epsilon = self.config.number("layer_norm_epsilon", default=1e-5)
        weights.ignore(r"^(model\.)?mtp\.")

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        keys = super().gguf_keys(model) | gguf_keys.key_heads_by_layer(model)
        keys |= {"feed_forward_length": [gguf_keys.inner_width(layer) for layer in model.layers]}
        keys.pop("leading_dense_block_count", None)
        return keys | ({"expert_shared_count": 1} if "expert_count" in keys else {})

    def gguf_architecture(self, model: Architecture) -> str:
        return NemotronHMoe.gguf if gguf_keys.experts(model) else NemotronH.gguf

    def layer(self, name: str, index: int) -> Layer:
        kind, norm, name = self.kind(index, FULL), self.norm(f"{name}.norm"), f"{name}.mixer"
        if kind == "mlp":
            return Layer(mlp_norm=norm, mlp=self.plain_mlp(name, self.config.count("intermediate_size")))
        if kind == "moe":
            return Layer(mlp_norm=norm, mlp=self.moe(name))
        if kind in MAMBA_KINDS:
            return Layer(norm, read_mamba(self.config, _MAMBA, self.weights, name, self.epsilon))
        return Layer(norm, self.attention(name, index))

    def rotary(self, index: int) -> None:
        return None

    @property
    def mlp_bias(self) -> bool:
        return self.config.flag("mlp_bias", default=False)

    def plain_mlp(self, name: str, inner: int) -> Mlp:
        up = self.linear(f"{name}.up_proj", inner, self.width, self.mlp_bias)
        return Mlp(up, self.linear(f"{name}.down_proj", self.width, inner, self.mlp_bias), self.activation)

    def moe(self, name: str) -> MoeBlock:
        config = self.config
        count, chosen = config.count("n_routed_experts"), config.count("num_experts_per_tok")
        if chosen > count:
            config.refuse("num_experts_per_tok", f"at most the number of experts, {count}")
        router = self.linear(f"{name}.gate", count, self.width, unrounded=True)
        width, inner = config.count("moe_latent_size", default=self.width), config.count("moe_intermediate_size")
        ups = self.each_expert(f"{name}.experts", "up_proj", count, inner, width)
        downs = self.each_expert(f"{name}.experts", "down_proj", count, width, inner)
        mlps = tuple(Mlp(up, down, self.activation) for up, down in zip(ups, downs, strict=True))
        bias = self.weights.take(f"{name}.gate.e_score_correction_bias", count)
        shared = self.plain_mlp(f"{name}.shared_experts", config.count("moe_shared_expert_intermediate_size"))
        block = MoeBlock(routed_by_sigmoid(Experts(router, mlps, chosen), config, bias), shared)
        if config.get("moe_latent_size") is None:
            return block
        return replace(
            block,
            to_latent=self.linear(f"{name}.fc1_latent_proj", width, self.width, self.mlp_bias),
            from_latent=self.linear(f"{name}.fc2_latent_proj", self.width, width, self.mlp_bias),
        )

    def each_expert(self, name: str, part: str, count: int, outputs: int, inputs: int) -> list[Linear]:
        """Reads one projection of every expert, stored one by one or in a stack."""
        stack, layers = f"{name}.{part}", [f"{name}.{i}.{part}" for i in range(count)]
        if not has_stack(self.weights, stack):
            return [self.linear(layer, outputs, inputs) for layer in layers]
        matrices = read_stack(self.weights, stack, count, outputs, inputs, transposed=False)
        for matrix, layer in zip(matrices, layers, strict=True):
            self.weights.slices[matrix] = Slice(stack, layer, range(outputs))
        return [Linear(matrix) for matrix in matrices]


class NemotronHMoe(NemotronH, gguf="nemotron_h_moe"):
    """GGUF has a second name for the models that have experts."""
