"""What encoders and pictures add to the native operations: against float64, and against the portable kernels."""

from array import array

import numpy as np
import pytest
from support.native import PORTABLE, assert_same_bits, rows, run, sequence

HEADS, DIM, TOKENS, REACH = 2, 20, 300, 320
RNG = np.random.default_rng(0)
QKV, BIASES, X = (
    RNG.standard_normal(shape).astype(np.float32) for shape in ((TOKENS, 3 * HEADS * DIM), (HEADS, 2 * REACH), (18, 21))
)
# The blocks, the keys that a query sees ahead, its window, and whether there are biases.
CASES = {
    "an encoder": ([0, TOKENS], 2**24, None, True),
    "a window on both sides": ([0, TOKENS], 37, 38, False),
    "pictures": ([5, 70, 70, 73, 240, 290], 2**24, None, False),
    "pictures and a window": ([5, 70, 250, 262], 2**24, 20, False),
}


def attend(runtime, case, width, ends=(TOKENS,)):
    blocks, ahead, window, biased = CASES[case]
    page_bytes = HEADS * 16 * (4 * (DIM + 32) if width == 4 else 64 * width + 8)
    fixed = {"heads": HEADS, "key_heads": HEADS, "dim": DIM, "scale": 0.3, "element_bytes": width, "ahead": ahead}
    fixed |= {"cache": np.zeros(19 * page_bytes, np.uint8), "window": window, "keeps_all_pages": True}
    fixed |= {"biases": BIASES, "bias_reach": REACH} if biased else {}
    out = np.zeros((TOKENS, HEADS * DIM), np.float32)
    for start, end in zip((0, *ends), ends, strict=False):
        own = array("i", [at for pair in zip(blocks[::2], blocks[1::2], strict=True) if pair[1] <= end for at in pair])
        args = fixed | {"in": rows(QKV[start:end]), "out": rows(part := out[start:end].copy())}
        run(runtime, "attention", args, sequence(end - start, start, blocks=own or None))
        out[start:end] = part
    return out


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("width", "tolerance"), [(4, 2e-5), (2, 1e-3)])
def test_looking_ahead_agrees_with_float64(case, width, tolerance):
    blocks, ahead, window, biased = CASES[case]
    q, k, v = QKV.astype(np.float64).reshape(TOKENS, 3, HEADS, DIM).swapaxes(0, 1)
    distance, run_of = np.arange(TOKENS) - np.arange(TOKENS)[:, None], np.searchsorted(blocks, range(TOKENS), "right")
    together = (run_of == run_of[:, None]) & (run_of % 2 == 1) & (distance <= ahead)
    seen = ((distance <= 0) | together) & (distance > -(window or np.inf))
    weights = seen * np.exp(0.3 * np.einsum("qhd,khd->hqk", q, k) + biased * BIASES[:, REACH + distance])
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(TOKENS, -1)
    np.testing.assert_allclose(attend(PORTABLE, case, width), expected, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("width", [4, 2])
def test_looking_ahead_does_not_depend_on_kernels_or_chunks(runtime, case, width):
    ends = (3, 73, 239, 290, TOKENS) if "pictures" in case else (TOKENS,)
    assert_same_bits(attend(runtime, case, width, ends), attend(PORTABLE, case, width))


def test_a_step_may_not_end_inside_a_block():
    with pytest.raises(ValueError, match="cut by the end of the step"):
        run(PORTABLE, "port", {"out": rows(X), "index": 0}, sequence(18, blocks=array("i", [2, 19])))


@pytest.mark.parametrize(
    ("mode", "pooled"),
    [
        ("cls", lambda x, places: x[0]),
        ("max", lambda x, places: x.max(0)),
        ("mean", lambda x, places: x.mean(0)),
        ("mean_sqrt_len_tokens", lambda x, places: x.sum(0) / len(x) ** 0.5),
        ("weightedmean", lambda x, places: np.average(x, 0, places + 1)),
    ],
)
def test_pooling(runtime, mode, pooled):
    outs = [np.zeros((3, 21), np.float32) for _ in range(2)]
    for on, out in zip((runtime, PORTABLE), outs, strict=True):
        texts = sequence(11, wanted=2, pooled_from=3), sequence(6), sequence(1, wanted=1)
        run(on, "pool", {"in": rows(X), "out": rows(out, True), "pooling": mode}, *texts)
    assert_same_bits(*outs)
    first = pooled(X[3:11].astype(np.float64), np.arange(3, 11))
    np.testing.assert_allclose(outs[0], [first, first, X[17]], atol=1e-6)


def test_merging_and_clamping(runtime):
    for width, expected in ((21, X.reshape(2, 9, 21).mean(1)), (189, X.reshape(2, 189))):
        out = np.zeros((2, width), np.float32)
        run(runtime, "merge", {"in": rows(X), "out": rows(out, True), "run": 9}, sequence(18, wanted=2))
        np.testing.assert_allclose(out, expected, atol=1e-6)
    with pytest.raises(ValueError, match="a row for each run"):
        run(runtime, "merge", {"in": rows(X), "out": rows(out, True), "run": 9}, sequence(17, wanted=2))
    run(runtime, "clamp", {"in": rows(X), "out": rows(out := np.zeros_like(X)), "low": -0.5, "high": 1.0}, sequence(18))
    assert_same_bits(out, X.clip(-0.5, 1))


@pytest.mark.parametrize("port", [0, 2])
def test_a_port_takes_the_part_of_an_inset_that_is_in_the_step(runtime, port):
    x, tapped = X.copy(), np.zeros((4, 21), np.float32)
    insets = [{"port": each, "start": start, "count": 5, "rows": X[:5]} for each in (port, 1) for start in (7, 20)]
    second = sequence(12, start=10, wanted=4, insets=insets, tap=port, tapped=tapped)
    run(runtime, "port", {"out": rows(x), "index": port}, sequence(6), second)
    expected = X.copy()
    expected[[6, 7, 16, 17]] = X[[3, 4, 0, 1]] + bool(port) * X[[6, 7, 16, 17]]
    assert_same_bits(x, expected)
    assert_same_bits(tapped, expected[-4:])
