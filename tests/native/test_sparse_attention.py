"""Attention to the runs of keys that an indexer chooses, against float64 and against the portable kernels."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.native import PORTABLE, assert_same_bits, rows, run, sequence

TOKENS, TURNED, INDEX_HEADS = 330, 6, 5
TURNS = np.arange(TOKENS)[:, None] * np.geomspace(1, 1e-2, TURNED // 2)
ANGLES = np.hstack([np.cos(TURNS), np.sin(TURNS)]).astype(np.float32)


def rotated(x, angles):
    (cos, sin), (a, b, rest) = np.split(angles[:, None], 2, -1), np.split(x, [TURNED // 2, TURNED], -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


@dataclass
class Shape:
    heads: int
    key_heads: int
    dim: int
    index_dim: int
    budget: int
    ratio: int

    def inputs(self):
        width = (self.heads + 2 * self.key_heads) * self.dim + (INDEX_HEADS + 1) * self.index_dim
        return np.random.default_rng(0).standard_normal((TOKENS, width)).astype(np.float32)

    def attend(self, runtime, qkv, steps, width, **changes):
        """Feeds (start, end) in turn, through shuffled pages that start out full of NaN."""
        pages = np.random.default_rng(1).permutation(-(-TOKENS // 16))
        padded, *index = (-(-n // 16) * 16 for n in (self.dim, self.index_dim, TURNED + self.ratio * self.index_dim))
        page_bytes = self.key_heads * 16 * (4 * (self.dim + padded) if width == 4 else 2 * padded * width + 8)
        page_bytes += 4 * sum(index) * 16 // self.ratio
        norm = {"weight": np.ones(self.index_dim, np.float32), "epsilon": 0.0}
        indexer = vars(self) | {"heads": INDEX_HEADS, "dim": self.index_dim, "query_norm": norm, "key_norm": norm}
        fixed = vars(self) | {"scale": self.dim**-0.5, "element_bytes": width, "indexer": indexer | changes}
        fixed["cache"] = np.full(len(pages) * page_bytes, 255, np.uint8)
        out = np.zeros((TOKENS, self.heads * self.dim), np.float32)
        for start, end in steps:
            own = {name: rows(each[start:end]) for name, each in (("in", qkv), ("angles", ANGLES), ("out", out))}
            run(runtime, "attention", fixed | own, sequence(end - start, start, 0, pages=pages))
        return out

    def in_float64(self, qkv):
        heads, index = np.split(qkv.astype(np.float64), [(self.heads + 2 * self.key_heads) * self.dim], 1)
        q, k, v = np.split(heads.reshape(TOKENS, -1, self.dim), [self.heads, self.heads + self.key_heads], 1)
        q, (k, v) = rotated(q, ANGLES), (np.repeat(t, self.heads // self.key_heads, 1) for t in (rotated(k, ANGLES), v))
        asking, own = np.split(index.reshape(TOKENS, -1, self.index_dim), [INDEX_HEADS], 1)
        runs = own[: TOKENS // self.ratio * self.ratio].reshape(-1, self.ratio, 1, self.index_dim).mean(1)
        asking, runs = (t / np.sqrt((t**2).mean(-1, keepdims=True)) for t in (asking, runs))
        runs = rotated(runs, ANGLES[:: self.ratio][: len(runs)])[:, 0]
        ranks, seen = (rotated(asking, ANGLES) @ runs.T).clip(0).sum(1), np.tri(TOKENS)
        for token in range(TOKENS):
            order = np.argsort(-ranks[token, : (token + 1) // self.ratio], kind="stable")
            seen[token, order[self.budget // self.ratio :, None] * self.ratio + np.arange(self.ratio)] = 0
        weights = np.exp(np.einsum("qhd,khd->hqk", q, k) * self.dim**-0.5) * seen
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(TOKENS, -1)


SHAPES = [Shape(9, 1, 20, 10, 272, 4), Shape(4, 2, 16, 32, 6, 2), Shape(1, 1, 8, 6, 256, 16)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("width", "tolerance"), [(4, 2e-5), (2, 1e-3), (1, 5e-2)])
def test_sparse_attention_agrees_with_float64_and_has_the_same_bits(runtime, shape, width, tolerance):
    """Steps end within runs, and one goes back, as after a rejected draft."""
    qkv = shape.inputs()
    found = shape.attend(runtime, qkv, [(0, 1), (1, 270), (270, 301), (298, 299), (299, 300), (300, TOKENS)], width)
    np.testing.assert_allclose(found, shape.in_float64(qkv), atol=tolerance)
    assert_same_bits(found, shape.attend(PORTABLE, qkv, [(0, TOKENS)], width))


@pytest.mark.parametrize("changes", [{"ratio": 3}, {"ratio": 1}, {"budget": 7}, {"dim": 4}, {"heads": 6}], ids=str)
def test_an_indexer_that_does_not_fit_is_refused(changes):
    with pytest.raises(ValueError, match=r"ratio|dim|match the heads"):
        SHAPES[1].attend(PORTABLE, SHAPES[1].inputs(), [(0, 1)], 4, **changes)
