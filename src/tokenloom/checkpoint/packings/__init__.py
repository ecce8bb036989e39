"""The ways in which Transformers-style checkpoints quantise a layer."""

from collections.abc import Mapping
from pathlib import Path

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Packing

SETTINGS_FILES = ("quantize_config.json", "quant_config.json")
_METHODS = ("gptq", "awq", "compressed-tensors", "mxfp4")


def read_settings(config: Config, folder: Path) -> Config:
    """The quantisation settings, empty if there are none. Those in the config win over a file of their own."""
    path = next((folder / name for name in SETTINGS_FILES if (folder / name).exists()), None)
    own = Config.read(path).values if path else {}
    inline = config.section("quantization_config", "compression_config").values
    return Config(
        config.path if inline or not path else path, {**own, **{k: v for k, v in inline.items() if v is not None}}
    )


def packing_for(
    settings: Config, tensors: Mapping[str, Tensor] | None = None, own_settings: bool = True
) -> Packing | None:
    """Refuses what it cannot read. A bare file has no settings, and is known by its tensors' names.

    Without `own_settings`, the settings are from another folder than the tensors, and may be those of other weights.
    """
    tensors = tensors or {}
    if not settings.values and not any(name.endswith(".qweight") for name in tensors):
        return None
    if settings.get("quant_method") == "mxfp4":  # only stacked experts, which are known by their names
        return None

    from tokenloom.checkpoint.packings import awq, compressed, gptq

    if settings.get("quant_method") is None and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        settings.refuse("quant_method", f"one of {', '.join(_METHODS)}: this is bitsandbytes")
    unnamed = "awq" if settings.get("w_bit") else "gptq"
    method = settings.choice("quant_method", "method", among=_METHODS, default=unnamed)
    if method == "gptq":
        return gptq.Gptq(settings, tensors, own_settings)
    return awq.packing(settings) if method == "awq" else compressed.packing(settings)
