"""What the families that mix attention with Mamba-2 or convolutions read alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import parts
from tokenloom.models.architecture import Norm
from tokenloom.models.recurrent import Mamba2

MAMBA_KINDS = ("linear_attention", "mamba")  # in `layer_types`: now, and before Transformers 5
_UNLIMITED = 1e30
_MAMBA_PARTS = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def filters_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Restores the middle axis of a convolution's weights, which GGUF drops. Its bias keeps its shape."""
    return (shape[0], 1, math.prod(shape[1:])) if len(shape) > 1 else tuple(shape)


MAMBA_SHAPES = {"ssm_conv1d": filters_shape} | {
    name: lambda shape: (math.prod(shape),) for name in ("ssm_a", "ssm_d", "ssm_norm")
}


def mamba_names(module: str) -> dict[str, str]:
    return {stored: f"{module}.{name}" for stored, name in _MAMBA_PARTS.items()}


def has_tensor(metadata: Metadata, ending: str) -> bool:
    return any(name.endswith(ending) for name in metadata.tensors)


def shared_size(metadata: Metadata, name: str) -> tuple[int | None, list[bool]]:
    """Reads a size that is 0 in the layers that lack the part. Returns it, and which layers have the part."""
    sizes = metadata.per_layer(name)
    if len({*sizes} - {0}) > 1:
        metadata.refuse(name, "the same in every layer in which it is not 0")
    return max(sizes) or None, [size > 0 for size in sizes]


class MambaFields(NamedTuple):
    """A family's names for Mamba-2's config fields."""

    heads: str
    head_dim: str
    state_size: str
    groups: str
    taps: str
    convolution_bias: str
    bias: str  # of the projections

    def from_gguf(self, metadata: Metadata) -> ConfigFields:
        heads, inner = metadata.count("ssm.time_step_rank"), metadata.count("ssm.inner_size")
        if inner % heads:
            metadata.refuse("ssm.inner_size", f"a multiple of the {heads} heads")
        return {
            self.heads: heads,
            self.head_dim: inner // heads,
            self.state_size: metadata.count("ssm.state_size"),
            self.groups: metadata.count("ssm.group_count"),
            self.taps: metadata.count("ssm.conv_kernel"),
            self.convolution_bias: has_tensor(metadata, ".ssm_conv1d.bias"),
            self.bias: has_tensor(metadata, ".ssm_in.bias"),
        }


def _step_limits(config: Config) -> tuple[float, float]:
    """Reads `time_step_limit`. `time_step_min` and `time_step_max` only say how training began."""
    name, limits = "time_step_limit", config.get("time_step_limit")
    if limits is None:
        return 0.0, _UNLIMITED
    if isinstance(limits, list):
        limits = [_UNLIMITED if each in (math.inf, {"__float__": "Infinity"}) else each for each in limits]
    least, most = Config(config.path, {name: limits}).numbers(name, 2)
    if least > most:
        config.refuse(name, "the least time step and then the greatest")
    return least, most


def read_mamba(config: Config, fields: MambaFields, weights: Weights, name: str, epsilon: float) -> Mamba2:
    width, bias = config.count("hidden_size"), config.flag(fields.bias, default=False)
    heads, head_dim, state_size, groups, taps = map(config.count, fields[:5])
    parts.divide(config, heads, groups, "Mamba's heads must form equal groups")
    inner = heads * head_dim
    channels = inner + 2 * groups * state_size
    least_step, most_step = _step_limits(config)
    return Mamba2(
        inputs=(parts.linear(weights, f"{name}.in_proj", inner + channels + heads, width, bias),),
        output=parts.linear(weights, f"{name}.out_proj", width, inner, bias),
        convolution=weights.take(f"{name}.conv1d.weight", channels, 1, taps),
        convolution_bias=weights.bias(f"{name}.conv1d", channels, config.flag(fields.convolution_bias, default=True)),
        norm=Norm(weights.take(f"{name}.norm.weight", inner), epsilon),
        heads=heads,
        head_dim=head_dim,
        state_size=state_size,
        groups=groups,
        rates=weights.take(f"{name}.A_log", heads),
        step_bias=weights.take(f"{name}.dt_bias", heads),
        skips=weights.take(f"{name}.D", heads),
        least_step=least_step,
        most_step=most_step,
        log_rates=not weights.conversions.decay_exponentiated,
    )
