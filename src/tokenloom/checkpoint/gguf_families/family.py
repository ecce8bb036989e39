"""What a family says about its GGUF files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_families.metadata import Metadata

Settings: TypeAlias = dict[str, Any]  # a Transformers config
Shape: TypeAlias = tuple[int, ...]
# From the config, a layer and a tensor's rows: the tensors that were joined in it, with their rows. Empty if none were.
Unfuse: TypeAlias = Callable[[Config, int, int], Mapping[str, int]]


@dataclass(frozen=True)
class Family:
    """A name keeps its ".weight" or ".bias", unless it is listed whole. "{}" in a new name numbers stacked experts.

    `row_orders` says which tensors llama.cpp's converter reorders: how to undo it, and the config's head count.
    """

    config: Callable[[Metadata], Settings]
    names: Mapping[str, str]
    layer_names: Mapping[str, str]
    layer_prefix: str = "layers"
    row_orders: Mapping[str, tuple[Callable[[int, int], list[int]], str]] = field(default_factory=dict)
    fused: Mapping[str, Unfuse] = field(default_factory=dict)
    reshaped: Mapping[str, Callable[[Shape], Shape]] = field(default_factory=dict)
