"""Reads a GGUF model, whole or split, into Transformers' config fields and tensor names."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tokenloom.checkpoint import pooling
from tokenloom.checkpoint.checkpoint import Checkpoint, DraftHeadError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_choice import ASSISTANT
from tokenloom.checkpoint.gguf_file import GgufFile, GgufTensor, gguf_parts, read_gguf_file
from tokenloom.checkpoint.gguf_mapping import GgufMapping
from tokenloom.checkpoint.gguf_metadata import Metadata
from tokenloom.checkpoint.gguf_types import TYPES
from tokenloom.checkpoint.gguf_weights import data_of, rows_of, unstacked, weight_of, with_scales
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.ollama.blobs import as_llama_cpps
from tokenloom.checkpoint.tensor import Tensor, check_apart
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError

_NAME = re.compile(r"(?:blk\.([0-9]{1,9})\.)?((?:shortconv\.)?\w+)(.*)")
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_parts(path: Path, architectures: Collection[str], heads: Collection[str] = ()) -> GgufFile:
    """Reads a file of one of the `architectures`. One of the `heads` is refused as no model."""
    parts = [read_gguf_file(path.with_name(name)) for name in gguf_parts(path.name)]
    file = joined(parts, architectures, heads)
    for part in parts:
        # A tensor of another type is refused when it is read, which one of a drafting head need not be.
        known = (each for each in file.tensors.values() if each.file.path == part.metadata.path and each.type in TYPES)
        extents = [(each.offset, len(data_of(each)), each.name) for each in known]
        alignment = part.metadata.count("general.alignment", default=32)
        check_apart(part.metadata.path, extents, alignment if len(extents) == len(part.tensors) else math.inf)
    return file


def joined(parts: list[GgufFile], architectures: Collection[str], heads: Collection[str] = ()) -> GgufFile:
    """Makes one file of a model's parts, from their headers alone."""
    (first, *others), paths = parts, [part.metadata.path for part in parts]
    if first.metadata.get("general.architecture") in heads:
        raise DraftHeadError.at(paths[0])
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
    file = as_llama_cpps(replace(first, tensors=tensors))
    # This refusal says more than one about a tensor of another family would.
    file.metadata.choice("general.architecture", among=architectures)
    return file


class Piece(NamedTuple):
    """Some rows of a stored tensor, under Transformers' `name`. `order` lists them as Transformers has them."""

    name: str
    tensor: GgufTensor
    order: list[int] | None = None


def _in_order(family: type[GgufMapping], config: Config, part: str, name: str, tensor: GgufTensor) -> Piece:
    if part in family.gguf_shapes:
        tensor = replace(tensor, shape=family.gguf_shapes[part](tensor.shape))
    if part not in family.gguf_row_orders:
        return Piece(name, tensor)
    undo, heads = family.gguf_row_orders[part]
    try:
        return Piece(name, tensor, undo(tensor.shape[0], config.count(heads)))
    except ValueError:
        raise CheckpointError(
            f"{tensor.file.path}: the rows of {tensor.name!r} do not divide among its heads"
        ) from None


def _renamed(names: Mapping[str, str], part: str, suffix: str) -> str | None:
    if part in names and suffix in (".weight", ".bias"):
        return names[part] + suffix
    return names.get(part + suffix)


def _layer_parts(
    family: type[GgufMapping], config: Config, layer: int, part: str, tensor: GgufTensor
) -> Iterator[tuple[str, int, GgufTensor]]:
    """Takes stacked experts and fused matrices apart. Yields each part's GGUF name, its expert's index and the part."""
    is_stack = part.endswith("_exps") and tensor.name.endswith((".weight", ".bias"))
    for expert, whole in enumerate(unstacked(tensor) if is_stack else [tensor]):
        heights, first = family.gguf_split(config, layer, part, whole.shape[0]), 0
        if not heights:
            yield part, expert, whole
        for name, height in heights.items():
            yield name, expert, rows_of(whole, first, height)
            first += height


def pieces(family: type[GgufMapping], config: Config, tensor: GgufTensor) -> Iterator[Piece]:
    """Yields a tensor's parts, as they lie in it. An unknown one keeps its name, and is refused as left over."""
    if re.fullmatch(r"blk\.\d+\.ffn_(gate|up|down)\.\d+\.weight", tensor.name):
        raise CheckpointError(f"{tensor.file.path} stores its experts as GGUF did before April 2024. Get a newer file")
    match = _NAME.fullmatch(tensor.name)
    layer, part, suffix = match.groups() if match else (None, "", "")
    if layer is None:
        yield Piece(_renamed({"output": "lm_head", **family.tensor_names}, part, suffix) or tensor.name, tensor)
        return
    for name, expert, each in _layer_parts(family, config, int(layer), part, tensor):
        renamed = _renamed(family.layer_names, name, suffix)
        full = f"{family.layer_prefix}.{layer}.{renamed.format(expert)}" if renamed else tensor.name
        yield _in_order(family, config, name, full, each)


