"""Measures, crops, merges and splits transformers' caches. Only plain ones are ever taken apart."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer


def _tensors(value: object, seen: set[int]) -> Iterator[Tensor]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, seen)
    elif hasattr(value, "__dict__") and not isinstance(value, type | torch.nn.Module):
        yield from _tensors(vars(value), seen)


def size_of(cache: object) -> int:
    return sum(tensor.nbytes for tensor in _tensors(cache, set()))


def is_plain(cache: Any, length: int) -> bool:
    """Whether a cache is plain: a key and a value for every token in every layer, and nothing else."""
    if type(cache) is not DynamicCache or not all(type(layer) is DynamicLayer for layer in cache.layers):
        return False
    held = [getattr(layer, name) for layer in cache.layers for name in ("keys", "values")]
    whole = all(each is not None and each.ndim == 4 and each.shape[::2] == (1, length) for each in held)
    return bool(held) and whole and size_of(cache) == sum(each.nbytes for each in held)


def cropped(cache: Any, length: int) -> Any:
    """Returns a shorter cache on the same memory. That is safe because a plain layer grows by making new tensors."""
    result = copy.copy(cache)
    result.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in result.layers:
        layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
    return result


def merged(caches: Sequence[Any], lengths: Sequence[int]) -> Any:
    """Merges caches into one batch, padded on the left. It empties them as it goes, so only a layer is held twice."""
    longest = max(lengths)
    result = cropped(caches[0], 0)
    for index, layer in enumerate(result.layers):
        for name in ("keys", "values"):
            like = getattr(layer, name)
            batch = like.new_zeros(len(caches), like.shape[1], longest, like.shape[3])
            for row, cache, length in zip(batch, caches, lengths, strict=True):
                row[:, longest - length :] = getattr(cache.layers[index], name)[0]
                setattr(cache.layers[index], name, None)
            setattr(layer, name, batch)
    return result


def split(batch: Any, lengths: Sequence[int]) -> list[Any]:
    """Undoes `merged`. The rows are copied, or one that waits would keep all the others' memory."""
    caches = [cropped(batch, 0) for _ in lengths]
    for index, layer in enumerate(batch.layers):
        for name in ("keys", "values"):
            for row, cache, length in zip(getattr(layer, name), caches, lengths, strict=True):
                setattr(cache.layers[index], name, row[None, :, -length:].clone())
            setattr(layer, name, None)
    return caches
