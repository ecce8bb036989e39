"""Chooses and launches a kernel to multiply by a packed matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.backends.torch.kernels import products, start, tuning
from tokenloom.backends.torch.ops import Epilogue, matmul
from tokenloom.backends.torch.packed import STEP, Packed, PackedFormat

_MOST_DECODED = 2**28  # weights. A larger matrix is never decoded whole
_FEW_TOKENS = 64


class Tiling(NamedTuple):
    """A kernel and its tile sizes. `splits` programs share each sum. "decode" dequantises the matrix for cuBLAS."""

    kernel: str
    tokens: int
    rows: int
    steps: int
    splits: int = 1
    warps: int = 4
    stages: int = 1


class Target(NamedTuple):
    out: Tensor
    bias: Tensor | None
    residual: Tensor | None
    scales: Tensor | None = None  # of each token's sums


def has_kernel(format: PackedFormat) -> bool:
    """Whether the kernels read this format. They take 32-bit words of plain codes."""
    return format.coding == "plain" and format.bits > 1


def tilings(tokens: int, weight: Packed, wide: bool) -> list[Tiling]:
    """Returns the tilings worth timing, the default first. `wide` is for float32, whose tiles are larger."""
    steps = -(-weight.columns // STEP)
    if tokens == 1:
        shapes = [(128, 4, 4), (32, 32, 8), (16, 64, 8), (64, 16, 8)]
        found = [
            Tiling("one_token", 1, rows, n, splits, warps) for rows, n, warps in shapes for splits in (8, 1, 4, 16)
        ]
    elif tokens <= _FEW_TOKENS:
        block = 16 if tokens <= 16 or wide else _FEW_TOKENS
        many = 4 if block == 16 else 8  # warps. With fewer, a large gated tile's sums spill out of the registers
        shapes = [(64, 2, 4)] if wide else [(64, 4, 4), (128, 4, many), (32, 8, 4)]
        found = [Tiling("tiled", block, rows, n, splits, warps, 3) for rows, n, warps in shapes for splits in (4, 1, 8)]
    else:
        shapes = [(32, 64, 4)] if wide else [(128, 64, 8), (64, 64, 4)]
        found = [Tiling("tiled", block, rows, 2 if wide else 4, 1, warps, 3) for block, rows, warps in shapes]
        found += [Tiling("decode", 0, 128, 2)] * (weight.rows * weight.columns <= _MOST_DECODED)
    return list(dict.fromkeys(each._replace(splits=min(each.splits, -(-steps // each.steps))) for each in found))


def finish(sums: Tensor, to: Target, activation: str, gated: bool) -> Tensor:
    """Adds up partial sums [splits, tokens, rows], and applies the bias, activation and residual."""
    (tokens, outputs), block = to.out.shape, 1024 if len(to.out) > _FEW_TOKENS else 128
    start(
        products.finish, (tokens, -(-outputs // block)), sums, to, tokens, outputs, len(sums), activation, gated, block
    )
    return to.out


def launch(tiling: Tiling, x: Tensor, weight: Packed, to: Target, activation: str, gated: bool) -> Tensor:
    """Multiplies with one tiling. The width of `x` must be a multiple of STEP."""
    (tokens, columns), outputs = x.shape, to.out.shape[1]
    blocks = -(-columns // (STEP * tiling.steps))
    if tiling.kernel == "decode":
        decoded = x.new_empty(columns, weight.rows)
        grid = -(-weight.rows // tiling.rows), blocks
        args = weight.planes, decoded, columns, weight.rows, weight.format, tiling.rows, tiling.steps
        start(products.decode, grid, *args)
        sums = matmul(x, decoded, to.out.dtype)
        if all(part is None for part in to[1:]) and activation == "none" and not gated:
            return sums
        return finish(sums[None], to, activation, gated)
    partials = x.new_empty(tiling.splits, tokens, weight.rows, dtype=torch.float32) if tiling.splits > 1 else None
    start(
        products.one_token if tiling.kernel == "one_token" else products.tiled,
        (-(-tokens // tiling.tokens), -(-outputs // tiling.rows), tiling.splits),
        *(x, weight.planes, to, partials, tokens, columns, outputs, -(-blocks // tiling.splits)),
        *(weight.format, activation, gated, tiling.tokens, tiling.rows, tiling.steps),
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return to.out if partials is None else finish(partials, to, activation, gated)


def multiply(
    x: Tensor, weight: Packed, after: Epilogue, bias: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    """activation(x @ weight * scales + bias) + residual. If `gated`, the rows' second half multiplies the first."""
    dtype, activation, gated, residual = after
    to = Target(x.new_empty(len(x), weight.rows // (1 + gated), dtype=dtype), bias, residual, scales)
    if not len(x):
        return to.out
    if weight.columns % STEP:
        x = torch.nn.functional.pad(x, (0, -weight.columns % STEP))

    def run(tiling: Tiling) -> Tensor:
        return launch(tiling, x, weight, to, activation, gated)

    size = next(size for size in (1, 16, _FEW_TOKENS, 256, 1024, 2**31) if len(x) <= size)
    key = size, weight.format, weight.rows, weight.columns, gated, x.dtype, dtype
    return run(tuning.best(x.device, key, lambda: tilings(len(x), weight, x.dtype == torch.float32), run))