def _translate(family: type[GgufMapping], config: Config, tensor: GgufTensor) -> Iterator[tuple[str, Tensor | Matrix]]:
    return ((name, weight_of(each, order)) for name, each, order in pieces(family, config, tensor))


def _weights(family: type[GgufMapping], config: Config, metadata: Metadata) -> Weights:
    unused = range(metadata.layers(), metadata.count("block_count"))
    tensors: dict[str, Tensor | Matrix] = {}
    for stored, tensor in with_scales(metadata.tensors, family.layer_names).items():
        match = _NAME.fullmatch(stored)
        if stored in metadata.taken or (match and match[1] and int(match[1]) in unused):
            continue
        for name, weight in _translate(family, config, tensor):
            if tensors.setdefault(name, weight) is not weight and name != stored:
                raise CheckpointError(f"{metadata.path}: {stored!r} holds {name!r}, and so does another tensor")
    return Weights(metadata.path, tensors, conversions=family.gguf_conversions)


def draft_weights(family: type[GgufMapping], config: Config, file: GgufFile) -> Weights:
    """Reads the block that follows the model's last as Transformers' "mtp" tensors."""
    index = config.count("num_hidden_layers")
    block, layer = f"blk.{index}.", f"{family.layer_prefix}.{index}."
    tensors: dict[str, Tensor | Matrix] = {}
    for stored, tensor in with_scales(file.tensors, family.layer_names).items():
        if stored.startswith(block) and (own := family.draft_names.get(stored.removeprefix(block))):
            tensors[own] = weight_of(tensor)
        elif stored.startswith(block):
            translated = _translate(family, config, tensor)
            tensors |= {name.replace(layer, "mtp.layers.0."): weight for name, weight in translated}
    return Weights(file.metadata.path, tensors, conversions=family.gguf_conversions)


def read_gguf(path: Path, families: Mapping[str, type[GgufMapping]]) -> Checkpoint:
    """Reads the model with the mapping that `families` has for its `general.architecture`."""
    return checkpoint_of(read_parts(path, families, heads=[ASSISTANT]), families)


def _read_config(
    file: GgufFile, families: Mapping[str, type[GgufMapping]]
) -> tuple[type[GgufMapping], Config, Metadata]:
    metadata, path = file.metadata, file.metadata.path
    name = metadata.get("general.architecture")
    if metadata.get(f"{name}.nextn_predict_layers") and not any(each.startswith("blk.0.") for each in file.tensors):
        raise DraftHeadError.at(path)
    if metadata.get("general.type") == "adapter" or "token_embd.weight" not in file.tensors:
        raise CheckpointError(
            f"{path} has no tensor 'token_embd.weight'. It may be an adapter, a projector or a vocabulary"
        )
    shared = {"vocab_size": file.tensors["token_embd.weight"].shape[0], "tie_word_embeddings": True}
    family, own = families[name], Metadata(file, name)
    config = Config(path, shared | {"model_type": family.model_type} | family.gguf_config(own))
    own.finish()
    return family, config, own


def check_header(file: GgufFile, families: Mapping[str, type[GgufMapping]]) -> None:
    """Refuses a model for its metadata or the types of its tensors. Only those that RoPE needs are read."""
    _, _, own = _read_config(file, families)
    for name, tensor in file.tensors.items():
        match = _NAME.fullmatch(name)
        if tensor.type not in TYPES and not (match and match[1] and int(match[1]) >= own.layers()):
            data_of(tensor)


def checkpoint_of(file: GgufFile, families: Mapping[str, type[GgufMapping]]) -> Checkpoint:
    family, config, own = _read_config(file, families)
    metadata, path = file.metadata, file.metadata.path
    sampling = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in SAMPLING.items()}
    generation = Config(path, sampling | {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens")})
    read_draft_weights = partial(draft_weights, family, config, file)
    weights = _weights(family, config, own)
    return Checkpoint(config, generation, weights, metadata, read_draft_weights, pooling.read_gguf(file, own))
