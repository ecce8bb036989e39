"""A checkpoint's tensors by name, checked against what its config calls for."""

import re
from pathlib import Path

from tokenloom.checkpoint.tensor import FLOAT_TYPES, Tensor
from tokenloom.errors import CheckpointError

_MISMATCH = "The config and the weights may belong to different models"


class Weights:
    """Every tensor must be taken or ignored: one left over means that the model is not what its config says."""

    def __init__(self, origin: Path, tensors: dict[str, Tensor]) -> None:
        self._origin = origin
        self._left = dict(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def prefix(self, prefix: str) -> str:
        """`prefix` if the names have it. A model saved without its head does not."""
        return prefix if any(name.startswith(prefix) for name in self._left) else ""

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._left.pop(name, None)
        if tensor is None:
            raise CheckpointError(f"{self._origin} has no tensor {name!r}. {_MISMATCH}")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{tensor.file.path}: {name!r} has the shape {list(tensor.shape)}, but config.json calls for "
                f"{list(shape)}. {_MISMATCH}"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"{tensor.file.path}: {name!r} is {tensor.dtype}. Tokenloom reads weights in {', '.join(FLOAT_TYPES)}"
            )
        return tensor

    def ignore(self, pattern: str) -> None:
        self._left = {name: tensor for name, tensor in self._left.items() if not re.search(pattern, name)}

    def finish(self) -> None:
        if self._left:
            raise CheckpointError(
                f"{self._origin} has {len(self._left)} tensors that config.json does not call for, such as "
                f"{min(self._left)!r}. {_MISMATCH}"
            )
