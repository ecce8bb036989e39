"""What a family declares about its GGUF files, so that they can be read into Transformers' names, and written."""

from collections.abc import Callable, Mapping
from typing import ClassVar

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.weights import Conversions


class GgufMapping:
    """The tables go from GGUF's names to Transformers', for tensors outside the layers and for those of a layer.

    A name keeps its ".weight" or ".bias", unless it is listed whole. "{}" in a new name numbers stacked experts.
    """

    model_type: ClassVar[str] = ""
    tensor_names: ClassVar[Mapping[str, str]] = {}
    layer_names: ClassVar[Mapping[str, str]] = {}
    layer_prefix = "layers"
    draft_names: ClassVar[Mapping[str, str]] = {}  # for what a multi-token prediction block has besides a layer's
    # For each tensor whose rows llama.cpp's converter reorders: how to undo it, and the config's head count.
    gguf_row_orders: ClassVar[Mapping[str, tuple[Callable[[int, int], list[int]], str]]] = {}
    gguf_shapes: ClassVar[Mapping[str, Callable[[tuple[int, ...]], tuple[int, ...]]]] = {}  # to Transformers' shape
    gguf_conversions = Conversions()
    # For writing: patterns of other names that checkpoints use within a layer, and those that the table has for them.
    gguf_spellings: ClassVar[Mapping[str, str]] = {}
    gguf_mlp_norm = "ffn_norm"  # the table has two names for it, and llama.cpp takes one for each architecture

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        raise NotImplementedError

    @classmethod
    def gguf_split(cls, config: Config, layer: int, name: str, rows: int) -> Mapping[str, int]:
        """Returns the GGUF names and row counts of the tensors that were fused into this one, if any were."""
        return {}
