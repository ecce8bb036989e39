"""Granite 4, in which most layers are Mamba-2. It may have experts, and it may have no Mamba layer at all."""

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import FULL, ConfigFields, Metadata
from tokenloom.checkpoint.weights import Conversions, Weights
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture, Mixer, Mlp, MoeBlock
from tokenloom.models.families.granite import Granite, GraniteMoe
from tokenloom.models.hybrids import MAMBA_KINDS, MAMBA_SHAPES, MambaFields, mamba_names, read_mamba, shared_size
from tokenloom.models.positions import Rope

_MAMBA = MambaFields(
    heads="mamba_n_heads",
    head_dim="mamba_d_head",
    state_size="mamba_d_state",
    groups="mamba_n_groups",
    taps="mamba_d_conv",
    convolution_bias="mamba_conv_bias",
    bias="mamba_proj_bias",
)


class GraniteHybrid(GraniteMoe, model_type="granitemoehybrid", gguf="granitehybrid"):
    covers = "Granite 4: Mamba-2 layers, with or without experts"
    defaults = {
        **GraniteMoe.defaults,
        "num_local_experts": 8,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
    }
    implemented = {**GraniteMoe.implemented, "hidden_act": ("silu", "swish")}
    layer_kinds = (FULL, "attention", *MAMBA_KINDS)
    layer_names = {
        **GraniteMoe.layer_names,
        **mamba_names("mamba"),
        **{f"ffn_{name}": f"shared_mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    gguf_shapes = MAMBA_SHAPES
    gguf_conversions = Conversions(decay_exponentiated=True)

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        if metadata.size("expert_count"):
            config = super().gguf_config(metadata)
        else:
            inner = metadata.size("expert_shared_feed_forward_length") or metadata.count("feed_forward_length")
            config = Granite.gguf_config(metadata) | {"num_local_experts": 0, "shared_intermediate_size": inner}
            metadata.get("expert_used_count")  # a dense model's config may state any
        kinds = [FULL if each else "mamba" for each in shared_size(metadata, "attention.head_count_kv")[1]]
        return config | _MAMBA.from_gguf(metadata) | {"layer_types": kinds}

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config.with_defaults({"layer_types": config.get("layers_block_type")}), weights)

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        return super().gguf_keys(model) | gguf_keys.key_heads_by_layer(model)

    def mixer(self, name: str, index: int) -> Mixer:
        if self.kind(index, "mamba") not in MAMBA_KINDS:
            return super().mixer(name, index)
        config = self.config
        if config.get(_MAMBA.head_dim) in (None, "auto"):
            head_dim = config.count("mamba_expand", default=2) * self.width // config.count(_MAMBA.heads)
            config = Config(config.path, {**config.values, _MAMBA.head_dim: head_dim})
        epsilon = config.number("rms_norm_eps", default=1e-6)  # its norm does not read the residual stream
        return read_mamba(config, _MAMBA, self.weights, f"{name}.mamba", epsilon)

    def rotary(self, index: int) -> Rope | None:
        return super().rotary(index) if self.config.get("position_embedding_type") == "rope" else None

    def mlp(self, name: str, index: int) -> Mlp | MoeBlock:
        if self.config.count("num_local_experts", default=0, low=0):
            return super().mlp(name, index)
        return self.shared_mlp(f"{name}.shared_mlp", self.config.count("shared_intermediate_size"))
