"""Latent attention against float64 and against the portable kernels."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.native import PORTABLE, assert_same_bits, rows, run, sequence


@dataclass
class Shape:
    heads: int
    rank: int
    rotated: int
    paired: bool = True
    rotary_size: float = 1  # of the key's rotated part. The queries' is as much smaller

    def inputs(self, tokens):
        """The absorbed queries, the queries as projected, the key, and the angles."""
        rng = np.random.default_rng(0)
        absorbed, queries, key = (
            rng.standard_normal((tokens, width)).astype(np.float32)
            for width in (self.heads * self.rank, self.heads * (3 + self.rotated), self.rank + self.rotated)
        )
        key[:, self.rank :] *= self.rotary_size
        turns = np.arange(tokens)[:, None] * np.geomspace(1, 1e-3, self.rotated // 2)
        return absorbed, queries / self.rotary_size, key, np.hstack([np.cos(turns), np.sin(turns)]).astype(np.float32)

    def args(self, pages, width):
        dims = np.array([self.rank, self.rotated])
        page_bytes = 16 * (4 * dims if width == 4 else -(-dims // 16) * 16 * width + 4).sum()
        return {
            **{"heads": self.heads, "key_heads": 1, "dim": self.rank, "paired": self.paired},
            **{"scale": self.rank**-0.5, "element_bytes": width, "cache": np.full(pages * page_bytes, 255, np.uint8)},
        }

    def attend(self, runtime, inputs, chunks, width):
        """Feeds the tokens in chunks, through shuffled pages that start out full of NaN."""
        pages = np.random.default_rng(1).permutation(-(-sum(chunks) // 16))
        fixed, out, start = self.args(len(pages), width), np.zeros_like(inputs[0]), 0
        for size in chunks:
            named = zip(("in", "queries", "key", "angles", "out"), (*inputs, out), strict=True)
            args = fixed | {name: rows(each[start : start + size]) for name, each in named}
            run(runtime, "attention", args, sequence(size, start, 0, pages=pages))
            start += size
        return out

    def in_float64(self, inputs):
        absorbed, queries, key, angles = (each.astype(np.float64) for each in inputs)
        tokens, (cos, sin) = len(key), np.split(angles[:, None], 2, -1)

        def rotated(x):
            a, b = (x[..., 0::2], x[..., 1::2]) if self.paired else np.split(x, 2, -1)
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

        latents, turned = key[:, : self.rank], rotated(key[:, None, self.rank :])[:, 0]
        scores = absorbed.reshape(tokens, self.heads, -1) @ latents.T
        scores += rotated(queries.reshape(tokens, self.heads, -1)[..., 3:]) @ turned.T
        weights = np.exp(scores * self.rank**-0.5) * np.tri(tokens)[:, None]
        return (weights / weights.sum(-1, keepdims=True) @ latents).reshape(tokens, -1)


SHAPES = [Shape(5, 80, 20), Shape(3, 9, 2, paired=False), Shape(1, 256, 64, rotary_size=1024)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("width", "tolerance"), [(4, 2e-5), (2, 1.5e-3), (1, 5e-2)])
def test_latent_attention_agrees_with_float64_and_has_the_same_bits(runtime, shape, width, tolerance):
    """A rotary part a thousand times as large as the latent costs an integer cache nothing."""
    inputs = shape.inputs(280)
    found = shape.attend(runtime, inputs, [1, 2, 14, 232, 29, 1, 1], width)
    np.testing.assert_allclose(found, shape.in_float64(inputs), atol=tolerance)
    assert_same_bits(found, shape.attend(PORTABLE, inputs, [280], width))


@pytest.mark.parametrize("width", [4, 2, 1])
@pytest.mark.parametrize("column", [0, -1], ids=["latent", "rotary"])
def test_a_nan_in_a_latent_key_reaches_only_later_tokens(runtime, width, column):
    shape = Shape(4, 16, 4)
    inputs = shape.inputs(20)
    clean = shape.attend(runtime, inputs, [20], width)
    inputs[2][7, column] = np.nan
    spoiled = shape.attend(runtime, inputs, [20], width)
    assert_same_bits(spoiled[:7], clean[:7])
    assert not np.isfinite(spoiled[7:]).all(axis=1).any()


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"key": rows(np.zeros((1, 16), np.float32))}, "key"),
        ({"key": rows(np.zeros((1, 22), np.float32))}, "queries|angles"),
        ({"queries": rows(np.zeros((1, 6), np.float32))}, "queries"),
        ({"angles": None}, "angles"),
        ({"window": 4}, "key"),
        ({"cache": np.zeros(1000, np.uint8)}, "pages"),
    ],
)
def test_latent_arguments_that_do_not_fit_are_refused(changes, name):
    shape = Shape(2, 16, 4)
    inputs = shape.inputs(1)
    named = zip(("in", "queries", "key", "angles", "out"), (*inputs, inputs[0].copy()), strict=True)
    args = shape.args(1, 4) | {key: rows(each) for key, each in named} | changes
    with pytest.raises(ValueError, match=name):
        run(PORTABLE, "attention", args, sequence(1, 0, 0, pages=np.arange(1)))
