"""An architecture's own metadata."""

import re
from typing import Any, NoReturn

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.checkpoint.gguf_weights import weight_of
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError

_MATHEMATICS = re.compile(r"^(attention|rope|ssm)\.|^expert|scale|capping|clamp|activation|residual")
# These repeat what the tensors' shapes say, or matter only beside another key, or only to images.
_HARMLESS = re.compile(
    r"attention\.(head_count_kv|layer_norm_(rms_)?epsilon)|expert_(shared_)?feed_forward_length"
    r"|rope\.(dimension_sections|section_order|freq_base_swa|scaling\.(finetuned|original_context_length))"
    r"|(vision|audio|mm)\..*"
)
_ONE_IS_NEUTRAL = re.compile(r".*(_scale|_factor|group_count|group_used_count|gating_func)|attention\.causal")
_ROTATED_WEIGHTS = "prism.hadamard.version"


class Metadata(Config):
    """Keys are named without their architecture. It remembers which were read."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self._file, self._prefix = file, f"{architecture}."
        own = {key: value for key, value in file.metadata.values.items() if key.startswith(self._prefix)}
        super().__init__(file.metadata.path, {key.removeprefix(self._prefix): value for key, value in own.items()})
        self.tensors = file.tensors
        self.taken: set[str] = set()  # tensors that became part of the config
        self._read: set[str] = set()

    def get(self, name: str) -> Any:
        self._read.add(name)
        return super().get(name)

    def refuse(self, name: str, wanted: str) -> NoReturn:
        self._file.metadata.refuse(self._prefix + name, wanted)

    def size(self, name: str) -> int:
        """A count that may be 0 or absent."""
        return self.count(name) if self.get(name) else 0

    def require(self, name: str, value: int, what: str) -> None:
        if self.count(name, default=value) != value:
            self.refuse(name, f"{what}, {value}")

    def layers(self) -> int:
        """Without those at the end that predict further tokens."""
        blocks, extra = self.count("block_count"), self.size("nextn_predict_layers")
        if extra >= blocks:
            self.refuse("nextn_predict_layers", "less than block_count")
        return blocks - extra

    def per_layer(self, name: str, default: int | None = None) -> list[int]:
        """One integer or flag for all layers, or a list of them."""
        if self.layers() > len(self.tensors):
            self.refuse("block_count", "no more than the tensors in the file")
        stored: Any = default if self.get(name) is None else self.get(name)
        values = stored if isinstance(stored, list) else [stored] * self.layers()
        if len(values) < self.layers() or not all(isinstance(value, int) and value >= 0 for value in values):
            self.refuse(name, "an integer, or one for each layer")
        return [int(value) for value in values[: self.layers()]]

    def floats(self, tensor: str) -> list[float]:
        found = weight_of(self.tensors[tensor]) if tensor in self.tensors else None
        if not isinstance(found, Tensor):
            raise CheckpointError(f"{self.path} has no vector {tensor!r}. Convert the model again")
        self.taken.add(tensor)
        return found.floats().tolist()

    def finish(self) -> None:
        """Refuses what would change the mathematics, and was not read."""
        if self._file.metadata.get(_ROTATED_WEIGHTS) is not None:
            self._file.metadata.refuse(_ROTATED_WEIGHTS, "absent: Tokenloom does not read rotated weights")
        for name, value in self.values.items():
            if name in self._read or not _MATHEMATICS.search(name) or _HARMLESS.fullmatch(name):
                continue
            is_off = not value and name != "attention.causal"
            if not is_off and not (value == 1 and _ONE_IS_NEUTRAL.fullmatch(name)):
                self.refuse(name, "absent: Tokenloom does not implement it for this architecture")
