"""Launches paged attention for one layer of a step."""

import torch
from torch import Tensor
from triton import next_power_of_2

from tokenloom.backends.memory import PAGE_TOKENS
from tokenloom.backends.torch.batch import BLOCK_TOKENS, Batch
from tokenloom.backends.torch.kernels import paged, start
from tokenloom.backends.torch.ops import Mixer
from tokenloom.models.architecture import Attention

PROGRAMS = 256  # lone tokens split their keys until there are so many: two for each of an H100's multiprocessors
_MOST_SPLITS = 32
_LEAST_DOT = 16  # rows and columns
_HEADS_TAKEN_IN = 8


def attend(qkv: Tensor, attention: Attention, mixer: Mixer, turns: Tensor | None, batch: Batch) -> Tensor:
    """Products are in the cache's type, unless the model works in float32."""
    tokens, heads, key_heads, dim = len(qkv), attention.heads, attention.key_heads, attention.head_dim
    block_d = max(_LEAST_DOT, next_power_of_2(dim))
    queries = qkv.new_empty(tokens, heads, dim, dtype=qkv.dtype if qkv.dtype == torch.float32 else mixer.cache.dtype)
    out, (keys, values) = qkv.new_empty(tokens, heads * dim), mixer.cache
    start(
        paged.take_in,
        (tokens, -(-heads // _HEADS_TAKEN_IN)),
        *(qkv, turns, batch.slots, queries, keys, values, attention.scale),
        *(heads, key_heads, dim, attention.interleaved, _HEADS_TAKEN_IN, block_d),
    )
    # These keep the tiles in registers, and within the 99 KB of shared memory that smaller cards have.
    wide = queries.dtype == torch.float32
    block_k = _LEAST_DOT if wide else min(64, max(_LEAST_DOT, 8192 // block_d))

    def launch(rows: Tensor, counts: Tensor | None, splits: int, partials: Tensor | None) -> None:
        each, together = (1, _LEAST_DOT) if counts is None else (BLOCK_TOKENS, 1)
        start(
            paged.attend,
            (len(rows), key_heads * -(-heads // key_heads // together), splits),
            *(queries, keys, values, mixer.slopes, out, partials, rows, counts),
            *(batch.positions, batch.page_starts, batch.pages),
            *(heads, key_heads, dim, PAGE_TOKENS, each, together, block_k, block_d),
            warps=8 if wide or block_d > 128 else 4,
            stages=1 if wide else 2,
        )

    if len(batch.block_rows):
        launch(batch.block_rows, batch.block_counts, 1, None)
    if singles := len(batch.singles):
        splits = min(_MOST_SPLITS, next_power_of_2(-(-PROGRAMS // (singles * key_heads))))
        partials = qkv.new_empty(singles, heads, splits, block_d + 4, dtype=torch.float32) if splits > 1 else None
        launch(batch.singles, None, splits, partials)
        if partials is not None:
            start(paged.merge, (singles, heads), partials, out, batch.singles, heads, dim, splits, block_d)
    return out
