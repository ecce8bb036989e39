"""Launches paged attention for one layer of a step."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import next_power_of_2

from tokenloom.backends.stages import PAGE_TOKENS
from tokenloom.backends.torch.batch import BLOCK_TOKENS, Batch
from tokenloom.backends.torch.kernels import paged, start
from tokenloom.backends.torch.ops import Mixer
from tokenloom.models.architecture import Attention

PROGRAMS = 256  # lone tokens split their keys until there are so many: two for each of an H100's multiprocessors
_MOST_SPLITS = 32
_LEAST_DOT = 16  # rows and columns
_HEADS_TAKEN_IN = 8


@dataclass(frozen=True)
class Row:
    """Where a token's heads lie in its row of qkv."""

    width: int
    query_stride: int
    key_stride: int
    keys: int
    values: int


def _row(width: int, attention: Attention) -> Row:
    dim = attention.head_dim
    if attention.interleaved:
        return Row(width, 3 * dim, 3 * dim, dim, 2 * dim)
    stride = dim * (1 + attention.gated)
    keys = attention.heads * stride
    return Row(width, stride, dim, keys, keys if attention.values_are_keys else keys + attention.key_heads * dim)


def _take_in(
    qkv: Tensor, attention: Attention, mixer: Mixer, turns: Tensor | None, slots: Tensor, block: int, dtype: torch.dtype
) -> Tensor:
    """Gives the queries."""
    tokens, heads, dim = len(qkv), attention.heads, attention.head_dim
    queries = qkv.new_empty(tokens, heads, dim, dtype=dtype if dtype == torch.float32 else mixer.cache.dtype)
    norms = attention.query_norm, attention.key_norm, attention.value_norm
    start(
        paged.take_in,
        (tokens, -(-heads // _HEADS_TAKEN_IN)),
        *(qkv, turns, None if attention.source else slots, queries, *mixer.cache, attention.scale),
        *(*mixer.heads.gains, *(norm.epsilon if norm else None for norm in norms)),
        *(heads, attention.key_heads, dim, 0 if turns is None else turns.shape[1], _row(qkv.shape[1], attention)),
        *(_HEADS_TAKEN_IN, block),
    )
    return queries


def _blocks(batch: Batch, size: int) -> tuple[Tensor, Tensor]:
    """The batch's blocks, cut to `size` tokens. Pieces past a block's end repeat its last token."""
    if size == BLOCK_TOKENS:
        return batch.block_rows, batch.block_counts
    rows, counts = batch.block_rows[:, None], batch.block_counts[:, None]
    offsets = torch.arange(0, BLOCK_TOKENS, size, dtype=rows.dtype, device=rows.device).minimum(counts - 1)
    return (rows + offsets).flatten(), (counts - offsets).clamp(max=size).flatten()


def attend(
    qkv: Tensor, attention: Attention, mixer: Mixer, turns: Tensor | None, batch: Batch, dtype: torch.dtype
) -> Tensor:
    """`dtype` is the one that the model works in. Unless it is float32, products are in the cache's type."""
    heads, key_heads, dim, own = attention.heads, attention.key_heads, attention.head_dim, mixer.heads
    block_d, paging = max(_LEAST_DOT, next_power_of_2(dim)), batch.pagings[bool(own.window)]
    queries = _take_in(qkv, attention, mixer, turns, paging.slots, block_d, dtype)
    out, gated, row = (
        qkv.new_empty(len(qkv), heads * dim, dtype=dtype),
        qkv if attention.gated else None,
        _row(qkv.shape[1], attention),
    )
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
