"""Undoes what mlx-lm and mlx-vlm do to a model's tensors besides quantising them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.tensor import Tensor, row_major
from tokenloom.checkpoint.weights import Conversions
from tokenloom.errors import CheckpointError

_SHIFTED_NORMS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
# mlx-lm may change a family's tensors in any way and keep their names, so only those whose changes are known are read.
_FAMILIES = (
    *("llama", "mistral", "mistral3", "ministral3", "mixtral", "phi3", "smollm3", "gpt2", "gpt_neox", "gpt_oss"),
    *("granite", "granitemoe", "granitemoehybrid", "lfm2", "lfm2_moe", "nemotron_h", "qwen3_vl", "qwen3_vl_moe"),
    *("glm4_moe", "glm4_moe_lite", "deepseek_v3", "minimax_m2"),
    *("gemma2", "gemma3", "gemma4", "gemma4_unified", "qwen2", "qwen3", "qwen3_moe", *_SHIFTED_NORMS),
)
_RENAMED = {
    "gpt2": [(r"^model\.", "transformer.")],
    "gpt_neox": [(r"^model\.(?=embed_out)", ""), (r"^model\.h\.", "gpt_neox.layers."), (r"^model\.", "gpt_neox.")],
    "granitemoehybrid": [(r"\.mlp\.", ".shared_mlp.")],
    "lfm2_moe": [(rf"(?<=\.feed_forward\.){part}_proj", f"w{i}") for i, part in enumerate(("gate", "down", "up"), 1)],
    "nemotron_h": [(rf"(?<=\.switch_mlp\.)fc{i}", f"{part}_proj") for i, part in enumerate(("up", "down"), 1)],
}
_STACK = re.compile(r"(.*)\.(?:switch_mlp|experts\.switch_glu|(?<=mlp\.)experts)\.((?:gate|up|down)_proj\.\w+)")
_MOST_EXPERTS = 2**14
_BY_HEAD = re.compile(r"(.*\.self_attn)\.(embed_q|unembed_out)\.(\w+)")  # the halves of latent attention's kv_b_proj
_CONVOLUTIONS = ("conv1d.weight", "conv.conv.weight")
_GPT2_LAYERS = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


def known_family(settings: Config) -> str:
    if (family := str(settings.get("model_type")).removesuffix("_text")) not in _FAMILIES:
        settings.refuse("model_type", f"one that Tokenloom reads in MLX's layout: {', '.join(sorted(_FAMILIES))}")
    return family


def _has_channels_last(tensor: Tensor) -> bool:
    """A depthwise convolution is [channels, taps, 1] in MLX, and [channels, 1, taps] in PyTorch."""
    return tensor.shape[2:] == (1,)


def conversions(family: str, tensors: Mapping[str, Tensor]) -> Conversions:
    """mlx-lm adds one to Qwen's zero-centred norms as it turns the convolutions, and tells by those whether it has."""
    convolutions = (tensor for name, tensor in tensors.items() if name.endswith("linear_attn.conv1d.weight"))
    return Conversions(norm_offset_added=family in _SHIFTED_NORMS and all(map(_has_channels_last, convolutions)))


def _restored(family: str, name: str, tensor: Tensor) -> dict[str, Tensor]:
    for pattern, replacement in _RENAMED.get(family, ()):
        name = re.sub(pattern, replacement, name)
    if (stack := _STACK.fullmatch(name)) and tensor.shape and tensor.shape[0] <= _MOST_EXPERTS:
        return {f"{stack[1]}.experts.{i}.{stack[2]}": tensor.at(i) for i in range(tensor.shape[0])}
    if (half := _BY_HEAD.fullmatch(name)) and len(tensor.shape) == 3 and tensor.strides == row_major(tensor.shape):
        (heads, rows, columns), layer = tensor.shape, "k_b_proj" if half[2] == "embed_q" else "v_b_proj"
        return {f"{half[1]}.{layer}.{half[3]}": replace(tensor, shape=(heads * rows, columns), strides=(columns, 1))}
    if name.endswith(_CONVOLUTIONS) and _has_channels_last(tensor):
        (channels, taps, _), (apart, step, _) = tensor.shape, tensor.strides
        return {name: replace(tensor, shape=(channels, 1, taps), strides=(apart, taps * step, step))}
    if family == "gpt2" and name.endswith(_GPT2_LAYERS) and tensor.dtype != "uint32":
        return {name: tensor.transposed()}
    return {name: tensor}


def restore(family: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gives the tensors their names and axes in Transformers, with experts one by one."""
    restored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        own = _restored(family, name, tensor)
        if repeated := [each for each in own if each in restored]:
            raise CheckpointError(f"{tensor.file.path} holds {repeated[0]!r} twice, once under MLX's name for it")
        restored |= own
    return restored
