"""Chooses the keys that a token attends to, in Qwen4's sparse attention."""

import torch
from torch import Tensor

from tokenloom.backends.torch.constants import HeadParams
from tokenloom.backends.torch.functions import angles, normalise, rotate
from tokenloom.models.architecture import Indexer


def chosen_keys(queries: Tensor, keys: Tensor, indexer: Indexer, heads: HeadParams) -> Tensor | None:
    """Returns [sequences, queries, keys], which is false for the runs that are left out, or None if none can be.

    Both are as they were projected, and the queries are at the keys' last positions.
    """
    length, ratio, (query_gain, key_gain) = keys.shape[1], indexer.ratio, heads.index_gains
    if length // ratio <= indexer.budget // ratio:
        return None
    places = torch.arange(length, device=keys.device)
    positions, starts = places[length - queries.shape[1] :], places[: length - ratio + 1 : ratio]
    queries = normalise(queries.unflatten(-1, (indexer.heads, indexer.dim)), indexer.query_norm, query_gain)
    means = keys[:, : len(starts) * ratio].unflatten(1, (-1, ratio)).mean(2, keepdim=True)
    runs = rotate(normalise(means, indexer.key_norm, key_gain), angles(starts, heads))[:, :, 0]
    scores = torch.einsum("sqhd,srd->sqhr", rotate(queries, angles(positions, heads)), runs).relu().sum(2)
    unfinished = starts + ratio > positions[:, None] + 1
    best = scores.masked_fill(unfinished, -1).argsort(stable=True, descending=True)[..., : indexer.budget // ratio]
    chosen = unfinished.expand_as(scores).scatter(-1, best, True).repeat_interleave(ratio, -1)
    return torch.cat([chosen, chosen.new_ones(*chosen.shape[:2], length % ratio)], -1)
