"""A GGUF tensor's bytes, its parts, and the weight that it holds."""

import math
from array import array
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

from tokenloom.checkpoint.gguf_file import GgufTensor
from tokenloom.checkpoint.gguf_types import TYPES, UNREAD, TensorType
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, WHOLE_ROW, Encoding, Matrix, View
from tokenloom.checkpoint.tensor import Tensor, row_major
from tokenloom.errors import CheckpointError

MAX_EXPERTS = 4096
MAX_FACTOR = 1e30
_ONES = View(memoryview(array("f", [1])).cast("B"), 0, 0)


@dataclass(frozen=True)
class ScaledTensor(GgufTensor):
    factors: tuple[float, ...]  # one, or one for each expert


def refuse_shape(tensor: GgufTensor, wanted: str) -> NoReturn:
    raise CheckpointError(
        f"{tensor.file.path}: {tensor.name!r} has the shape {list(tensor.shape)}, which is no {wanted}"
    )


def data_of(tensor: GgufTensor) -> memoryview:
    """Returns a tensor's bytes, checked to be rows of whole blocks and to lie within the file."""
    if tensor.type not in TYPES:
        raise CheckpointError(
            f"{tensor.file.path}: {tensor.name!r} has the type {UNREAD.get(tensor.type, tensor.type)}, which Tokenloom "
            f"does not read. Choose a file made of {', '.join(each.name for each in TYPES.values())}"
        )
    kind = TYPES[tensor.type]
    if not tensor.shape or not all(tensor.shape) or (not kind.number and (1, *tensor.shape[1:])[-1] % kind.block):
        refuse_shape(tensor, f"matrix of {kind.name}")
    end = tensor.offset + math.prod(tensor.shape) // kind.block * kind.block_bytes
    return tensor.file.span(tensor.name, tensor.offset, end)


def rows_of(tensor: GgufTensor, first: int, count: int) -> GgufTensor:
    if not 0 <= first < first + count <= tensor.shape[0]:
        refuse_shape(tensor, "joining of the matrices that the metadata calls for")
    offset = tensor.offset + len(data_of(tensor)) // tensor.shape[0] * first
    return replace(tensor, offset=offset, shape=(count, *tensor.shape[1:]))


def unstacked(tensor: GgufTensor) -> Iterator[GgufTensor]:
    count, *shape = tensor.shape
    if not shape or count > MAX_EXPERTS:
        refuse_shape(tensor, f"stack of up to {MAX_EXPERTS} experts")
    step = len(data_of(tensor)) // count
    for index in range(count):
        expert = replace(tensor, offset=tensor.offset + index * step, shape=tuple(shape))
        yield replace(expert, factors=(expert.factors[index],)) if isinstance(expert, ScaledTensor) else expert


def _scaled(weight: GgufTensor, scale: GgufTensor) -> ScaledTensor:
    count = math.prod(weight.shape[:-2])
    if len(weight.shape) not in (2, 3) or scale.shape != (count,) or count > MAX_EXPERTS:
        refuse_shape(scale, f"scale of {weight.name!r}, which has the shape {list(weight.shape)}")
    stored = weight_of(scale)
    assert isinstance(stored, Tensor)
    factors = tuple(stored.floats())
    if not all(abs(factor) < MAX_FACTOR for factor in factors):
        raise CheckpointError(f"{scale.file.path}: {scale.name!r} is not a usable number. The file is damaged")
    return ScaledTensor(weight.name, weight.file, weight.offset, weight.type, weight.shape, factors)


def with_scales(tensors: Mapping[str, GgufTensor], own: Collection[str]) -> dict[str, GgufTensor]:
    """Joins each `X.scale` to its `X.weight`, except those that end in a family's `own` names.

    An `X.input_scale` is dropped. It says how to round activations to 8 or 4 bits, and ours are finer.
    """
    joined = dict(tensors)
    for name, tensor in tensors.items():
        stem, _, suffix = name.rpartition(".")
        if suffix not in ("scale", "input_scale") or f"{stem}.weight" not in tensors or name.split(".", 2)[-1] in own:
            continue
        del joined[name]
        if suffix == "scale":
            joined[f"{stem}.weight"] = _scaled(tensors[f"{stem}.weight"], tensor)
    return joined


def _encoding_of(kind: TensorType, columns: int) -> Encoding:
    if kind.number:
        return Encoding(kind.number)
    if kind.blocks:
        return kind.blocks.encoding
    return Encoding("float32", 8, -(-columns // GROUP_MULTIPLE) * GROUP_MULTIPLE, e4m3=True)


def weight_of(tensor: GgufTensor, order: list[int] | None = None) -> Tensor | Matrix:
    """Returns a Matrix for two dimensions, and otherwise a Tensor. `order` lists the stored rows as wanted."""
    data, kind, shape = data_of(tensor), TYPES[tensor.type], tensor.shape
    row_bytes = len(data) // shape[0]

    def rows(first: int, count: int) -> memoryview:
        if order is None:
            return data[first * row_bytes : (first + count) * row_bytes]
        return memoryview(b"".join(data[row * row_bytes :][:row_bytes] for row in order[first : first + count]))

    def read(first: int, count: int) -> dict[str, View]:
        if kind.number:
            return {"floats": View(rows(first, count), shape[1], 1)}
        if kind.blocks:
            return {"blocks": View(kind.prepare(rows(first, count)), row_bytes, 1)}
        return {"words": View(rows(first, count), row_bytes // 4, 1), "scales": _ONES}

    factors = tensor.factors if isinstance(tensor, ScaledTensor) else (1.0,)
    if len(shape) == 2:
        encoding = _encoding_of(kind, shape[1])
        encoding = replace(encoding, factor=encoding.factor * factors[0])
        group = WHOLE_ROW if encoding.e4m3 else encoding.group
        return Matrix(shape, encoding, read, (tensor.file,), code_bits=8, group_size=group, blocks=kind.blocks)
    if not kind.number or math.prod(shape[1:-1]) != 1 or factors != (1.0,):
        refuse_shape(tensor, f"matrix of {kind.name}")
    return Tensor(tensor.name, tensor.file, rows(0, shape[0]), kind.number, kind.block_bytes, shape, row_major(shape))
