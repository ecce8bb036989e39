"""Times one 4-bit matrix in Tokenloom's kernel, in PyTorch's int4 multiply, and as 16-bit floats."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.large import GROUP
from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.backends.torch import graphs, weights
from tokenloom.backends.torch.ops import Epilogue
from tokenloom.backends.torch.packed import Packed
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import resolve
from tokenloom.models.architecture import Attention, Mlp

_ROTATED_BYTES = 2**28  # of weights between two uses of one copy: several times any GPU's L2 cache
_MOST_ERROR = 0.02  # relative. PyTorch's int4 multiply works in bfloat16
_ROUNDS = 9


class Contender(NamedTuple):
    """`copy` makes another copy of the weights, and gives what multiplies [tokens, columns] of `dtype` by it."""

    dtype: torch.dtype
    bytes: int
    copy: Callable[[], Callable[[Tensor], Tensor]]


def layer_matrices(folder: Path, device: torch.device) -> Iterator[tuple[str, Packed]]:
    layer, runtime = read_native(resolve(folder))[1].layers[0], Runtime(1, choose_isa())
    attention, mlp = layer.mixer, layer.mlp
    assert isinstance(attention, Attention)
    assert isinstance(mlp, Mlp)
    for name, parts in {"qkv": attention.qkv, "output": [attention.output], "up": [mlp.up], "down": [mlp.down]}.items():
        runs = (run for part in parts for run in weights.read_runs(part.weight, None, runtime, device))
        packed = weights.stack(runs, sum(part.weight.shape[0] for part in parts), None)
        assert isinstance(packed, Packed)
        yield name, packed


def _ours(packed: Packed) -> Contender:
    def copy() -> Callable[[Tensor], Tensor]:
        own = packed.resized(packed.rows)
        own.fill(0, packed)
        if not own.planes.low.is_cuda:
            return lambda x: x.float() @ own.decode()
        from tokenloom.backends.torch.kernels.multiply import multiply

        return lambda x: multiply(x, own, Epilogue(torch.float16))

    return Contender(torch.float16, sum(plane.nbytes for plane in packed.planes if plane is not None), copy)


def _torch_int4(weight: Tensor) -> Contender:
    """Packs [rows, columns] for PyTorch's int4 multiply: `(code - 8) * scale + zero`, in pairs [groups, rows, 2]."""
    groups = weight.view(len(weight), -1, GROUP)
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = (high - low) / 15
    codes = ((groups - low) / scales).round().int().flatten(1)
    pairs = torch.cat([scales, low + 8 * scales], 2).transpose(0, 1).contiguous().bfloat16()
    if weight.is_cuda:
        multiply = torch._weight_int4pack_mm
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte().contiguous(), 8)
    else:
        multiply = torch._weight_int4pack_mm_for_cpu
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)

    def copy() -> Callable[[Tensor], Tensor]:
        own, own_pairs = packed.clone(), pairs.clone()
        return lambda x: multiply(x, own, GROUP, own_pairs)

    return Contender(torch.bfloat16, packed.nbytes + pairs.nbytes, copy)


def _float16(weight: Tensor) -> Contender:
    def copy() -> Callable[[Tensor], Tensor]:
        own = weight.half()
        return lambda x: torch.nn.functional.linear(x, own)

    return Contender(torch.float16, 2 * weight.numel(), copy)


def _seconds(copies: Sequence[Callable[[Tensor], Tensor]], x: Tensor, expected: Tensor) -> float:
    """Times one product. On a GPU the calls are replayed as a graph, since launching would take longer than they do."""

    def multiply_all() -> Tensor:
        for multiply in copies:
            out = multiply(x)
        return out

    capture = graphs.capture_on(x.device)
    replay, out = capture(multiply_all) if capture else (multiply_all, multiply_all())
    rounds = []
    for _ in range(_ROUNDS + 1):
        start = time.perf_counter()
        replay()
        if x.is_cuda:
            torch.cuda.synchronize()
        rounds.append(time.perf_counter() - start)
    if not (error := float((out.float() - expected).norm() / expected.norm())) <= _MOST_ERROR:
        raise ArithmeticError(f"a product of {list(x.shape)} is wrong: its relative error is {error:.3g}")
    return statistics.median(rounds[1:]) / len(copies)


def compare(packed: Packed, token_counts: Sequence[int]) -> list[dict[str, Any]]:
    """Microseconds for each number of tokens. All three hold the same weights, and must give the same result."""
    weight = packed.decode().T.contiguous()
    inputs = [torch.randn(tokens, packed.columns, device=weight.device) for tokens in token_counts]
    results: list[dict[str, Any]] = [{"tokens": tokens} for tokens in token_counts]
    for name, each in {"tokenloom": _ours(packed), "int4": _torch_int4(weight), "float16": _float16(weight)}.items():
        copies = [each.copy() for _ in range(-(-_ROTATED_BYTES // each.bytes) if weight.is_cuda else 2)]
        for x, result in zip(inputs, results, strict=True):
            try:
                result[f"{name}_us"] = 1e6 * _seconds(copies, x.to(each.dtype), x @ weight.T)
            except ArithmeticError as error:
                raise ArithmeticError(f"{name}: {error}") from None
    return results
