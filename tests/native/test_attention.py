"""Attention, norms and position tables against float64, and against the portable kernels."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.native import PORTABLE, assert_same_bits, rows, run, sequence


@dataclass
class Shape:
    heads: int
    key_heads: int
    dim: int
    rotary: bool = False
    alibi: bool = False
    interleaved: bool = False
    window: int | None = None
    gated: bool = False
    values_are_keys: bool = False
    extras: bool = False  # a soft cap, sinks, norms of the heads, and rotary on their first half only

    def inputs(self, tokens):
        shape = (tokens, ((1 + self.gated) * self.heads + (2 - self.values_are_keys) * self.key_heads) * self.dim)
        return np.random.default_rng(0).standard_normal(shape).astype(np.float32)

    def angles(self, tokens):
        turns = np.arange(tokens)[:, None] * np.geomspace(1, 1e-3, self.dim // (4 if self.extras else 2))
        return np.hstack([np.cos(turns), np.sin(turns)]).astype(np.float32)

    def gains(self):
        return np.linspace(0.5, 1.2, self.dim, dtype=np.float32)

    def slopes(self):
        return np.geomspace(0.5, 0.004, self.heads).astype(np.float32)

    def attend(self, runtime, qkv, chunks, width, wanted=None):
        """Feeds the tokens in chunks, through shuffled pages that start out full of NaN."""
        count = -(-len(qkv) // 16)
        pages = np.random.default_rng(1).permutation(count + 2)[:count]
        padded = -(-self.dim // 16) * 16
        page_bytes = self.key_heads * 16 * (4 * (self.dim + padded) if width == 4 else 2 * padded * width + 8)
        fixed = vars(self) | {"scale": self.dim**-0.5, "element_bytes": width}
        fixed["slopes"] = self.slopes() if self.alibi else None
        fixed["cache"] = np.full((count + 2) * page_bytes, 255, np.uint8)
        if self.extras:
            norm = {"weight": self.gains(), "epsilon": 0.1}
            fixed |= {
                "soft_cap": 2.0,
                "sinks": 9 * self.slopes(),
                "query_norm": norm,
                "key_norm": norm,
                "value_norm": norm,
            }
        outputs, start = [], 0
        for size in chunks:
            out = np.zeros((wanted or size, self.heads * self.dim), np.float32)
            angles = rows(self.angles(len(qkv))[start : start + size]) if self.rotary else None
            args = fixed | {"in": rows(qkv[start : start + size]), "out": rows(out, bool(wanted)), "angles": angles}
            seen = np.arange(count) >= (start + 1 - (self.window or 10**6)) // 16
            windowed = np.where(seen, pages, -7).astype(np.int32)
            run(runtime, "attention", args, sequence(size, start, wanted or 0, pages=pages, window_pages=windowed))
            outputs.append(out)
            start += size
        return np.vstack(outputs)

    def in_float64(self, qkv):
        x = qkv.astype(np.float64).reshape(len(qkv), -1, self.dim)
        q, k = np.split(x, [(1 + self.gated) * self.heads], 1)
        q, gates = (q[:, ::2], 1 / (1 + np.exp(-q[:, 1::2]))) if self.gated else (q, 1)
        k, v = k[:, : self.key_heads], k[:, -self.key_heads :]
        if self.interleaved:
            q, k, v = (x[:, i::3] for i in range(3))
        if self.extras:
            q, k, v = (t / np.sqrt((t**2).mean(-1, keepdims=True) + 0.1) * self.gains() for t in (q, k, v))
        if self.rotary:
            cos, sin = np.split(self.angles(len(qkv))[:, None].astype(np.float64), 2, -1)
            q, k = (
                np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)
                for a, b, rest in (np.split(t, [cos.shape[-1], 2 * cos.shape[-1]], -1) for t in (q, k))
            )
        k, v = (np.repeat(t, self.heads // self.key_heads, axis=1) for t in (k, v))
        distance = np.arange(len(qkv))[None] - np.arange(len(qkv))[:, None]
        scores = np.einsum("qhd,khd->hqk", q, k) * self.dim**-0.5
        scores = 2 * np.tanh(scores / 2) if self.extras else scores
        scores += self.alibi * self.slopes()[:, None, None] * distance
        weights = np.exp(np.where((distance <= 0) & (distance > -(self.window or np.inf)), scores, -np.inf))
        totals = weights.sum(-1, keepdims=True) + self.extras * np.exp(9 * self.slopes()[:, None, None])
        return (np.einsum("hqk,khd->qhd", weights / totals, v) * gates).reshape(len(qkv), -1)


SHAPES = [
    Shape(3, 1, 64, rotary=True),
    Shape(3, 3, 9, alibi=True, interleaved=True),
    Shape(4, 2, 84, rotary=True, alibi=True),
    Shape(2, 1, 20, rotary=True, window=21, gated=True, extras=True),
    Shape(1, 1, 16, window=3, values_are_keys=True, extras=True),
    Shape(2, 2, 8, window=260),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("width", "tolerance"), [(4, 2e-5), (2, 1e-3), (1, 5e-2)])
def test_portable_attention_agrees_with_float64(shape, width, tolerance):
    qkv = shape.inputs(530)
    np.testing.assert_allclose(shape.attend(PORTABLE, qkv, [530], width), shape.in_float64(qkv), atol=tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("width", [4, 2, 1])
def test_attention_does_not_depend_on_kernels_or_chunks(runtime, shape, width):
    qkv = shape.inputs(280)
    expected = shape.attend(PORTABLE, qkv, [280], width)
    assert_same_bits(shape.attend(runtime, qkv, [1, 2, 14, 232, 29, 1, 1], width), expected)


@pytest.mark.parametrize("wanted", [1, 30])
def test_attending_for_the_wanted_rows_alone(runtime, wanted):
    shape = Shape(2, 1, 8)
    qkv = shape.inputs(530)
    assert_same_bits(shape.attend(runtime, qkv, [530], 2, wanted), shape.attend(PORTABLE, qkv, [530], 2)[-wanted:])


@pytest.mark.parametrize("width", [4, 2, 1])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("spoiled_part", [slice(None), slice(35, 36), slice(50, 51)], ids=["all", "key", "value"])
@pytest.mark.parametrize(("window", "last"), [(None, 20), (4, 11)])
def test_a_nan_reaches_only_the_tokens_that_see_it(runtime, width, poison, spoiled_part, window, last):
    shape = Shape(2, 1, 16, window=window)
    qkv = np.abs(shape.inputs(20))
    clean = shape.attend(runtime, qkv, [20], width)
    qkv[7, spoiled_part] = poison
    spoiled = shape.attend(runtime, qkv, [20], width)
    assert_same_bits(spoiled[:7], clean[:7])
    assert_same_bits(spoiled[last:], clean[last:])
    assert not np.isfinite(spoiled[7:last]).all(axis=1).any()


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize(("width", "largest"), [(2, 16383), (1, 127)])
def test_values_of_any_size_are_rounded_to_nearest_in_the_cache(runtime, size, width, largest):
    values = np.random.default_rng(0).uniform(-size, size, 1000).astype(np.float32)
    qkv = np.concatenate([np.zeros(2 * len(values), np.float32), values])[None]
    out = Shape(1, 1, len(values)).attend(runtime, qkv, [1], width)
    assert np.abs(out[0] - values).max() <= 0.51 * size / largest


@pytest.mark.parametrize("dim", [8, 512])
@pytest.mark.parametrize("width", [2, 1])
@pytest.mark.parametrize("chunks", [[260], [256, 1, 3]], ids=str)
def test_integer_sums_do_not_overflow(runtime, dim, width, chunks):
    """Every element is as large as any, and every weight. One key then points the other way, and must lose."""
    shape, qkv = Shape(1, 1, dim), np.full((260, 3 * dim), 2, np.float32)
    qkv[257, dim:] = -2
    np.testing.assert_allclose(shape.attend(runtime, qkv, chunks, width), shape.in_float64(qkv), rtol=2e-3)


@pytest.mark.parametrize("width", [1, 16, 77])
@pytest.mark.parametrize("centred", [False, True])
def test_norms(runtime, width, centred):
    x, (weight, bias) = np.split(np.random.default_rng(0).normal(1, 3, (42, width)).astype(np.float32), [40])

    def normalise(on):
        out = np.zeros_like(x)
        args = {"in": rows(x), "out": rows(out), "weight": weight, "epsilon": 1e-5, "centred": centred}
        run(on, "norm", args | {"bias": bias if centred else None}, sequence(len(x)))
        return out

    shifted = x.astype(np.float64) - centred * x.mean(axis=1, keepdims=True, dtype=np.float64)
    expected = shifted / np.sqrt((shifted**2).mean(axis=1, keepdims=True) + 1e-5) * weight + centred * bias
    np.testing.assert_allclose(normalise(runtime), expected, atol=1e-5)
    assert_same_bits(normalise(runtime), normalise(PORTABLE))


@pytest.mark.parametrize("start", [0, 1_000_000])
def test_angles(runtime, start):
    frequencies = np.geomspace(1, 1e-6, 20).astype(np.float32)

    def angles(on):
        out = np.zeros((50, 40), np.float32)
        run(on, "angles", {"out": rows(out), "frequencies": frequencies}, sequence(50, start))
        return out

    turns = (np.arange(start, start + 50, dtype=np.float32)[:, None] * frequencies).astype(np.float64)
    np.testing.assert_allclose(angles(runtime), np.hstack([np.cos(turns), np.sin(turns)]), rtol=0, atol=3.1e-8)
    assert_same_bits(angles(runtime), angles(PORTABLE))


@pytest.mark.parametrize("base", [0.3, 2.0, 500000.0])
def test_powers(runtime, base):
    exponents = np.linspace(-8, 8, 97)
    np.testing.assert_allclose(runtime.powers(base, exponents), base**exponents, rtol=1e-13)
    assert runtime.powers(base, exponents) == PORTABLE.powers(base, exponents)


@pytest.mark.parametrize("streams", [1, 8])
def test_the_bandwidth_probe_reads_every_word(runtime, streams):
    words, total = np.random.default_rng(0).integers(0, 2**32, 2**19, np.uint32), np.zeros(1, np.uint32)
    runtime.run("read_memory", {"data": words, "streams": streams, "sum": total})
    assert total[0] == words.sum(dtype=np.uint32)
