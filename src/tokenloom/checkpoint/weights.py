"""A checkpoint's tensors by name, checked against what its config calls for."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NoReturn, TypeAlias

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import FLOAT_TYPES, Tensor
from tokenloom.errors import CheckpointError

_MISMATCH = "The config and the weights may belong to different models"
_RECOMPUTED = re.compile(r"(^|\.)(inv_freq|cos_cached|sin_cached|attn\.(masked_)?bias)$")  # buffers in old files

# Takes a quantised layer's tensors, given its name, outputs and inputs. None if that layer is not quantised.
Packing: TypeAlias = Callable[["Weights", str, int, int], Matrix | None]


class Weights:
    """Names are those of Transformers.

    Every tensor must be taken or ignored: one left over means that the model is not what its config says.
    """

    def __init__(self, origin: Path, tensors: Mapping[str, Tensor | Matrix], packing: Packing | None = None) -> None:
        self.origin = origin
        self.layers: dict[Matrix, str] = {}  # the name of each matrix that was taken from one tensor
        self._all = tensors
        self._left = dict(tensors)
        self._missing_prefix = ""
        self._packing = packing

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def has_layer(self, layer: str) -> bool:
        return any(name.startswith(f"{layer}.") for name in self._left)

    def prefix(self, prefix: str) -> str:
        """`prefix` if the names have it. A model saved without its head does not."""
        if any(name.startswith(prefix) for name in self._left):
            return prefix
        self._missing_prefix = prefix
        return ""

    def full_name(self, name: str) -> str:
        """As it is in a model that was saved with its head."""
        return name if name.partition(".")[0] == "lm_head" else self._missing_prefix + name

    def stored(self) -> dict[str, Tensor | Matrix]:
        """All that a copy of the model needs, whether taken or ignored."""
        return {name: tensor for name, tensor in self._all.items() if not _RECOMPUTED.search(name)}

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.origin}: {name!r} {problem}")

    def _pop(self, name: str, shape: tuple[int | None, ...]) -> Tensor | Matrix:
        found = self._left.pop(name, None)
        if found is None:
            raise CheckpointError(f"{self.origin} has no tensor {name!r}. {_MISMATCH}")
        if len(found.shape) != len(shape) or any(
            n not in (size, None) or not size for size, n in zip(found.shape, shape, strict=True)
        ):
            wanted = ", ".join("any" if n is None else str(n) for n in shape)
            self.refuse(name, f"has the shape {list(found.shape)}, but the config calls for [{wanted}]. {_MISMATCH}")
        return found

    def take(self, name: str, *shape: int | None, types: Collection[str] = FLOAT_TYPES) -> Tensor:
        """None in the shape stands for any size."""
        found = self._pop(name, shape)
        assert isinstance(found, Tensor)
        if found.dtype not in types:
            self.refuse(name, f"is {found.dtype}, and Tokenloom reads it only in {', '.join(types)}")
        return found

    def matrix(self, layer: str, outputs: int, inputs: int, *, transposed: bool = False) -> Matrix:
        """`transposed` says how a plain tensor is stored. Quantised and converted layers are never transposed."""
        if self._packing and (packed := self._packing(self, layer, outputs, inputs)):
            return packed
        name = f"{layer}.weight"
        if isinstance(found := self._left.get(name), Matrix):
            self._pop(name, (outputs, inputs))
        else:
            found = Matrix.of(
                self.take(name, inputs, outputs).transposed() if transposed else self.take(name, outputs, inputs)
            )
        self.layers[found] = layer
        return found

    def table(self, layer: str, rows: int, width: int) -> Matrix:
        """A matrix whose rows are looked up."""
        table = self.matrix(layer, rows, width)
        if table.order is not None:
            self.refuse(layer, "is an embedding with reordered groups, which Tokenloom does not read")
        return table

    def bias(self, layer: str, outputs: int, expected: bool) -> Tensor | None:
        """Several quantisers store zeros for a layer that has no bias."""
        name = f"{layer}.bias"
        if expected:
            return self.take(name, outputs)
        if name in self and any(self.take(name, outputs).floats()):
            self.refuse(name, f"is not zero, but the config gives that layer no bias. {_MISMATCH}")
        return None

    def ignore(self, pattern: str) -> None:
        self._left = {name: tensor for name, tensor in self._left.items() if not re.search(pattern, name)}

    def finish(self) -> None:
        if self._left:
            raise CheckpointError(
                f"{self.origin} has {len(self._left)} tensors that the config does not call for, such as "
                f"{min(self._left)!r}. {_MISMATCH}"
            )
