"""A model in GGUF, whole or split."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import FETCH_AGAIN
from tokenloom.checkpoint.gguf_families import FAMILIES, Family
from tokenloom.checkpoint.gguf_file import GgufFile, GgufTensor, read_gguf_file
from tokenloom.checkpoint.gguf_types import TYPES, UNREAD
from tokenloom.checkpoint.layout import gguf_parts
from tokenloom.checkpoint.matrix import Matrix, View
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_WORD_TYPES = {"words": np.uint32, "scales": np.uint16, "offsets": np.uint16}


def _read_parts(path: Path) -> GgufFile:
    paths = [path.with_name(name) for name in gguf_parts(path.name)]
    first, *others = map(read_gguf_file, paths)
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


def _stored_rows(tensor: GgufTensor) -> Any:
    """[rows, bytes], checked to lie within the file. A vector has an element a row."""
    where = f"{tensor.file.path}: {tensor.name!r}"
    if tensor.type not in TYPES:
        raise CheckpointError(
            f"{where} has the type {UNREAD.get(tensor.type, tensor.type)}, which Tokenloom does not read. "
            f"Choose a file made of {', '.join(each.name for each in TYPES.values())}"
        )
    kind = TYPES[tensor.type]
    rows, columns, *more = (*tensor.shape, 1, 1)
    if not rows * columns or math.prod(more) != 1 or columns % kind.block:
        raise CheckpointError(f"{where} has the shape {list(tensor.shape)}, which is no matrix of {kind.name}")
    end = tensor.offset + rows * columns // kind.block * kind.block_bytes
    if end > len(tensor.file.bytes):
        raise CheckpointError(
            f"{tensor.file.path} is cut off: it has {len(tensor.file.bytes)} bytes, but {tensor.name!r} ends at {end}. "
            f"The download may be incomplete. {FETCH_AGAIN}"
        )
    return np.frombuffer(tensor.file.bytes[tensor.offset : end], np.uint8).reshape(rows, -1)


def _weight(tensor: GgufTensor, stored: Any, order: Any) -> Tensor | Matrix:
    kind = TYPES[tensor.type]
    if len(tensor.shape) < 2:
        data = (stored if order is None else stored[order]).ravel().data
        return Tensor(tensor.name, tensor.file, data, kind.encoding.number, kind.block_bytes, (len(stored),), (1,))

    def read(first: int, count: int) -> dict[str, View]:
        rows = stored[first : first + count] if order is None else stored[order[first : first + count]]
        if kind.split is None:
            return {"floats": View.of(rows.view(f"<u{kind.block_bytes}"))}
        return {
            name: View.of(np.ascontiguousarray(values).reshape(count, -1).view(_WORD_TYPES.get(name, np.uint8)))
            for name, values in kind.split(rows.reshape(-1, kind.block_bytes)).items()
        }

    shape = (tensor.shape[0], tensor.shape[1])
    return Matrix(shape, kind.encoding, read, (tensor.file,), code_bits=8, group_size=kind.encoding.group)


def _translate(family: Family, config: Config, tensor: GgufTensor) -> tuple[str, Tensor | Matrix]:
    stored, name, order = _stored_rows(tensor), tensor.name, None
    if match := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name):
        layer, part, suffix = match.groups()
        renamed = ({"output": "lm_head", **family.names} if layer is None else family.layer_names).get(part)
        if renamed:
            name = f"{'' if layer is None else f'{family.layer_prefix}.{layer}.'}{renamed}.{suffix}"
        if part in family.row_orders:
            undo, heads = family.row_orders[part]
            try:
                order = undo(len(stored), config.count(heads))
            except ValueError:
                raise CheckpointError(
                    f"{tensor.file.path}: the rows of {tensor.name!r} do not divide among its heads"
                ) from None
    return name, _weight(tensor, stored, order)


def read_gguf(path: Path) -> Checkpoint:
    file = _read_parts(path)
    metadata = file.metadata
    if metadata.get("general.type") == "adapter" or "token_embd.weight" not in file.tensors:
        raise CheckpointError(
            f"{path} has no tensor 'token_embd.weight'. It may be an adapter, a projector or a vocabulary"
        )
    name = metadata.choice("general.architecture", among=FAMILIES)
    shared = {"vocab_size": (*file.tensors["token_embd.weight"].shape, 0)[0], "tie_word_embeddings": True}
    config = Config(path, {"model_type": name, **shared, **FAMILIES[name].config(metadata, file.tensors)})
    tensors = dict(_translate(FAMILIES[name], config, tensor) for tensor in file.tensors.values())
    generation = Config(path, {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()})
    return Checkpoint(config, generation, Weights(path, tensors), metadata)
