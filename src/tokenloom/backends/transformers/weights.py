"""Gives transformers a checkpoint's tensors. It never sees the files, so it unpickles and fetches nothing."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tokenloom.checkpoint.tensor import FLOAT_TYPES, MappedFile, Tensor
from tokenloom.checkpoint.weights import MISMATCH
from tokenloom.errors import CheckpointError
from tokenloom.system.files import open_shared
from tokenloom.system.mapping import map_file

_OLD_BUFFERS = re.compile(r"\.(masked_bias|causal_mask|inv_freq|position_ids|(attn|attention)\.bias)$")
_NOT_TEXT = re.compile(r"vision|visual|image|audio|multi_?modal|projector|vqmodel")


def skeleton(config: Any) -> Any:
    """Builds the model with no memory behind its weights."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]


def vocab_size(model: Any) -> int:
    """Counts the tokens that the model can both read and predict."""
    stated: int = model.config.get_text_config(decoder=True).vocab_size
    return min(stated, getattr(model.get_output_embeddings(), "out_features", stated))


def stored_type(origin: Path, tensors: Mapping[str, Tensor]) -> torch.dtype:
    """Returns the float type that most of the weights are stored in."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.size if tensor.dtype in FLOAT_TYPES else 0
    if not sizes.total():
        raise CheckpointError(f"{origin} has no weights in {', '.join(FLOAT_TYPES)}")
    dtype: torch.dtype = getattr(torch, sizes.most_common(1)[0][0])
    return dtype


def check_size(origin: Path, parameters: int, tensors: Mapping[str, Tensor]) -> None:
    """Refuses a config that is far larger than its weights, before transformers allocates and fills the rest."""
    if parameters > 2 * (stored := sum(tensor.size for tensor in tensors.values())):
        raise CheckpointError(f"{origin} has {stored:,} weights, but the config calls for {parameters:,}. {MISMATCH}")


def _private_map(file: MappedFile) -> torch.Tensor:
    """Maps a file copy-on-write, since some models write to their weights."""
    with open_shared(file.path) as opened:
        return torch.frombuffer(map_file(opened, "copy"), dtype=torch.uint8)


def _view(tensor: Tensor, whole: torch.Tensor) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype)
    if not tensor.size:
        return torch.empty(tensor.shape, dtype=dtype)
    start = np.frombuffer(tensor.data, np.uint8).ctypes.data - np.frombuffer(tensor.file.bytes, np.uint8).ctypes.data
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    data = whole[start : start + count * tensor.item_bytes]
    return (data.clone() if start % tensor.item_bytes else data).view(dtype).as_strided(tensor.shape, tensor.strides)


def _check_report(origin: Path, report: Mapping[str, Any], text_part: bool) -> None:
    if missing := report["missing_keys"]:
        raise CheckpointError(f"{origin} has no tensor {min(missing)!r}. {MISMATCH}")
    if mismatched := report["mismatched_keys"]:
        name, found, wanted = min(mismatched)
        raise CheckpointError(
            f"{origin}: {name!r} has the shape {list(found)}, but the config calls for {list(wanted)}. {MISMATCH}"
        )
    surplus = [name for name in report["unexpected_keys"] if not _OLD_BUFFERS.search(name)]
    if surplus := [name for name in surplus if not (text_part and _NOT_TEXT.search(name))]:
        raise CheckpointError(
            f"{origin} has {len(surplus)} tensors that the config does not call for, such as {min(surplus)!r}. "
            f"{MISMATCH}"
        )


def fill(
    empty: Any, origin: Path, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device, text_part: bool
) -> Any:
    """Loads a model like `empty` into memory of its own. With `text_part`, vision and audio weights are ignored."""
    maps = {file: _private_map(file) for file in {tensor.file for tensor in tensors.values()}}
    model, report = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict={name: _view(tensor, maps[tensor.file]) for name, tensor in tensors.items()},
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that they are in the report
        local_files_only=True,
        trust_remote_code=False,
        use_kernels=False,
    )
    _check_report(origin, report, text_part)
    model.requires_grad_(False).to(device)
    mapped = {whole.data_ptr() for whole in maps.values()}
    for held in (*model.parameters(), *model.buffers()):
        if held.untyped_storage().data_ptr() in mapped:
            held.data = held.data.clone(memory_format=torch.contiguous_format)
    return model
