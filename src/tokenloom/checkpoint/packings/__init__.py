"""The ways in which Transformers-style checkpoints quantise a layer."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Packing, Weights

SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
# Each `quant_method`'s Packing, as MODULE.CLASS, imported only when it is used. MXFP4 has only stacks of experts.
_PACKINGS = {
    "gptq": "gptq.Gptq",
    "awq": "awq.Awq",
    "compressed-tensors": "compressed.CompressedTensors",
    "bitsandbytes": "bitsandbytes.Bitsandbytes",
    "fp8": "fp8.Fp8",
    "mlx": "mlx.Mlx",
    "mxfp4": "",
}


def _inline_settings(config: Config) -> Mapping[str, Any]:
    """MLX names no method, and may leave its source's settings beside its own. Its layout depends on the family."""
    text, mlx = config.section("text_config"), config.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx and "group_size" in mlx:
        own = {name: text.get(name) or config.get(name) for name in ("model_type", "model_file", "rope_traditional")}
        return {**mlx, "quant_method": "mlx", **own}
    return (
        config.section("quantization_config", "compression_config").values or text.section("quantization_config").values
    )


def read_settings(config: Config, folder: Path) -> Config:
    """Reads the quantisation settings, empty if there are none. Those in the config win over a file of their own."""
    path = next((folder / name for name in SETTINGS_FILES if (folder / name).exists()), None)
    own = Config.read(path).values if path else {}
    inline = _inline_settings(config)
    return Config(
        config.path if inline or not path else path, {**own, **{k: v for k, v in inline.items() if v is not None}}
    )


def packing_for(
    settings: Config, tensors: Mapping[str, Tensor] | None = None, own_settings: bool = True
) -> Packing | None:
    """Returns the packing that the settings name, or refuses them. A bare GPTQ file is known by its tensors' names.

    Without `own_settings`, the settings are from another folder than the tensors, and may be those of other weights.
    """
    tensors = tensors or {}
    if not settings.values and not any(name.endswith(".qweight") for name in tensors):
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    unnamed = "bitsandbytes" if is_bitsandbytes else "awq" if settings.get("w_bit") else "gptq"
    method = settings.choice("quant_method", "method", among=_PACKINGS, default=unnamed)
    module, _, name = _PACKINGS[method].partition(".")
    return getattr(import_module(f"{__name__}.{module}"), name)(settings, tensors, own_settings) if module else None


def read_stack(weights: Weights, name: str, count: int, outputs: int, inputs: int, transposed: bool) -> list[Matrix]:
    """Takes a stack of experts' matrices, plain or quantised. `transposed` says how it is stored, unless in MXFP4."""
    if f"{name}_blocks" in weights:
        from tokenloom.checkpoint.packings import mxfp4

        return mxfp4.read_stack(weights, name, count, outputs, inputs)
    if weights.packing and (found := weights.packing.read_stack(weights, name, (count, outputs, inputs), transposed)):
        return found
    stored = weights.take(name, count, *((inputs, outputs) if transposed else (outputs, inputs)))
    return [Matrix.of(stored.at(i).transposed() if transposed else stored.at(i)) for i in range(count)]


def has_stack(weights: Weights, name: str) -> bool:
    return name in weights or f"{name}_blocks" in weights
