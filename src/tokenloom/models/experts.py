"""Reads a layer's experts: their MLPs, which are stored one by one or in stacks, and how tokens are routed to them."""

from dataclasses import replace
from typing import NamedTuple

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.packings import has_stack, read_stack
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Slice, Weights
from tokenloom.models.architecture import Experts, Linear, Mlp, SigmoidRouting

MIXTRAL_SPELLINGS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
GGUF_SIGMOID = 2  # as GGUF's `expert_gating_func`


class Stacks(NamedTuple):
    """The tensors that hold all of a layer's experts, if they are not stored one by one."""

    gate_up: str
    down: str
    transposed: bool = False  # a plain one is [experts, inputs, outputs]
    interleaved: bool = False  # as in gpt-oss: gates alternate with ups, and biases exist


def read_experts(
    weights: Weights, name: str, count: int, width: int, inner: int, activation: str, stacks: Stacks
) -> tuple[Mlp, ...]:
    parts = ("w1", "w3", "w2") if weights.has_layer(f"{name}.0.w1") else ("gate_proj", "up_proj", "down_proj")
    layers = [f"{name}.{i}.{part}" for i in range(count) for part in parts]  # each expert's gate, up and down in turn
    (both, down, transposed, interleaved), rows = stacks, range(2 * inner)
    gates, ups = (rows[0::2], rows[1::2]) if interleaved else (rows[:inner], rows[inner:])
    if has_stack(weights, both):
        firsts = read_stack(weights, both, count, 2 * inner, width, transposed)
        lasts = read_stack(weights, down, count, width, inner, transposed)
        matrices = [m for a, b in zip(firsts, lasts, strict=True) for m in (a.rows(gates), a.rows(ups), b)]
        for matrix, stack, layer in zip(matrices, [both, both, down] * count, layers, strict=True):
            weights.slices[matrix] = Slice(stack, layer, range(matrix.shape[0]))
    else:
        shapes = [(inner, width), (inner, width), (width, inner)] * count
        matrices = [weights.matrix(layer, *shape) for layer, shape in zip(layers, shapes, strict=True)]
    biases = []
    if interleaved and f"{both}_bias" in weights:
        first, last = weights.take(f"{both}_bias", count, 2 * inner), weights.take(f"{down}_bias", count, width)
        biases = [bias for i in range(count) for bias in (first.at(i).rows(gates), first.at(i).rows(ups), last.at(i))]
    linears = []
    for i, (layer, matrix) in enumerate(zip(layers, matrices, strict=True)):
        own = weights.bias(layer, matrix.shape[0], expected=interleaved and not biases)
        linears.append(Linear(matrix, biases[i] if biases else own))
    return tuple(Mlp(linears[i + 1], linears[i + 2], activation, gate=linears[i]) for i in range(0, len(linears), 3))


def routed_by_sigmoid(experts: Experts, config: Config, bias: Tensor | None, epsilon: float = 1e-20) -> Experts:
    """Routes the experts as DeepSeek-V3 does, by the config fields that it has."""
    count, groups = len(experts.mlps), config.count("n_group", default=1)
    chosen_groups = config.count("topk_group", default=groups)
    if count % groups or (chosen_groups < groups == count):
        config.refuse("n_group", f"a number of equal groups, of two or more, that {count} experts divide into")
    if chosen_groups > groups or chosen_groups * count // groups < experts.chosen:
        config.refuse("topk_group", f"at most n_group, and enough groups to hold {experts.chosen} experts")
    routing = SigmoidRouting(bias, groups, chosen_groups, config.number("routed_scaling_factor", default=1), epsilon)
    return replace(experts, normalised=config.flag("norm_topk_prob", default=True), sigmoid=routing)


def gguf_sigmoid_routing(metadata: Metadata, normalised: bool) -> ConfigFields:
    """Reads the fields for `routed_by_sigmoid`. `normalised` is what llama.cpp does if the file does not say."""
    if metadata.size("expert_gating_func"):
        metadata.require("expert_gating_func", GGUF_SIGMOID, "sigmoid routing")
    groups = metadata.size("expert_group_count") or 1
    return {
        "n_group": groups,
        "topk_group": metadata.count("expert_group_used_count", default=None if groups > 1 else 1, low=0) or groups,
        "routed_scaling_factor": metadata.number("expert_weights_scale", default=1) or 1,
        "norm_topk_prob": metadata.flag("expert_weights_norm", default=normalised),
    }
