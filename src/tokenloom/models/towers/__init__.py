"""Vision towers. Each kind has a module with a `Reader`, which is imported when a model gets its first picture."""

from typing import NamedTuple


class Kind(NamedTuple):
    module: str
    model_types: tuple[str, ...]  # of a folder's whole model
    projector: str  # its type in an mmproj file
    text_types: tuple[str, ...]  # of the GGUF models that such a file can go with


KINDS = (
    Kind("idefics3", ("idefics3", "smolvlm"), "idefics3", ("llama",)),
    Kind("gemma3", ("gemma3",), "gemma3", ("gemma3_text",)),
    Kind("gemma4", ("gemma4",), "gemma4v", ("gemma4_text",)),
    Kind("gemma4_unified", ("gemma4_unified",), "gemma4uv", ("gemma4_text",)),
    Kind(
        "qwen3_vl",
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        "qwen3vl_merger",
        ("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_5_text", "qwen3_5_moe_text"),
    ),
)
