"""A model in GGUF, whole or split."""

import math
import re
from pathlib import Path

from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import FETCH_AGAIN
from tokenloom.checkpoint.gguf_families import FAMILIES, Family
from tokenloom.checkpoint.gguf_file import GgufFile, GgufTensor, read_gguf_file
from tokenloom.checkpoint.gguf_types import TYPES, UNREAD
from tokenloom.checkpoint.layout import gguf_parts
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.checkpoint.tensor import Tensor, check_apart
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _read_parts(path: Path) -> GgufFile:
    paths = [path.with_name(name) for name in gguf_parts(path.name)]
    first, *others = parts = [read_gguf_file(path) for path in paths]
    first.metadata.choice("general.architecture", among=FAMILIES)  # says more than a tensor of another family would
    for path, part in zip(paths, parts, strict=True):
        extents = [(tensor.offset, len(_data(tensor)), name) for name, tensor in part.tensors.items()]
        check_apart(path, extents, part.metadata.count("general.alignment", default=32))
    if (first.metadata.get("split.count") or 1) != len(paths):
        raise CheckpointError(
            f"{paths[0]} says that it is one of {first.metadata.get('split.count')} parts, but its name does not. "
            "Keep the parts' names, such as model-00001-of-00002.gguf"
        )
    tensors = dict(first.tensors)
    for index, part in enumerate(others, 1):
        if part.metadata.get("split.no") != index or part.tensors.keys() & tensors.keys():
            raise CheckpointError(f"{paths[index]} is not part {index + 1} of this model. The parts may be mixed up")
        tensors |= part.tensors
    return GgufFile(first.metadata, tensors)


def _data(tensor: GgufTensor) -> memoryview:
    """Checked to be a vector or a matrix, and to lie within the file."""
    where = f"{tensor.file.path}: {tensor.name!r}"
    if tensor.type not in TYPES:
        raise CheckpointError(
            f"{where} has the type {UNREAD.get(tensor.type, tensor.type)}, which Tokenloom does not read. "
            f"Choose a file made of {', '.join(each.name for each in TYPES.values())}"
        )
    kind = TYPES[tensor.type]
    rows, columns, *more = (*tensor.shape, 1, 1)
    if not tensor.shape or not rows * columns or math.prod(more) != 1 or columns % kind.block:
        raise CheckpointError(f"{where} has the shape {list(tensor.shape)}, which is no matrix of {kind.name}")
    end = tensor.offset + rows * columns // kind.block * kind.block_bytes
    if end > len(tensor.file.bytes):
        raise CheckpointError(
            f"{tensor.file.path} is cut off: it has {len(tensor.file.bytes)} bytes, but {tensor.name!r} ends at {end}. "
            f"The download may be incomplete. {FETCH_AGAIN}"
        )
    return tensor.file.bytes[tensor.offset : end]


def _weight(tensor: GgufTensor, data: memoryview, order: list[int] | None) -> Tensor | Matrix:
    kind, height = TYPES[tensor.type], tensor.shape[0]
    row_bytes = len(data) // height

    def rows(first: int, count: int) -> memoryview:
        if order is None:
            return data[first * row_bytes : (first + count) * row_bytes]
        return memoryview(b"".join(data[row * row_bytes :][:row_bytes] for row in order[first : first + count]))

    def read(first: int, count: int) -> dict[str, View]:
        if not kind.fields:
            return {"floats": View(rows(first, count), tensor.shape[1], 1)}
        return {"blocks": View(rows(first, count), row_bytes, 1)}

    if len(tensor.shape) == 1:
        return Tensor(tensor.name, tensor.file, rows(0, height), kind.encoding.number, row_bytes, (height,), (1,))
    shape = (height, tensor.shape[1])
    return Matrix(
        shape, kind.encoding, read, (tensor.file,), code_bits=8, group_size=kind.encoding.group, blocks=kind.blocks
    )


def _translate(family: Family, config: Config, tensor: GgufTensor) -> tuple[str, Tensor | Matrix]:
    data, name, order = _data(tensor), tensor.name, None
    if match := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name):
        layer, part, suffix = match.groups()
        renamed = ({"output": "lm_head", **family.names} if layer is None else family.layer_names).get(part)
        if renamed:
            name = f"{'' if layer is None else f'{family.layer_prefix}.{layer}.'}{renamed}.{suffix}"
        if part in family.row_orders:
            undo, heads = family.row_orders[part]
            try:
                order = undo(tensor.shape[0], config.count(heads))
            except ValueError:
                raise CheckpointError(
                    f"{tensor.file.path}: the rows of {tensor.name!r} do not divide among its heads"
                ) from None
    return name, _weight(tensor, data, order)


def read_gguf(path: Path) -> Checkpoint:
    file = _read_parts(path)
    metadata = file.metadata
    name = metadata.choice("general.architecture", among=FAMILIES)
    if metadata.get("general.type") == "adapter" or "token_embd.weight" not in file.tensors:
        raise CheckpointError(
            f"{path} has no tensor 'token_embd.weight'. It may be an adapter, a projector or a vocabulary"
        )
    shared = {"vocab_size": file.tensors["token_embd.weight"].shape[0], "tie_word_embeddings": True}
    config = Config(path, {"model_type": name, **shared, **FAMILIES[name].config(metadata, file.tensors)})
    tensors = dict(_translate(FAMILIES[name], config, tensor) for tensor in file.tensors.values())
    generation = Config(path, {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()})
    return Checkpoint(config, generation, Weights(path, tensors), metadata)
