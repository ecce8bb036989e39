"""A GGUF tensor's bytes, its parts, and the weight that it holds."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from tokenloom.checkpoint.gguf_file import GgufTensor
from tokenloom.checkpoint.gguf_types import TYPES, UNREAD
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.checkpoint.tensor import Tensor, row_major
from tokenloom.errors import CheckpointError

MAX_EXPERTS = 4096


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
    if not tensor.shape or not all(tensor.shape) or (kind.fields and (1, *tensor.shape[1:])[-1] % kind.block):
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
    for offset in range(tensor.offset, tensor.offset + count * step, step):
        yield GgufTensor(tensor.name, tensor.file, offset, tensor.type, tuple(shape))


def weight_of(tensor: GgufTensor, order: list[int] | None = None) -> Tensor | Matrix:
    """Returns a Matrix for two dimensions, and otherwise a Tensor. `order` lists the stored rows as wanted."""
    data, kind, shape = data_of(tensor), TYPES[tensor.type], tensor.shape
    row_bytes = len(data) // shape[0]

    def rows(first: int, count: int) -> memoryview:
        if order is None:
            return data[first * row_bytes : (first + count) * row_bytes]
        return memoryview(b"".join(data[row * row_bytes :][:row_bytes] for row in order[first : first + count]))

    def read(first: int, count: int) -> dict[str, View]:
        if not kind.fields:
            return {"floats": View(rows(first, count), shape[1], 1)}
        return {"blocks": View(kind.prepare(rows(first, count)), row_bytes, 1)}

    if len(shape) == 2:
        group = kind.encoding.group
        return Matrix(shape, kind.encoding, read, (tensor.file,), code_bits=8, group_size=group, blocks=kind.blocks)
    if kind.fields or math.prod(shape[1:-1]) != 1:
        refuse_shape(tensor, f"matrix of {kind.name}")
    number = kind.encoding.number
    return Tensor(tensor.name, tensor.file, rows(0, shape[0]), number, kind.block_bytes, shape, row_major(shape))
