"""Reads llama.cpp's mmproj file, which holds a GGUF model's vision tower, into Transformers' config fields."""

from pathlib import Path
from typing import NamedTuple

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf import read_parts
from tokenloom.checkpoint.gguf_file import GgufTensor
from tokenloom.checkpoint.gguf_types import TYPES
from tokenloom.checkpoint.gguf_weights import data_of, weight_of
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor, row_major
from tokenloom.checkpoint.weights import Weights

_VISION = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "image_size": "image_size",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
    "pooling_kernel_size": "projector.scale_factor",
}
_PROCESSOR = {
    "image_mean": "image_mean",
    "image_std": "image_std",
    "min_pixels": "image_min_pixels",
    "max_pixels": "image_max_pixels",
}


class Projector(NamedTuple):
    kind: str
    text_width: int
    vision: Config
    model: Config
    processor: Config
    weights: Weights


def _weight(tensor: GgufTensor) -> Tensor | Matrix:
    """Floats stay tensors, since convolutions and tables have other shapes than a matrix's."""
    data, kind, shape = data_of(tensor), TYPES[tensor.type], tensor.shape
    if not kind.number:
        return weight_of(tensor)
    return Tensor(tensor.name, tensor.file, data, kind.number, kind.block_bytes, shape, row_major(shape))


def read_projector(path: Path) -> Projector:
    file = read_parts(path, ["clip"])
    metadata = file.metadata

    def fields(keys: dict[str, str]) -> dict[str, object]:
        found = {name: metadata.get(f"clip.vision.{key}") for name, key in keys.items()}
        return {name: value for name, value in found.items() if value is not None}

    deep = metadata.get("clip.vision.is_deepstack_layers")
    vision = fields(_VISION) | {
        "deepstack_visual_indexes": [i for i, on in enumerate(deep) if on] if isinstance(deep, list) else None
    }
    processor = fields(_PROCESSOR) | {"size": fields({"longest_edge": "preproc_image_size"})}
    tensors = {name: _weight(each) for name, each in file.tensors.items() if not name.startswith(("a.", "mm.a."))}
    return Projector(
        str(metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type")),
        metadata.count("clip.vision.projection_dim"),
        Config(path, vision),
        Config(path, fields({"scale_factor": "projector.scale_factor"})),
        Config(path, processor),
        Weights(path, tensors),
    )
