"""Device code for RMS norm and layer norm."""

import triton
import triton.language as tl


@triton.jit
def normalise(x, out, factors, bias, residual, width, epsilon, CENTRED: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + column
    values = tl.load(x + at, column < width, 0).to(tl.float32)
    if CENTRED:
        values = tl.where(column < width, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
    if factors is not None:
        values *= tl.load(factors + column, column < width, 0)
    if bias is not None:
        values += tl.load(bias + column, column < width, 0)
    if residual is not None:
        values += tl.load(residual + at, column < width, 0).to(tl.float32)
    tl.store(out + at, values.to(out.dtype.element_ty), column < width)
