"""The model's mathematics in plain PyTorch, in float32."""

from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.backends.torch.constants import HeadParams, LatentParams
from tokenloom.checkpoint.tensor import Tensor as StoredTensor
from tokenloom.models.architecture import Attention, Experts, Mlp, Norm, SigmoidRouting

Vectors: TypeAlias = Callable[[StoredTensor], Tensor]  # gives a stored vector, on any device

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def normalise(
    x: Tensor, norm: Norm, factors: Tensor | None, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    if norm.groups > 1 and factors is not None:
        y = functional.rms_norm(
            x.float().unflatten(-1, (norm.groups, -1)), [len(factors) // norm.groups], eps=norm.epsilon
        )
        return combine(y.flatten(-2), times=factors, plus=residual)
    width = x.shape[-1] if factors is None else len(factors)
    runs = x.float().unflatten(-1, (x.shape[-1] // width, width))
    if norm.centred:
        y = functional.layer_norm(runs, [width], factors, bias, norm.epsilon)
    else:
        y = functional.rms_norm(runs, [width], factors, norm.epsilon)
        y = y if bias is None else y + bias
    return y.flatten(-2) if residual is None else y.flatten(-2) + residual


def combine(
    x: Tensor, activation: str = "none", times: Tensor | None = None, plus: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    y = ACTIVATIONS[activation](x.float())
    if times is not None and 1 < y.shape[-1] < times.shape[-1]:
        y = y.repeat_interleave(times.shape[-1] // y.shape[-1], -1)
    y = y if times is None else y * times
    y = y if plus is None else y + plus
    return y if scale == 1 else y * scale


def gate(gates: Tensor, ups: Tensor, activation: str, limit: float = 0.0) -> Tensor:
    if limit:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit) + 1
    return ACTIVATIONS[activation](gates) * ups


def reordered(x: Tensor, columns: "array[int]") -> Tensor:
    return x.index_select(-1, torch.frombuffer(columns, dtype=torch.int32).to(x.device))


def joined(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], -1)


def _within_best_groups(ranks: Tensor, routing: SigmoidRouting) -> Tensor:
    if routing.chosen_groups == routing.groups:
        return ranks
    grouped = ranks.unflatten(-1, (routing.groups, -1))
    sums = grouped.topk(2).values.sum(-1)
    barred = torch.full_like(sums, -torch.inf).scatter_(-1, sums.topk(routing.chosen_groups).indices, 0)
    return torch.flatten(grouped + barred[..., None], -2)


def route(scores: Tensor, experts: Experts, vectors: Vectors) -> tuple[Tensor, Tensor]:
    """Returns the experts that each token is routed to, and their weights. Both are [..., chosen]."""
    if routing := experts.sigmoid:
        every = scores.sigmoid()
        ranks = every + vectors(routing.bias).to(scores.device) if routing.bias else every
        chosen = _within_best_groups(ranks, routing).topk(experts.chosen).indices
        weights = every.gather(-1, chosen)
        weights = weights / (weights.sum(-1, keepdim=True) + routing.epsilon) if experts.normalised else weights
        weights = weights * routing.scale
    else:
        best, chosen = scores.topk(experts.chosen)
        weights = best.softmax(-1) if experts.normalised else scores.softmax(-1).gather(-1, chosen)
    return chosen, weights * vectors(experts.scales).to(scores.device)[chosen] if experts.scales else weights


def by_expert(chosen: Tensor, weights: Tensor, experts: Experts) -> Iterator[tuple[Mlp, Tensor, Tensor]]:
    """Yields each expert that has tokens, with their rows and weights. This waits for the device."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=len(experts.mlps)).tolist()
    rows, shares = order // experts.chosen, weights.flatten()[order, None]
    groups = zip(experts.mlps, rows.split_with_sizes(counts), shares.split_with_sizes(counts), strict=True)
    return (group for group in groups if len(group[1]))


def mix(x: Tensor, scores: Tensor, experts: Experts, vectors: Vectors, run: Callable[[Mlp, Tensor], Tensor]) -> Tensor:
    """Computes an MoE layer. `run` gives one expert's outputs for some rows, in float32."""
    tokens = x.flatten(0, -2)
    total = torch.zeros_like(tokens, dtype=torch.float32)
    for mlp, rows, shares in by_expert(*route(scores, experts, vectors), experts):
        total.index_add_(0, rows, run(mlp, tokens[rows]) * shares)
    return total.view(x.shape)


def angles(positions: Tensor, heads: HeadParams) -> Tensor | None:
    """Returns RoPE's table: each token's cosines, then its sines. For M-RoPE, `positions` may be [tokens, 3]."""
    if heads.frequencies is None:
        return None
    turned = (positions[:, None] if positions.ndim == 1 else positions[:, heads.axes]).float() * heads.frequencies
    rope = torch.cat([turned.cos(), turned.sin()], 1)
    return rope if heads.magnitude == 1 else rope * heads.magnitude


def grown(qkv: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """Applies any growth of the queries with their positions."""
    if not attention.growth:
        return qkv
    (rate, period), (queries, rest) = attention.growth, qkv.tensor_split([attention.heads * attention.head_dim], -1)
    return joined(queries * (1 + rate * (positions[:, None] // period).float().log1p()), rest)


class Qkv(NamedTuple):
    """Heads, each [..., tokens, heads, head_dim]. A layer that reads another's KV cache has no keys or values."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor | None
    indexing: Tensor | None = None  # [..., tokens, width]: an indexer's queries and key, as they were projected

    def gated(self, out: Tensor) -> Tensor:
        return out if self.gates is None else out * self.gates.flatten(-2).sigmoid()


def _unpacked(qkv: Tensor, attention: Attention) -> Qkv:
    every = qkv.float().unflatten(-1, (-1, attention.head_dim))
    if attention.interleaved:
        queries, keys, values = every.unflatten(-2, (-1, 3)).unbind(-2)
        return Qkv(queries, keys, values, None)
    first = attention.heads * (1 + attention.gated)
    queries, keys, values = every.tensor_split([first, first + attention.key_heads], -2)
    queries, gates = (queries[..., ::2, :], queries[..., 1::2, :]) if attention.gated else (queries, None)
    return Qkv(queries, keys, keys if attention.values_are_keys else values, gates)


def rotate(x: Tensor, rope: Tensor | None) -> Tensor:
    if rope is None:
        return x
    half = rope.shape[1] // 2
    (a, b, rest), (cosine, sine) = x.tensor_split([half, 2 * half], -1), rope[:, None].chunk(2, -1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], -1)


def split_heads(qkv: Tensor, attention: Attention, heads: HeadParams, rope: Tensor | None) -> Qkv:
    """Splits a projection into heads, applies any norms and RoPE, and scales the queries."""
    qkv, index = qkv.tensor_split([-attention.indexer.width], -1) if attention.indexer else (qkv, None)
    raw, norms = _unpacked(qkv, attention), (attention.query_norm, attention.key_norm, attention.value_norm)
    queries, keys, values = (
        normalise(x, norm, gain) if norm else x for x, norm, gain in zip(raw[:3], norms, heads.gains, strict=True)
    )
    return Qkv(
        rotate(queries, rope) * attention.scale,
        rotate(keys, rope),
        values,
        raw.gates,
        None if index is None else index.float(),
    )


def _per_head(x: Tensor, matrices: Tensor) -> Tensor:
    return torch.einsum("...hi,hoi->...ho", x.to(matrices.dtype), matrices).float()


def absorbed_heads(
    queries: Tensor, key: Tensor, attention: Attention, heads: HeadParams, matrices: LatentParams, rope: Tensor | None
) -> Qkv:
    """Does for latent attention what `split_heads` does for others. Its one head's values are the start of its keys."""
    latent, (rank, plain_dim) = attention.latent, matrices.keys.shape[1:]
    assert latent

    def rotated(x: Tensor) -> Tensor:
        return rotate(joined(x[..., 0::2], x[..., 1::2]) if latent.paired else x, rope)

    queries, key = queries.float().unflatten(-1, (attention.heads, -1)), key.float()[..., None, :]
    queries = joined(_per_head(queries[..., :plain_dim], matrices.keys), rotated(queries[..., plain_dim:]))
    values = normalise(key[..., :rank], attention.key_norm, heads.gains[1]) if attention.key_norm else key[..., :rank]
    return Qkv(queries * attention.scale, joined(values, rotated(key[..., rank:])), values, None)


def latent_outputs(mixed: Tensor, matrices: LatentParams) -> Tensor:
    return _per_head(mixed.unflatten(-1, (len(matrices.values), matrices.values.shape[2])), matrices.values).flatten(-2)


def _mask(queries: Tensor, length: int, heads: HeadParams, ahead: Tensor | None) -> Tensor:
    """Returns the mask, with any window and ALiBi, to add to the scores. Each query may see some keys `ahead`."""
    places = torch.arange(length, device=queries.device)
    distance = places - places[length - queries.shape[1] :, None]
    seen = (distance <= (0 if ahead is None else ahead[:, None])) & (distance > -(heads.window or length))
    bias = 0.0 if heads.slopes is None else heads.slopes[None, :, None, None] * distance
    return torch.where(seen, bias, -torch.inf).to(queries.dtype)


def _attend_by_hand(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: HeadParams,
    soft_cap: float,
    chosen: Tensor | None,
    ahead: Tensor | None,
) -> Tensor:
    """Computes attention with a soft cap or sinks, which PyTorch's own lacks, or a latent key, which it would copy."""
    groups = keys.shape[2], -1
    scores = torch.einsum("sqhgd,skhd->shgqk", queries.unflatten(2, groups), keys).flatten(1, 2)
    scores = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores) + _mask(
        queries, keys.shape[1], heads, ahead
    )
    scores = scores if chosen is None else scores.masked_fill(~chosen[:, None], -torch.inf)
    weights = scores.softmax(-1)
    if heads.sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - heads.sinks[:, None, None]).sigmoid()
    return torch.einsum("shgqk,skhd->sqhgd", weights.unflatten(1, groups), values).flatten(2)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: HeadParams,
    soft_cap: float,
    chosen: Tensor | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
    """Returns attention's [sequences, tokens, heads * head_dim]. The queries are at the keys' last positions."""
    if soft_cap or heads.sinks is not None or keys.shape[-1] != values.shape[-1] or chosen is not None:
        return _attend_by_hand(queries.float(), keys.float(), values.float(), heads, soft_cap, chosen, ahead)
    count, length = queries.shape[1], keys.shape[1]
    masked = heads.slopes is not None or ahead is not None or 1 < count < length or 0 < heads.window < length
    out = functional.scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        attn_mask=_mask(queries, length, heads, ahead) if masked else None,
        is_causal=not masked and count > 1,
        scale=1.0,
        enable_gqa=queries.shape[2] != keys.shape[2],
    )
    return out.transpose(1, 2).flatten(2)
