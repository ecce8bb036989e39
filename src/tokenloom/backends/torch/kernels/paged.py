"""Device code for attention over the paged cache. Keys and values are each [slots, KEY_HEADS, DIM].

A cache can have more than 2^31 elements, so its offsets are 64 bits wide.
"""

import triton
import triton.language as tl

_NOTHING = tl.constexpr(-1e30)  # the peak of no scores. Minus infinity less itself would be NaN


@triton.jit
def _prepared(head, gain, epsilon, rope, d, mask, DIM: tl.constexpr, TURNED: tl.constexpr):
    """Loads heads, norms them if there is a gain, and applies RoPE to their first TURNED elements."""
    x = tl.load(head + d, mask, 0).to(tl.float32)
    if gain is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
        x *= shrink * tl.load(gain + d, d < DIM, 0)
    if rope is not None:
        first_half = d < TURNED // 2
        partner = tl.where(first_half, d + TURNED // 2, d - TURNED // 2)
        other = tl.load(head + partner, mask, 0).to(tl.float32)
        if gain is not None:
            other *= shrink * tl.load(gain + partner, d < DIM, 0)
        angle = rope + tl.program_id(0) * TURNED + d % (TURNED // 2)
        turned = x * tl.load(angle) + tl.where(first_half, -other, other) * tl.load(angle + TURNED // 2)
        x = tl.where(d < TURNED, turned, x)
    return x


@triton.jit
def _store_within_range(at, x, mask):
    if at.dtype.element_ty == tl.float16:
        x = tl.where(x > 65504, 65504.0, tl.where(x < -65504, -65504.0, x))
    tl.store(at, x.to(at.dtype.element_ty), mask)


@triton.jit
def prepare(
    qkv, rope, slots, queries, keys, values, scale,
    query_gain, key_gain, value_gain, query_epsilon, key_epsilon, value_epsilon,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, ROW: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """For some of one token's heads: prepares the queries, and puts any keys and values in the cache."""
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_D)[None, :]
    row = qkv + token * ROW.width
    mask = (head < HEADS) & (d < DIM)
    query = _prepared(row + head * ROW.query_stride, query_gain, query_epsilon, rope, d, mask, DIM, TURNED)
    _store_within_range(queries + (token * HEADS + head) * DIM + d, query * scale, mask)
    if slots is not None:
        mask = (head < KEY_HEADS) & (d < DIM)
        at = (tl.load(slots + token).to(tl.int64) * KEY_HEADS + head) * DIM + d
        own = row + head * ROW.key_stride
        key = _prepared(own + ROW.keys, key_gain, key_epsilon, rope, d, mask, DIM, TURNED)
        _store_within_range(keys + at, key, mask)
        value = _prepared(own + ROW.values, value_gain, value_epsilon, None, d, mask, DIM, 0)
        _store_within_range(values + at, value, mask)


@triton.jit
def _put_out(mixed, out, gated, row, head, d, mask, HEADS: tl.constexpr, DIM: tl.constexpr, ROW: tl.constexpr):
    """Stores attention's output, gated if `gated`, the layer's qkv, is given."""
    if gated is not None:
        mixed *= tl.sigmoid(
            tl.load(gated + row * ROW.width + head * ROW.query_stride + DIM + d, mask, 0).to(tl.float32)
        )
    tl.store(out + (row * HEADS + head) * DIM + d, mixed.to(out.dtype.element_ty), mask)


@triton.jit
def attend(
    queries, keys, values, slopes, sinks, gated, out, partials, first_rows, counts, positions, page_starts, pages,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr,
    TOKENS: tl.constexpr, TOGETHER: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program takes TOKENS tokens of a sequence, TOGETHER heads that share a key head, and a share of the keys.

    Keys past the last of those tokens are never loaded: a recycled page may hold NaN. Nor are those before
    the first one's window, whose pages may not exist.
    """
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    RUNS: tl.constexpr = (GROUP + TOGETHER - 1) // TOGETHER
    first_row = tl.load(first_rows + tl.program_id(0))
    count = 1 if counts is None else tl.load(counts + tl.program_id(0))
    start = tl.load(positions + first_row)
    pages += tl.load(page_starts + first_row)
    key_head = tl.program_id(1) // RUNS
    token = tl.arange(0, TOKENS * TOGETHER) // TOGETHER
    in_group = tl.program_id(1) % RUNS * TOGETHER + tl.arange(0, TOKENS * TOGETHER) % TOGETHER
    head = key_head * GROUP + in_group
    used = (token < count) & (in_group < GROUP)
    d = tl.arange(0, BLOCK_D)[None, :]
    own = ((first_row + token) * HEADS + head)[:, None] * DIM + d
    query = tl.load(queries + own, used[:, None] & (d < DIM), 0)
    if slopes is not None:
        slope = tl.load(slopes + head, used, 0)[:, None]

    oldest = tl.maximum(start + 1 - WINDOW, 0) if WINDOW > 0 else 0
    share = tl.cdiv(tl.cdiv(start + count - oldest, BLOCK_K), tl.num_programs(2)) * BLOCK_K
    begin = oldest + tl.program_id(2) * share
    end = tl.minimum(begin + share, start + count)
    peak = tl.full((TOKENS * TOGETHER,), _NOTHING, tl.float32)
    total = tl.zeros((TOKENS * TOGETHER,), tl.float32)
    mixed = tl.zeros((TOKENS * TOGETHER, BLOCK_D), tl.float32)
    if sinks is not None:  # they go with the first share
        peak = tl.where(tl.program_id(2) == 0, tl.load(sinks + head, used, 0), peak)
        total += (tl.program_id(2) == 0).to(tl.float32)
    for first_key in range(begin, end, BLOCK_K):
        place = first_key + tl.arange(0, BLOCK_K)
        slot = tl.load(pages + place // PAGE, place < end, 0).to(tl.int64) * PAGE + place % PAGE
        at = (slot[:, None] * KEY_HEADS + key_head) * DIM + d
        present = (place[:, None] < end) & (d < DIM)
        scores = tl.dot(query, tl.trans(tl.load(keys + at, present, 0).to(query.dtype)), input_precision="ieee")
        distance = place[None, :] - (start + token)[:, None]
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
        if slopes is not None:
            scores += slope * distance
        scores = tl.where(distance <= 0, scores, -float("inf"))
        if WINDOW > 0:
            scores = tl.where(distance > -WINDOW, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        cached = tl.load(values + at, present, 0).to(query.dtype)
        mixed = tl.dot(weights.to(query.dtype), cached, mixed * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)

    if partials is None:
        mixed /= tl.where(used, total, 1.0)[:, None]
        row = (first_row + token)[:, None]
        _put_out(mixed, out, gated, row, head[:, None], d, used[:, None] & (d < DIM), HEADS, DIM, ROW)
    else:
        partial = partials + ((tl.program_id(0) * HEADS + head) * tl.num_programs(2) + tl.program_id(2)) * (BLOCK_D + 4)
        tl.store(partial[:, None] + d, mixed, used[:, None])
        tl.store(partial + BLOCK_D, peak, used)
        tl.store(partial + BLOCK_D + 1, total, used)


@triton.jit
def merge(
    partials, gated, out, rows,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROW: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Joins one head's shares of the keys. A partial is its mixed values, then its peak and total."""
    partial = partials + ((tl.program_id(0) * HEADS + tl.program_id(1)) * SPLITS + tl.arange(0, SPLITS)) * (BLOCK_D + 4)
    peaks = tl.load(partial + BLOCK_D)
    weights = tl.exp(peaks - tl.max(peaks))
    d = tl.arange(0, BLOCK_D)
    mixed = tl.sum(tl.load(partial[:, None] + d[None, :]) * weights[:, None], 0)
    mixed /= tl.sum(tl.load(partial + BLOCK_D + 1) * weights)
    _put_out(mixed, out, gated, tl.load(rows + tl.program_id(0)), tl.program_id(1), d, d < DIM, HEADS, DIM, ROW)
