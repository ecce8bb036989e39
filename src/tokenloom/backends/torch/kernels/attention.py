"""Launches paged attention for one layer of a step."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import next_power_of_2

from tokenloom.backends.stages import PAGE_TOKENS
from tokenloom.backends.torch.batch import BLOCK_TOKENS, Batch
from tokenloom.backends.torch.kernels import paged, start
from tokenloom.backends.torch.ops import PagedLayer
from tokenloom.models.architecture import Attention

PROGRAMS = 256  # lone tokens split their keys until there are so many: two for each of an H100's multiprocessors
_MOST_SPLITS = 32
_LEAST_DOT = 16  # rows and columns
_PREPARED_HEADS = 8


@dataclass(frozen=True)
class QkvLayout:
    """Where a token's heads lie in its row of qkv."""

    width: int
    query_stride: int
    key_stride: int
    keys: int
    values: int


def _layout(width: int, attention: Attention) -> QkvLayout:
    dim = attention.head_dim
    if attention.interleaved:
        return QkvLayout(width, 3 * dim, 3 * dim, dim, 2 * dim)
    stride = dim * (1 + attention.gated)
    keys = attention.heads * stride
    return QkvLayout(width, stride, dim, keys, keys if attention.values_are_keys else keys + attention.key_heads * dim)


def _prepare(
    qkv: Tensor, attention: Attention, mixer: PagedLayer, rope: Tensor | None, batch: Batch, dtype: torch.dtype
) -> Tensor:
    """Applies norms and RoPE, writes the keys and values to the cache, and returns the queries."""
    tokens, heads, dim = len(qkv), attention.heads, attention.head_dim
    queries = qkv.new_empty(tokens, heads, dim, dtype=dtype if dtype == torch.float32 else mixer.cache.dtype)
    slots, block = batch.pagings[bool(mixer.heads.window)].slots, max(_LEAST_DOT, next_power_of_2(dim))
    norms = attention.query_norm, attention.key_norm, attention.value_norm
    start(
        paged.prepare,
        (tokens, -(-heads // _PREPARED_HEADS)),
        *(qkv, rope, None if attention.source else slots, queries, *mixer.cache, attention.scale),
        *(*mixer.heads.gains, *(norm.epsilon if norm else None for norm in norms)),
        *(heads, attention.key_heads, dim, 0 if rope is None else rope.shape[1], _layout(qkv.shape[1], attention)),
        *(_PREPARED_HEADS, block),
    )
    return queries


def _blocks(batch: Batch, size: int) -> tuple[Tensor, Tensor]:
    """Cuts the batch's blocks to `size` tokens. Pieces past a block's end repeat its last token."""
    if size == BLOCK_TOKENS:
        return batch.block_rows, batch.block_counts
    rows, counts = batch.block_rows[:, None], batch.block_counts[:, None]
    offsets = torch.arange(0, BLOCK_TOKENS, size, dtype=rows.dtype, device=rows.device).minimum(counts - 1)
    return (rows + offsets).flatten(), (counts - offsets).clamp(max=size).flatten()


def attend(
    qkv: Tensor, attention: Attention, mixer: PagedLayer, rope: Tensor | None, batch: Batch, dtype: torch.dtype
) -> Tensor:
    """Runs one layer's attention for a model that works in `dtype`. Products are in float32, or the cache's type."""
    heads, key_heads, dim, own = attention.heads, attention.key_heads, attention.head_dim, mixer.heads
    block_d, paging = max(_LEAST_DOT, next_power_of_2(dim)), batch.pagings[bool(own.window)]
    queries = _prepare(qkv, attention, mixer, rope, batch, dtype)
    out = qkv.new_empty(len(qkv), heads * dim, dtype=dtype)
    gated, row = qkv if attention.gated else None, _layout(qkv.shape[1], attention)
    # These keep the tiles in registers, and within the 99 KB of shared memory that smaller GPUs have.
    wide = queries.dtype == torch.float32
    block_k = _LEAST_DOT if wide else min(64, max(_LEAST_DOT, 8192 // block_d))
    block_q = BLOCK_TOKENS if block_d * queries.element_size() <= 512 else _LEAST_DOT

    def launch(rows: Tensor, counts: Tensor | None, splits: int, partials: Tensor | None) -> None:
        each, together = (1, _LEAST_DOT) if counts is None else (block_q, 1)
        start(
            paged.attend,
            (len(rows), key_heads * -(-heads // key_heads // together), splits),
            *(queries, *mixer.cache, own.slopes, own.sinks, gated, out, partials, rows, counts),
            *(batch.positions, batch.page_starts, paging.pages),
            *(heads, key_heads, dim, row, PAGE_TOKENS, own.window, attention.soft_cap),
            *(each, together, block_k, block_d),
            warps=8 if wide or block_d > 128 else 4,
            stages=1 if wide else 2,
        )

    if len(batch.block_rows):
        launch(*_blocks(batch, block_q), 1, None)
    if singles := len(batch.singles):
        splits = min(_MOST_SPLITS, next_power_of_2(-(-PROGRAMS // (singles * key_heads))))
        partials = qkv.new_empty(singles, heads, splits, block_d + 4, dtype=torch.float32) if splits > 1 else None
        launch(batch.singles, None, splits, partials)
        if partials is not None:
            start(paged.merge, (singles, heads), partials, gated, out, batch.singles, heads, dim, row, splits, block_d)
    return out
