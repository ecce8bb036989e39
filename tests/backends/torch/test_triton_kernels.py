"""Each Triton kernel against NumPy in float64, on shapes that fill no block.

Not in bfloat16: no product is taken in it, since the interpreter gets those wrong.
"""

import math
from array import array
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import native
from support.gpu import DEVICE, KERNEL_FORMATS, ON_GPU, as_float64, random_packed

from tokenloom.backends import Work
from tokenloom.backends.torch.batch import ragged
from tokenloom.backends.torch.constants import HeadParams
from tokenloom.backends.torch.ops import Epilogue, PagedLayer, TorchOps
from tokenloom.backends.torch.weights import Product
from tokenloom.models.architecture import Attention, Norm

pytest.importorskip("triton")
from tokenloom.backends.torch.kernels import attention as attention_kernels
from tokenloom.backends.torch.kernels import tuning
from tokenloom.backends.torch.kernels.multiply import Target, launch, multiply, tilings
from tokenloom.backends.torch.triton_ops import TritonOps

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")
TYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["float16", "float32"])
TOLERANCE = {torch.float16: 2e-3, torch.float32: 2e-5}  # of the largest result: two roundings, or a long sum
ACTIVATIONS = {
    "none": lambda x: x,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu_quick": lambda x: x / (1 + np.exp(-1.702 * x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def normal(rng, dtype, *shape, scale=1.0):
    return torch.tensor(scale * rng.standard_normal(shape), dtype=dtype, device=DEVICE)


def assert_close(found, expected, dtype):
    np.testing.assert_allclose(as_float64(found), expected, rtol=0, atol=TOLERANCE[dtype] * np.abs(expected).max())


def poisoned(tokens, outputs, dtype):
    return torch.full((tokens, outputs), math.nan, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("name", KERNEL_FORMATS)
@TYPES
def test_each_kernel_reads_each_format(name, dtype):
    rng, width = np.random.default_rng(0), native.fitting(name, 304)
    weight, values = random_packed(rng, native.FORMATS[name], 37, width)
    for tokens, index in (1, 0), (3, 0), (65, -1):
        x, way = normal(rng, dtype, tokens, width, scale=0.01), tilings(tokens, weight, dtype == torch.float32)[index]
        found = launch(way, x, weight, Target(poisoned(tokens, 37, torch.float32), None, None), "none", False)
        assert_close(found, as_float64(x) @ values.T, dtype)


@pytest.mark.parametrize("name", [name for name in native.CODE_FORMATS if name not in KERNEL_FORMATS])
def test_a_format_without_a_kernel_is_decoded_instead(name):
    rng = np.random.default_rng(0)
    weight, values = random_packed(rng, native.FORMATS[name], 37, 512)
    x, ops = normal(rng, torch.float32, 1, 512, scale=0.01), TritonOps(SimpleNamespace(dtype=torch.float32), None)
    assert_close(ops._multiply(x, Product(weight), Epilogue(torch.float32)), as_float64(x) @ values.T, torch.float32)


@pytest.mark.parametrize("tokens", [1, 5, 17, 131])
@TYPES
def test_every_way_that_tuning_may_choose(tokens, dtype):
    rng = np.random.default_rng(1)
    rows, columns = (2 * 135, 1104) if ON_GPU else (2 * 35, 144)
    weight, values = random_packed(rng, native.CODE_FORMATS["4-bit-zero-points"], rows, columns)
    x, bias = normal(rng, dtype, tokens, columns, scale=0.02), normal(rng, torch.float32, rows)
    scales = normal(rng, torch.float32, tokens, 1)
    gate, up = np.split(as_float64(x) @ values.T * as_float64(scales) + as_float64(bias), 2, axis=1)
    for way in tilings(tokens, weight, dtype == torch.float32):
        to = Target(poisoned(tokens, rows // 2, torch.float32), bias, None, scales)
        assert_close(launch(way, x, weight, to, "silu", True), ACTIVATIONS["silu"](gate) * up, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("tokens", [0, 1, 66])
def test_bias_activation_and_residual_on_a_ragged_width(activation, tokens):
    rng = np.random.default_rng(2)
    weight, values = random_packed(rng, native.CODE_FORMATS["3-bit"], 131, 41)
    x, bias, residual = (
        normal(rng, torch.float32, *shape, scale=0.2) for shape in ((tokens, 41), (131,), (tokens, 131))
    )
    found = multiply(x, weight, Epilogue(torch.float32, activation, residual=residual), bias)
    assert found.shape == (tokens, 131)
    if tokens:
        expected = ACTIVATIONS[activation](as_float64(x) @ values.T + as_float64(bias)) + as_float64(residual)
        assert_close(found, expected, torch.float32)
        assert torch.equal(found, multiply(x, weight, Epilogue(torch.float32, activation, residual=residual), bias))


@pytest.mark.parametrize("ops", [TorchOps, TritonOps])
@pytest.mark.parametrize("centred", [False, True])
@TYPES
def test_norms(ops, centred, dtype):
    rng = np.random.default_rng(3)
    x, weight, bias = (normal(rng, torch.float32, *shape) + 1 for shape in ((3, 77), (77,), (77,)))
    norm = Norm(None, 0.25, centred=centred)
    found = ops(None, None)._normalise(x, norm, weight, bias if centred else None, Epilogue(dtype))
    values = as_float64(x) - centred * as_float64(x).mean(1, keepdims=True)
    expected = values / np.sqrt((values**2).mean(1, keepdims=True) + 0.25) * as_float64(weight)
    assert found.dtype == dtype
    assert_close(found, expected + centred * as_float64(bias), dtype)


@pytest.mark.parametrize("ops", [TorchOps, TritonOps])
@pytest.mark.parametrize("run", [11, None])
def test_norms_of_runs_or_with_no_weights_add_a_residual(ops, run):
    rng = np.random.default_rng(3)
    x, residual, weight = (normal(rng, torch.float32, *shape, scale=1e5) for shape in ((3, 77), (3, 77), (11,)))
    found = ops(None, None)._normalise(
        x, Norm(None, 0.25), weight if run else None, None, Epilogue(torch.float32, residual=residual)
    )
    runs = rms(as_float64(x).reshape(3, -1, run or 77), 0.25) * (as_float64(weight) if run else 1)
    assert_close(found, runs.reshape(3, 77) + as_float64(residual), torch.float32)


def rms(x, epsilon):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)


def reference_attention(qkv, a, rope, slopes):
    heads = qkv.reshape(len(qkv), -1, a.head_dim)
    q, k, v = (heads[:, i::3] for i in range(3)) if a.interleaved else np.split(heads, [a.heads, -a.key_heads], axis=1)
    if rope is not None:
        spin = np.exp(1j * rope)[:, None]
        q, k = (spin * (low + 1j * high) for low, high in (np.split(q, 2, axis=2), np.split(k, 2, axis=2)))
    k, v = (np.repeat(x, a.heads // a.key_heads, axis=1) for x in (k, v))
    distance = np.arange(len(qkv)) - np.arange(len(qkv))[:, None]
    scores = a.scale * np.einsum("qhd,khd->hqk", q, k.conj()).real + slopes[:, None, None] * distance
    weights = np.exp(np.where(distance <= 0, scores, -np.inf))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v).reshape(len(qkv), -1)


@pytest.mark.parametrize("ops", [TorchOps, TritonOps])
@pytest.mark.parametrize(
    ("heads", "key_heads", "dim", "alibi", "programs"),
    [(3, 1, 12, False, 1), (2, 2, 24, True, 8), (17, 1, 80, False, 2)],
)
@TYPES
def test_paged_attention(ops, heads, key_heads, dim, alibi, programs, dtype, monkeypatch):
    """Three sequences on shuffled pages that hold NaN: prompts, then a chunk, a draft and a token together."""
    monkeypatch.setattr(attention_kernels, "PROGRAMS", programs)
    rng, a = np.random.default_rng(4), Attention((), None, heads, key_heads, dim, 0.2, interleaved=alibi)
    chunks = [(9, 70), (66, 2), (1, 1)] if heads < 16 else [(1, 9), (1, 2), (1, 1)]
    inputs = [normal(rng, dtype, sum(counts), (heads + 2 * key_heads) * dim) for counts in chunks]
    frequencies, slopes = rng.random(dim // 2), alibi * rng.random(heads).astype(np.float32)
    cache = torch.full((2, 15, 16, key_heads, dim), math.nan, dtype=dtype, device=DEVICE)
    mixer = PagedLayer(cache, HeadParams(slopes=torch.tensor(slopes, device=DEVICE) if alibi else None))
    pages = [array("i", each.tolist()) for each in rng.permutation(15).reshape(3, 5)]
    expected = [
        reference_attention(as_float64(x), a, None if alibi else np.outer(range(len(x)), frequencies), slopes)
        for x in inputs
    ]
    for spans in ([(0, first) for first, _ in chunks], chunks):
        works = [Work(array("i", [0] * 80), own, *span, 0) for own, span in zip(pages, spans, strict=True)]
        batch = ragged(works, torch.device(DEVICE))
        turned = np.outer(batch.positions.tolist(), frequencies)
        rope = None if alibi else torch.tensor(np.hstack([np.cos(turned), np.sin(turned)])).float().to(DEVICE)
        qkv = torch.cat([x[start:][:count] for x, (start, count) in zip(inputs, spans, strict=True)])
        found = ops(None, batch)._attend(qkv, a, mixer, rope, qkv.dtype)
        assert_close(found, np.vstack([y[start:][:n] for y, (start, n) in zip(expected, spans, strict=True)]), dtype)


def reference_features(qkv, a, own, frequencies, read):
    """Token by token and head by head. Gives the outputs, and the keys and values."""
    heads, half = qkv.reshape(len(qkv), -1, a.head_dim), len(frequencies)
    q, rest = np.split(heads, [a.heads * (1 + a.gated)], axis=1)
    q, gates = (q[:, ::2], q[:, 1::2]) if a.gated else (q, np.inf)
    parts = [q, rest[:, : a.key_heads], rest[:, -a.key_heads :]]
    for index, norm in enumerate([a.query_norm, a.key_norm, a.value_norm]):
        x = parts[index] = rms(parts[index], norm.epsilon) * as_float64(own.gains[index]) if norm else parts[index] + 0
        if index < 2:
            spin = np.exp(1j * np.outer(range(len(x)), frequencies))[:, None]
            turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * spin
            x[..., :half], x[..., half : 2 * half] = turned.real, turned.imag
    (q, k, v), out = [parts[0], *(read or parts[1:])], np.empty(q.shape)
    for token, head in np.ndindex(q.shape[:2]):
        seen = slice(max(0, token + 1 - (a.window or len(q))), token + 1), head // (a.heads // a.key_heads)
        scores = a.scale * k[seen] @ q[token, head]
        weights = np.exp(a.soft_cap * np.tanh(scores / a.soft_cap) if a.soft_cap else scores)
        out[token, head] = weights @ v[seen] / (weights.sum() + (math.exp(own.sinks[head]) if a.sinks else 0))
    return (out / (1 + np.exp(-gates))).reshape(len(q), -1), (k, v)


NORMS = {"query_norm": Norm(None, 0.5), "key_norm": Norm(None, 0.25)}


@pytest.mark.parametrize("ops", [TorchOps, TritonOps])
@pytest.mark.parametrize(
    ("features", "dim", "turned", "programs", "dtype"),
    [
        ({"window": 18, "soft_cap": 1.5}, 12, 12, 1, torch.float16),
        ({"window": 18, "sinks": True}, 12, 12, 4, torch.float32),
        ({"gated": True} | NORMS, 24, 8, 4, torch.float16),
        ({"window": 5, "values_are_keys": True, "value_norm": Norm(None, 1.0)} | NORMS, 136, 136, 1, torch.float32),
    ],
)
def test_attention_features(ops, features, dim, turned, programs, dtype, monkeypatch):
    """A prompt, a chunk and a draft, each in a layer and in one that reads its cache. Pages left behind are gone."""
    monkeypatch.setattr(attention_kernels, "PROGRAMS", programs)
    rng, first = np.random.default_rng(5), Attention((), None, 2, 1, dim, 0.2, **features)
    second, norms = replace(first, source=first), (first.query_norm, first.key_norm, first.value_norm)
    gains = tuple(norm and 1 + normal(rng, torch.float32, dim, scale=0.3) for norm in norms)
    own = HeadParams(sinks=first.sinks and 2 + normal(rng, torch.float32, 2), gains=gains, window=first.window)
    mixer = PagedLayer(torch.full((2, 4, 16, 1, dim), math.nan, dtype=dtype, device=DEVICE), own)
    queries, frequencies = 2 * (1 + first.gated), rng.random(turned // 2)
    inputs = [normal(rng, dtype, 52, heads * dim) for heads in (queries + 2 - first.values_are_keys, queries)]
    expected, cached = reference_features(as_float64(inputs[0]), first, own, frequencies, None)
    results = expected, reference_features(as_float64(inputs[1]), second, own, frequencies, cached)[0]
    for start, count in (0, 37), (37, 13), (50, 2):
        gone, pages = max(0, start + 1 - first.window) // 16 if first.window else 0, array("i", [2, 0, 3, 1])
        window_pages = array("i", [2**30] * gone) + pages[gone:] if first.window else None
        work = Work(array("i", [0] * 52), pages[::-1], start, count, 0, window_pages=window_pages)
        angles, batch = np.outer(range(start, start + count), frequencies), ragged([work], torch.device(DEVICE))
        rope = torch.tensor(np.hstack([np.cos(angles), np.sin(angles)])).float().to(DEVICE)
        for layer, x, y in zip((first, second), inputs, results, strict=True):
            assert_close(
                ops(None, batch)._attend(x[start:][:count], layer, mixer, rope, x.dtype), y[start:][:count], dtype
            )


@pytest.mark.parametrize("ops", [TorchOps, TritonOps])
def test_values_past_float16_are_clamped_in_the_cache(ops):
    a, cache = Attention((), None, 1, 1, 2, 1.0), torch.zeros(2, 1, 16, 1, 2, dtype=torch.float16, device=DEVICE)
    batch = ragged([Work(array("i", [0]), array("i", [0]), 0, 1, 1)], torch.device(DEVICE))
    qkv = torch.tensor([[1, 1, 1e6, 1, 1e6, -1e6]], device=DEVICE)
    assert ops(None, batch)._attend(qkv, a, PagedLayer(cache, HeadParams()), None, qkv.dtype).tolist() == [
        [65504, -65504]
    ]


def test_tuning_keeps_the_fastest_way_on_disk(monkeypatch, tmp_path):
    import triton

    def run(way):
        if way in short_of_memory:
            raise torch.OutOfMemoryError
        if way == "too large":
            raise triton.OutOfResources(2, 1, "shared memory")
        ran.append(way)
        return {"slow": 2.0, "fast": 1.0}[way]

    def best(gpu="A", key=1):
        """As a new process would."""
        ran.clear()
        monkeypatch.setattr(tuning, "_chosen", {})
        monkeypatch.setattr(tuning, "gpu_name", lambda device: gpu)
        return tuning.best(torch.device("cpu"), key, lambda: ["too large", "slow", "fast"], run), bool(ran)

    ran, short_of_memory = [], []
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "seconds", lambda call: call())
    assert [best(), best(), best(gpu="B"), best(key=2)] == [("fast", timed) for timed in (True, False, True, True)]
    for path in (tmp_path / "tuning").iterdir():
        path.write_bytes(b"\xff damaged")
    assert [best(), best()] == [("fast", True), ("fast", False)]
    short_of_memory.append("fast")
    assert best(key=3) == ("slow", True)
    short_of_memory.clear()
    assert best(key=3) == ("fast", True)
    monkeypatch.setenv("TOKENLOOM_CACHE", str(path))  # a file, so nothing can be written
    assert best() == ("fast", True)
