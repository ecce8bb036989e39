"""Device code for multiplying by packed matrices. `w` is their Planes, and `F` their PackedFormat.

Converting an integer to a float is several times slower than other arithmetic on a GPU. So a code becomes the top of
the mantissa of a float from 1 to 2, its unit, and the scale and the shift make up for that.
"""

import triton
import triton.language as tl

_ONE = tl.constexpr(0x3F800000)


@triton.jit
def _scale_and_shift(w, step, row, mask, rows, F: tl.constexpr):
    """weight = unit * scale + shift. Both are zero where the mask is not set."""
    at = step // F.group_steps * rows + row
    if w.scale_table is not None:
        scale = tl.load(w.scale_table + tl.load(w.scales + at, mask, 0).to(tl.int32))
    else:
        scale = tl.load(w.scales + at, mask, 0).to(tl.float32)
    if F.sub_steps > 0:
        sub_at = step // F.sub_steps * rows + row
        scale *= tl.load(w.sub_scales + sub_at, mask, 0).to(tl.float32) - F.sub_bias
    if F.has_table:
        shift = tl.zeros_like(scale)
    else:
        if F.offset == "centre":
            shift = -scale * F.centre
        elif F.offset == "zero_point":
            shift = -scale * tl.load(w.offsets + at, mask, 0).to(tl.float32)
        else:
            shift = tl.load(w.offsets + at, mask, 0).to(tl.float32)
            if F.sub_steps > 0:
                shift *= tl.load(w.sub_minimums + sub_at, mask, 0).to(tl.float32)
        scale *= 2 * F.centre
        shift -= scale
    if w.factor is not None:
        factor = tl.load(w.factor)
        scale *= factor
        shift *= factor
    return scale, shift


@triton.jit
def _unit(w, code, F: tl.constexpr):
    return tl.load(w.table + code) if F.has_table else ((code << (23 - F.bits)) | _ONE).to(tl.float32, bitcast=True)


