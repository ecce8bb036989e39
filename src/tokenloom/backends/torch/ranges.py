"""Keeps a model that works in 16 bits from overflowing or blurring what needs more."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tokenloom.backends.cpu.config import has_large_bias
from tokenloom.models.architecture import Architecture, MoeBlock, Norm
from tokenloom.models.inventory import Inventory

_LARGEST = 2.0**15  # that a value is given in float16, whose range ends just short of twice this


def _never_sixteen_bits(model: Architecture, held: Inventory) -> Iterator[object]:
    """Yields the parts that feed the residual stream or the logits, or whose scores or decays 16 bits would blur."""
    yield from (model.head, model.layer_embedding.projection if model.layer_embedding else None)
    yield from (each.qkv[0] for each in held.attentions if has_large_bias(each))
    yield from (each.head_gate for each in held.attentions)
    yield from (part for each in held.recurrents for part in each.inputs)
    for layer in model.layers:
        mlp = layer.mlp
        yield layer.mixer and layer.mixer.output
        if isinstance(mlp, MoeBlock):
            yield from (mlp.experts.router, mlp.shared_gate, mlp.after_shared, mlp.shared.down if mlp.shared else None)
            yield mlp.from_latent
        elif mlp:
            yield mlp.down


def _largest_output(norm: Norm, width: int) -> float:
    gain, bias = (max(map(abs, each)) for each in (norm.factors() or [1.0], norm.bias.floats() if norm.bias else [0.0]))
    return gain * math.sqrt(width) + bias


def _beyond_float16(model: Architecture, held: Inventory) -> Iterator[object]:
    """Yields the parts whose results may overflow float16. Queries, keys and values can be large before a norm."""
    yield from (part for layer in model.layers for mlp in layer.mlps for part in (mlp.gate, mlp.up))
    yield from held.recurrents
    yield from (each.qkv[0] for each in held.attentions if each.query_norm or each.key_norm or each.value_norm)
    yield from (each.qkv[0] for each in held.attentions if each.joint_norms)
    yield from (parts[0].adapter.a for parts in held.products if parts[0].adapter)
    yield from (norm for norm in held.norms if _largest_output(norm, model.width) > _LARGEST)


def wide_results(model: Architecture, held: Inventory, dtype: torch.dtype) -> set[int]:
    """Returns the ids of the Linears, Norms and mixers whose results stay in float32 while the rest is `dtype`."""
    parts = [*_never_sixteen_bits(model, held), *(_beyond_float16(model, held) if dtype == torch.float16 else ())]
    return {id(part) for part in parts if part}


def narrowed(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Converts float32 rows to float16, if that is `dtype`. Also returns the [rows, 1] divisors that made them fit."""
    if (x.dtype, dtype) != (torch.float32, torch.float16):
        return x, None
    scales = torch.linalg.vector_norm(x, math.inf, 1, keepdim=True).div_(_LARGEST).clamp_(min=1)
    return torch.div(x, scales, out=x.new_empty(x.shape, dtype=dtype)), scales
