"""Reads the MLPs of a layer's experts, which are stored one by one or in stacks."""

from tokenloom.checkpoint.packings import has_stack, read_stack
from tokenloom.checkpoint.weights import Slice, Weights
from tokenloom.models.architecture import Linear, Mlp


def read_experts(
    weights: Weights, name: str, count: int, width: int, inner: int, activation: str, interleaved: bool
) -> tuple[Mlp, ...]:
    """With `interleaved`, as in gpt-oss, plain stacks are transposed, gates alternate with ups, and biases exist."""
    parts = ("w1", "w3", "w2") if weights.has_layer(f"{name}.0.w1") else ("gate_proj", "up_proj", "down_proj")
    layers = [f"{name}.{i}.{part}" for i in range(count) for part in parts]  # each expert's gate, up and down in turn
    both, down, rows = f"{name}.gate_up_proj", f"{name}.down_proj", range(2 * inner)
    gates, ups = (rows[0::2], rows[1::2]) if interleaved else (rows[:inner], rows[inner:])
    if has_stack(weights, both):
        firsts = read_stack(weights, both, count, 2 * inner, width, transposed=interleaved)
        lasts = read_stack(weights, down, count, width, inner, transposed=interleaved)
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
