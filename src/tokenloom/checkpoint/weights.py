"""A checkpoint's tensors by name, checked against what its config calls for."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import FLOAT_TYPES, Tensor
from tokenloom.errors import CheckpointError

HEADS = ("lm_head", "embed_out")
MISMATCH = "The config and the weights may belong to different models"
_RECOMPUTED = re.compile(r"(^|\.)(inv_freq|cos_cached|sin_cached|(attn|attention)\.(masked_)?bias)$")  # old buffers


class Packing:
    """A way to store quantised layers. A layer is stored so if it has a tensor `LAYER.MARK`, for one of the `marks`."""

    marks: tuple[str, ...]

    def open(self, origin: Path, tensors: Mapping[str, Tensor]) -> "Weights":
        """Makes the weights of a file's tensors. A format that has extra or renamed ones sees to them here."""
        return Weights(origin, tensors, self)

    def read(self, weights: "Weights", layer: str, outputs: int, inputs: int) -> Matrix:
        raise NotImplementedError

    def read_stack(self, weights: "Weights", name: str, shape: tuple[int, int, int], transposed: bool) -> list[Matrix]:
        """Takes a stack [experts, outputs, inputs] if it is quantised, or else returns no matrices."""
        return []


class Conversions(NamedTuple):
    """What a format's converter did to the weights that cannot be undone exactly, and so a family must allow for."""

    norm_offset_added: bool = False  # norms that Transformers stores less one are stored whole
    decay_exponentiated: bool = False  # a DeltaNet's A_log holds -exp(A_log)
    value_heads_tiled: bool = False  # see `DeltaNet.tiled`


class Slice(NamedTuple):
    """A matrix that is part of the stored `tensor`. A quantised checkpoint has it as these `rows` of `layer`."""

    tensor: str
    layer: str
    rows: range


