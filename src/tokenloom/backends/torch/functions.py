"""The model's mathematics in plain PyTorch, in float32."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.models.architecture import Attention, Norm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def normalise(x: Tensor, norm: Norm, weight: Tensor, bias: Tensor | None) -> Tensor:
    if norm.centred:
        return functional.layer_norm(x.float(), weight.shape, weight, bias, norm.epsilon)
    y = functional.rms_norm(x.float(), list(weight.shape), weight, norm.epsilon)
    return y if bias is None else y + bias


def angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    """Each token's cosines, then its sines."""
    turned = positions[:, None].float() * frequencies
    return torch.cat([turned.cos(), turned.sin()], 1)


def split_heads(qkv: Tensor, attention: Attention, turns: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled queries, keys and values, each [..., tokens, its heads, head_dim] and rotated by `turns` as need be."""
    heads = qkv.float().unflatten(-1, (-1, attention.head_dim))
    if attention.interleaved:
        queries, keys, values = heads.unflatten(-2, (-1, 3)).unbind(-2)
    else:
        queries, keys, values = heads.split([attention.heads, attention.key_heads, attention.key_heads], -2)

    def rotate(x: Tensor) -> Tensor:
        if turns is None:
            return x
        (a, b), (cosine, sine) = x.chunk(2, -1), turns[:, None].chunk(2, -1)
        return torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1)

    return rotate(queries) * attention.scale, rotate(keys), values


def attend(queries: Tensor, keys: Tensor, values: Tensor, slopes: Tensor | None) -> Tensor:
    """[sequences, tokens, heads * head_dim]. The queries are those of the keys' last positions."""
    count, length = queries.shape[1], keys.shape[1]
    mask = None
    if slopes is not None or 1 < count < length:
        places = torch.arange(length, device=keys.device)
        distance = places - places[length - count :, None]
        mask = distance <= 0
        if slopes is not None:
            mask = torch.where(mask, slopes[:, None, None] * distance, -torch.inf).to(queries.dtype)[None]
    out = functional.scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        attn_mask=mask,
        is_causal=mask is None and count > 1,
        scale=1.0,
        enable_gqa=queries.shape[2] != keys.shape[2],
    )
    return out.transpose(1, 2).flatten(2)
