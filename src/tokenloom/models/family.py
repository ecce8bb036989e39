"""The base class of every family."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_mapping import GgufMapping
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture
from tokenloom.models.support import check_fields

if TYPE_CHECKING:
    from tokenloom.models.draft_head import DraftHead


class Family(GgufMapping):
    """Turns a config and its tensors into an Architecture. Its names are class keywords, and are not inherited.

    `gguf` is its architecture in GGUF. `multimodal` is the `model_type` of a model that has it as its text part.
    """

    gguf: ClassVar[str] = ""
    multimodal: ClassVar[str] = ""
    multimodal_ties_head = True  # unless that model's config says otherwise
    drafting_heads = False  # whether its models may have one, inside their checkpoints or beside them
    covers = ""  # for its row in docs/models.md. A subclass that sets none shares its parent's row
    defaults: ClassVar[Mapping[str, Any]] = {}  # those of the family's config class in Transformers
    implemented: ClassVar[Mapping[str, tuple[object, ...]]] = {"is_causal": (True,)}  # the values that a field may have

    def __init_subclass__(cls, model_type: str = "", gguf: str = "", multimodal: str = "") -> None:
        cls.model_type, cls.gguf, cls.multimodal = model_type, gguf, multimodal

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config.with_defaults(self.defaults), weights
        check_fields(self.config, self.implemented)

    def model(self) -> Architecture:
        raise NotImplementedError

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        """Describes this family's `model` for a GGUF file. It is the inverse of `gguf_config`."""
        return gguf_keys.sizes(model) | gguf_keys.rope(model, self.config)

    def gguf_architecture(self, model: Architecture) -> str:
        """Returns llama.cpp's name for this family's `model`, or nothing if it cannot be written."""
        return self.gguf

    def draft_head(self, model: Architecture) -> "DraftHead | None":
        """Reads the drafting head for `model` that the weights hold, if they hold one."""
        return None
