"""Rounding on each GGUF type's grid, judged by the gguf package's own decoder."""

import gguf
import numpy as np
import pytest
import torch

from tokenloom.quantizer import rounding
from tokenloom.quantizer.gguf.blocks import pack, unpack
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.hessian import Hessian

# The most error that plain rounding may leave in normal weights, as a share of their deviation.
ERRORS = {
    "Q2_K": 0.305, "Q3_K": 0.157, "Q4_0": 0.083, "Q4_1": 0.074, "IQ4_NL": 0.077, "IQ4_XS": 0.079, "Q4_K": 0.074,
    "Q5_0": 0.041, "Q5_1": 0.036, "Q5_K": 0.037, "Q6_K": 0.0185, "Q8_0": 0.0051,
}  # fmt: skip


def drawn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def decoded(rounded):
    return gguf.dequantize(pack(rounded), gguf.GGMLQuantizationType[rounded.grid.name])


@pytest.mark.parametrize("kind", ERRORS)
def test_the_blocks_hold_what_was_rounded(kind):
    weights = drawn(512, 40)
    rounded = rounding.round_plainly(weights, grid := Grid.of(kind))
    np.testing.assert_allclose(decoded(rounded), rounded.weights(), atol=1e-6)
    np.testing.assert_array_equal(unpack(pack(rounded), grid).weights(), rounded.weights())
    assert np.std(decoded(rounded) - weights.T.numpy()) < ERRORS[kind]


@pytest.mark.parametrize("kind", ERRORS)
def test_calibration_lowers_the_error_of_the_outputs(kind):
    weights, mixing = drawn(256, 24), drawn(256, 256, seed=1) * 0.97 ** torch.arange(256)[:, None]
    inputs, others = (drawn(1024, 256, seed=seed) @ mixing for seed in (2, 3))
    hessian, grid = Hessian.of(inputs.T @ inputs, True, [Grid.of(kind).group_size]), Grid.of(kind)
    calibrated, plain = (
        float((others @ (torch.from_numpy(decoded(each)).T - weights)).norm())
        for each in (rounding.round_matrix(weights, hessian, grid), rounding.round_plainly(weights, grid))
    )
    assert calibrated < 0.5 * plain


@pytest.mark.parametrize("kind", ERRORS)
def test_odd_rows_are_kept(kind):
    weights = drawn(256, 6)
    weights[:, 0], weights[:, 1], weights[:, 2], weights[:, 3] = 0, 0.25, weights[:, 2].abs(), -weights[:, 3].abs()
    weights[:, 4] *= 1e-3
    weights[7, 5] = 3000
    grid, hessian = Grid.of(kind), Hessian.of(torch.eye(256), True, [Grid.of(kind).group_size])
    for rounded in (rounding.round_plainly(weights, grid), rounding.round_matrix(weights, hessian, grid)):
        errors = (torch.from_numpy(decoded(rounded)).T - weights).norm(dim=0)
        assert (errors < 1.5 * ERRORS[kind] * weights.norm(dim=0) + 1e-4).all(), errors / weights.norm(dim=0)