class Weights:
    """Hands out a checkpoint's tensors by their names in Transformers.

    Every tensor must be taken or ignored: one left over means that the model is not what its config says.
    """

    def __init__(
        self,
        origin: Path,
        tensors: Mapping[str, Tensor | Matrix],
        packing: Packing | None = None,
        conversions: Conversions | None = None,
    ) -> None:
        self.origin = origin
        self.conversions = conversions or Conversions()
        self.layers: dict[Matrix, str] = {}  # the name of each matrix that is a whole layer
        self.slices: dict[Matrix, Slice] = {}
        self.taken: dict[str, Tensor | Matrix] = {}
        self._all = tensors
        self._left = dict(tensors)
        self._missing_prefix = ""
        self.packing = packing

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def anew(self, replaced: Mapping[str, Tensor | Matrix] = {}) -> "Weights":
        """Returns the same tensors but for any `replaced`, with none taken or ignored."""
        return Weights(self.origin, {**self._all, **replaced}, self.packing, self.conversions)

    def has_layer(self, layer: str) -> bool:
        return f"{layer}.weight" in self or self._is_packed(layer)

    def _is_packed(self, layer: str) -> bool:
        return self.packing is not None and any(f"{layer}.{mark}" in self for mark in self.packing.marks)

    def prefix(self, *prefixes: str) -> str:
        """Returns the first of these prefixes that the names have. A model saved without its head lacks the last."""
        for prefix in prefixes:
            if any(name.startswith(prefix) for name in self._left):
                return prefix
        self._missing_prefix = prefixes[-1]
        return ""

    def full_name(self, name: str) -> str:
        """Returns a name as it is in a model that was saved with its head."""
        return name if name.partition(".")[0] in HEADS else self._missing_prefix + name

    def stored(self) -> dict[str, Tensor | Matrix]:
        """Returns all the tensors that a copy of the model needs, whether taken or ignored."""
        return {name: tensor for name, tensor in self._all.items() if not _RECOMPUTED.search(name)}

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.origin}: {name!r} {problem}")

    def _find(self, name: str) -> Tensor | Matrix:
        if name not in self._left:
            raise CheckpointError(f"{self.origin} has no tensor {name!r}. {MISMATCH}")
        return self._left[name]

    def peek(self, name: str) -> Tensor:
        """Returns a tensor without taking it, for when its type or shape tells how to read it."""
        found = self._find(name)
        assert isinstance(found, Tensor)
        return found

    def _pop(self, name: str, shape: tuple[int | None, ...]) -> Tensor | Matrix:
        found = self._find(name)
        self.taken[name] = self._left.pop(name)
        if len(found.shape) != len(shape) or any(
            n not in (size, None) or not size for size, n in zip(found.shape, shape, strict=True)
        ):
            wanted = ", ".join("any" if n is None else str(n) for n in shape)
            self.refuse(name, f"has the shape {list(found.shape)}, but the config calls for [{wanted}]. {MISMATCH}")
        return found

    def take(self, name: str, *shape: int | None, types: Collection[str] = FLOAT_TYPES) -> Tensor:
        """Takes a tensor of this shape, in which None stands for any size."""
        found = self._pop(name, shape)
        assert isinstance(found, Tensor)
        if found.dtype not in types:
            self.refuse(name, f"is {found.dtype}, and Tokenloom reads it only in {', '.join(types)}")
        return found

    def take_any_shape(self, name: str, types: Collection[str] = FLOAT_TYPES) -> Tensor:
        return self.take(name, *(None for _ in self.peek(name).shape), types=types)

    def matrix(
        self, layer: str, outputs: int, inputs: int, *, transposed: bool = False, unrounded: bool = False
    ) -> Matrix:
        """Takes a layer's matrix. `transposed` says how a plain one is stored: others are never transposed."""
        name = f"{layer}.weight"
        found: Tensor | Matrix | None
        if self.packing and self._is_packed(layer):
            found = self.packing.read(self, layer, outputs, inputs)
        elif isinstance(found := self._left.get(name), Matrix):
            self._pop(name, (outputs, inputs))
        else:
            found = Matrix.of(
                self.take(name, inputs, outputs).transposed() if transposed else self.take(name, outputs, inputs)
            )
        found = replace(found, unrounded=True) if unrounded else found
        self.layers[found] = layer
        return found

    def halves(self, layer: str, outputs: int, inputs: int) -> tuple[Matrix, Matrix]:
        """Takes a layer that holds two matrices, each with that many outputs."""
        whole = self.matrix(layer, 2 * outputs, inputs)
        first, second = (range(start, start + outputs) for start in (0, outputs))
        halves = whole.rows(first), whole.rows(second)
        for half, rows in zip(halves, (first, second), strict=True):
            self.slices[half] = Slice(f"{layer}.weight", layer, rows)
        return halves

    def table(self, layer: str, rows: int | None, width: int) -> Matrix:
        """Takes a matrix whose rows are looked up. One of GGUF's may have any number."""
        table = self.matrix(layer, rows or self._find(f"{layer}.weight").shape[0], width)
        if table.order is not None:
            self.refuse(layer, "is an embedding with reordered groups, which Tokenloom does not read")
        return table

    def bias(self, layer: str, outputs: int, expected: bool) -> Tensor | None:
        """Takes a layer's bias. One that is not `expected` may be stored as zeros, as several quantisers do."""
        name = f"{layer}.bias"
        if expected:
            return self.take(name, outputs)
        if name in self and any(self.take(name, outputs).floats()):
            self.refuse(name, f"is not zero, but the config gives that layer no bias. {MISMATCH}")
        return None

    def ignore(self, pattern: str) -> None:
        search = re.compile(pattern).search
        self._left = {name: tensor for name, tensor in self._left.items() if not search(name)}

    def finish(self) -> None:
        if self._left:
            raise CheckpointError(
                f"{self.origin} has {len(self._left)} tensors that the config does not call for, such as "
                f"{min(self._left)!r}. {MISMATCH}"
            )