@triton.jit
def _decode(w, first_step, row, in_rows, steps, rows, F: tl.constexpr, STEPS: tl.constexpr, BLOCK_N: tl.constexpr):
    """Dequantises a tile to float32 [16 * STEPS, BLOCK_N], with zeros outside the matrix."""
    WORDS: tl.constexpr = F.low_bits // 2
    step = first_step + tl.arange(0, STEPS)[:, None, None]
    mask = (step < steps) & in_rows[None, None, :]
    word = first_step * WORDS + tl.arange(0, STEPS * WORDS)[:, None, None]
    words = tl.load(w.low + word * rows + row[None, None, :], (word < steps * WORDS) & in_rows[None, None, :], 0)
    shifts = tl.arange(0, 16 // WORDS)[None, :, None] * F.low_bits
    code = tl.reshape((words >> shifts) & ((1 << F.low_bits) - 1), (STEPS, 16, BLOCK_N))
    if F.high_bits > 0:
        high = tl.load(w.high + step * rows + row[None, None, :], mask, 0).to(tl.int32)
        code |= ((high >> (tl.arange(0, 16)[None, :, None] * F.high_bits)) & ((1 << F.high_bits) - 1)) << F.low_bits
    scale, shift = _scale_and_shift(w, step, row[None, None, :], mask, rows, F)
    return tl.reshape(_unit(w, code, F) * scale + shift, (16 * STEPS, BLOCK_N))


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(x * (x * x * 0.0713548163 + 1.5957691216))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "gelu_quick":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    return x


@triton.jit
def _conclude(y, up, to, token, row, mask, outputs, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    """Stores activation(y + bias) * (up + its bias) + residual, without the parts that are absent."""
    if to.scales is not None:
        scale = tl.load(to.scales + token + tl.zeros_like(row), mask, 0)
        y *= scale
        up *= scale
    if to.bias is not None:
        y += tl.load(to.bias + row, row < outputs, 0)
        if GATED:
            up += tl.load(to.bias + outputs + row, row < outputs, 0)
    y = _activate(y, ACTIVATION)
    if GATED:
        y *= up
    at = token * outputs + row
    if to.residual is not None:
        y += tl.load(to.residual + at, mask, 0).to(tl.float32)
    tl.store(to.out + at, y.to(to.out.dtype.element_ty), mask)


@triton.jit
def _deliver(y, up, to, partials, token, row, tokens, outputs, ACTIVATION: tl.constexpr, GATED: tl.constexpr):
    """Stores the result, or with `partials` the sums of some columns, which `finish` then adds up."""
    mask = (token < tokens) & (row < outputs)
    if partials is None:
        _conclude(y, up, to, token, row, mask, outputs, ACTIVATION, GATED)
    else:
        at = (tl.program_id(2) * tokens + token) * (outputs * (1 + GATED)) + row
        tl.store(partials + at, y, mask)
        if GATED:
            tl.store(partials + at + outputs, up, mask)


@triton.jit
def _vector_sums(x, w, row, in_rows, columns, rows, share, F: tl.constexpr, STEPS: tl.constexpr, BLOCK_N: tl.constexpr):
    """Sums a token's products. Every tensor is [STEPS, BLOCK_N], so a thread keeps to its own weights until the end."""
    WORDS: tl.constexpr = F.low_bits // 2
    steps = tl.cdiv(columns, 16)
    total = tl.zeros((STEPS, BLOCK_N), tl.float32)
    for block in range(share):
        step = (tl.program_id(2) * share + block) * STEPS + tl.arange(0, STEPS)[:, None]
        mask = (step < steps) & in_rows
        if F.high_bits > 0:
            high = tl.load(w.high + step * rows + row, mask, 0).to(tl.int32)
        inputs = x + tl.minimum(step, steps - 1) * 16  # cheaper than a mask, and past the end the scale is zero
        dot = tl.zeros((STEPS, BLOCK_N), tl.float32)
        plain = tl.zeros((STEPS, 1), tl.float32)
        for word in tl.static_range(WORDS):
            words = tl.load(w.low + (step * WORDS + word) * rows + row, mask, 0)
            for field in tl.static_range(16 // WORDS):
                code = (words >> (field * F.low_bits)) & ((1 << F.low_bits) - 1)
                if F.high_bits > 0:
                    top = (high >> ((word * (16 // WORDS) + field) * F.high_bits)) & ((1 << F.high_bits) - 1)
                    code |= top << F.low_bits
                value = tl.load(inputs + (word * (16 // WORDS) + field)).to(tl.float32)
                dot += _unit(w, code, F) * value
                plain += value
        scale, shift = _scale_and_shift(w, step, row, mask, rows, F)
        total += dot * scale + plain * shift
    return tl.sum(total, 0, keep_dims=True)


@triton.jit(do_not_specialize=["tokens", "share"])
def one_token(
    x, w, to, partials, tokens, columns, outputs, share,
    F: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Multiplies one token, which is whole steps long. A program takes `share` blocks of STEPS steps."""
    row = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    rows = outputs * (1 + GATED)
    y = _vector_sums(x, w, row, row < outputs, columns, rows, share, F, STEPS, BLOCK_N)
    up = y
    if GATED:
        up = _vector_sums(x, w, outputs + row, row < outputs, columns, rows, share, F, STEPS, BLOCK_N)
    _deliver(y, up, to, partials, tl.zeros((BLOCK_M, 1), tl.int32), row, tokens, outputs, ACTIVATION, GATED)


@triton.jit(do_not_specialize=["tokens", "share"])
def tiled(
    x, w, to, partials, tokens, columns, outputs, share,
    F: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Multiplies many tokens. Programs that run together share their weights, so those are read once."""
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = outputs * (1 + GATED)
    steps = tl.cdiv(columns, 16)
    y = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for block in range(share):
        step = (tl.program_id(2) * share + block) * STEPS
        column = step * 16 + tl.arange(0, 16 * STEPS)[None, :]
        values = tl.load(x + token * columns + column, (token < tokens) & (column < columns), 0)
        weights = _decode(w, step, row, row < outputs, steps, rows, F, STEPS, BLOCK_N)
        y = tl.dot(values, weights.to(values.dtype), y, input_precision="ieee")
        if GATED:
            weights = _decode(w, step, outputs + row, row < outputs, steps, rows, F, STEPS, BLOCK_N)
            up = tl.dot(values, weights.to(values.dtype), up, input_precision="ieee")
    _deliver(y, up, to, partials, token, row[None, :], tokens, outputs, ACTIVATION, GATED)


@triton.jit
def decode(w, out, columns, rows, F: tl.constexpr, BLOCK_N: tl.constexpr, STEPS: tl.constexpr):
    """Dequantises a matrix into [columns, rows], where columns are whole steps."""
    row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    step = tl.program_id(1) * STEPS
    weights = _decode(w, step, row, row < rows, columns // 16, rows, F, STEPS, BLOCK_N)
    column = step * 16 + tl.arange(0, 16 * STEPS)[:, None]
    mask = (column < columns) & (row[None, :] < rows)
    tl.store(out + column * rows + row[None, :], weights.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["tokens", "splits"])
def finish(partials, to, tokens, outputs, splits, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr):
    """Adds [splits, tokens, rows] in order. Atomic sums would change from run to run."""
    token = tl.program_id(0)
    row = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    y = tl.zeros((BLOCK_N,), tl.float32)
    up = tl.zeros((BLOCK_N,), tl.float32)
    for split in range(splits):
        at = (split * tokens + token) * (outputs * (1 + GATED)) + row
        y += tl.load(partials + at, row < outputs, 0).to(tl.float32)
        if GATED:
            up += tl.load(partials + at + outputs, row < outputs, 0).to(tl.float32)
    _conclude(y, up, to, token, row, row < outputs, outputs, ACTIVATION, GATED)
