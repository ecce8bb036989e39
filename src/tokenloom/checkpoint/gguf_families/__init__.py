"""From GGUF's metadata and tensor names to those of Transformers. Only the module that a file needs is imported."""

import importlib

from tokenloom.checkpoint.gguf_families.family import Family

_MODULES = {
    "llama": "llama mistral3 smollm3 phi3",
    "layer_normed": "gpt2 bloom gptneox",
    "qwen": "qwen2 qwen3 qwen3moe qwen35 qwen35moe",
    "gemma": "gemma2 gemma3 gemma4",
    "gpt_oss": "gpt-oss",
}
ARCHITECTURES = {name: module for module, names in _MODULES.items() for name in names.split()}


def family_of(architecture: str) -> Family:
    families: dict[str, Family] = importlib.import_module(f"{__name__}.{ARCHITECTURES[architecture]}").FAMILIES
    return families[architecture]
