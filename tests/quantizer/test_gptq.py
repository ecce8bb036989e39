"""The quantiser's arithmetic, against NumPy in float64 and transformers."""

import itertools
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import toys
from support.native import PORTABLE

from benchmarks.accuracy import mean_kl
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import resolve
from tokenloom.models.forward import embed, forward
from tokenloom.quantizer import gptq, gradients, rounding, sensitivity
from tokenloom.quantizer.fisher import Fisher
from tokenloom.quantizer.grids import BITS, Grid, Rounded
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import Calibration, DenseOps
from tokenloom.quantizer.nearest import round_nearest
from tokenloom.quantizer.original import read_float_model

CPU = torch.device("cpu")
WINDOWS = np.reshape(toys.random_ids(32 * 64), (32, 64))
HELD_OUT = np.reshape(toys.random_ids(8 * 64, seed=1), (8, 64))


def problem(columns=300, tokens=2000):
    """Weights [columns, rows], and correlated inputs of very different sizes."""
    rng = np.random.default_rng(0)
    mixing = np.eye(columns) + rng.standard_normal((columns, 9)) @ rng.standard_normal((9, columns)) / 3
    inputs = rng.standard_normal((tokens, columns)) @ mixing * rng.lognormal(size=columns)
    return torch.tensor(rng.standard_normal((columns, 20))).float(), torch.tensor(inputs).float()


def hessian_of(inputs, act_order=True, widths=(32, 64)):
    moments = torch.zeros(inputs.shape[1], inputs.shape[1])
    add_moments(moments, inputs)
    return Hessian.of(moments, act_order, widths)


@pytest.mark.parametrize("act_order", [False, True])
def test_the_codes_are_those_of_the_papers_algorithm(act_order, monkeypatch):
    """Which updates the weights and the inverse Hessian after each column."""
    monkeypatch.setattr(rounding, "_SWEEPS", 0)
    weights, inputs = problem()
    hessian = hessian_of(inputs, act_order)
    found = rounding.round_matrix(weights, hessian, Grid(4, 32, False))
    left, inverse = weights.double().numpy(), np.linalg.inv(hessian.matrix.double().numpy())
    agreed = []
    assert (hessian.order.tolist() == list(range(300))) != act_order
    for column in hessian.order.tolist():
        scale, zero = found.scales[:, column // 32].astype(float), found.zeros[:, column // 32]
        agreed.append(np.clip(np.round(left[column] / scale) + zero, 0, 15) == found.codes[:, column])
        left -= np.outer(inverse[column] / inverse[column, column], left[column] - found.weights()[:, column])
        inverse -= np.outer(inverse[column], inverse[column]) / inverse[column, column]
    assert np.mean(agreed) > 0.999  # float32 can settle a near tie the other way


@pytest.mark.parametrize(("bits", "symmetric"), list(itertools.product(BITS, [True, False])))
def test_each_stage_lowers_the_error_of_the_outputs(bits, symmetric, monkeypatch):
    weights, inputs = problem()

    def error(hessian):
        rounded = rounding.round_matrix(weights, hessian, Grid(bits, 64, symmetric))
        assert rounded.codes.max() < 2**bits
        return np.square(inputs.numpy() @ (weights.numpy() - rounded.weights().T)).sum()

    polished = error(hessian_of(inputs))
    monkeypatch.setattr(rounding, "_SWEEPS", 0)
    assert polished < error(hessian_of(inputs)) < 0.4 * error(hessian_of(torch.eye(300)))


@pytest.mark.parametrize("live", [0, 1, 299])
def test_dead_channels_and_a_singular_hessian_keep_their_weights(live):
    weights, inputs = problem(tokens=3)
    inputs[:, live:] = 0
    weights[:32, 0] = 0
    rounded = rounding.round_matrix(weights, hessian_of(inputs), Grid(8, 32, True))
    np.testing.assert_allclose(rounded.weights().T, weights, atol=0.2)
    assert np.abs(rounded.weights()[0, :32]).max() < 0.01


def test_the_fit_is_least_squares():
    weights, inputs = problem(columns=20)
    hessian = hessian_of(inputs)
    expected = np.linalg.solve(hessian.matrix.double().numpy() * hessian.unit, weights.double().numpy())
    np.testing.assert_allclose(hessian.solve(weights), expected, rtol=1e-2, atol=1e-3 * np.abs(expected).max())
    np.testing.assert_allclose((hessian.matrix * hessian.unit).triu(1), (inputs.T @ inputs).triu(1), rtol=1e-3, atol=1)


@pytest.mark.parametrize(("signal", "least", "most"), [(0.0, 0, 0.15), (1.0, 0.95, 1)])
def test_a_fit_is_kept_as_far_as_it_is_not_noise(signal, least, most):
    torch.manual_seed(0)
    inputs = torch.randn(2, 600, 40)
    halves = inputs.mT @ (signal * inputs @ torch.randn(40, 30) + torch.randn(2, 600, 30))
    hessian = hessian_of(inputs.flatten(0, 1))
    assert least <= hessian.cautious_fit(halves).norm() / hessian.solve(halves.sum(0)).norm() <= most


def logits(model, windows, kept=()):
    ops = DenseOps(PORTABLE, CPU, torch.tensor(windows))
    ops.weights = {matrix: torch.from_numpy(kept[matrix].weights()) for matrix in kept}
    return forward(ops, model, model.parts).numpy()


class Kept(dict):
    """A store in memory."""

    def __init__(self, grids):
        self.grids = grids

    def put(self, matrix, runs):
        self[matrix] = Rounded.stacked(list(runs))

    def runs(self, matrix):
        return iter([self[matrix]])


def measured(model, grids, windows=WINDOWS):
    """Each matrix's cost at each of the BITS."""
    choices = {matrix: [Grid(bits, 32, True) for bits in BITS] for matrix in grids}
    with tempfile.TemporaryDirectory() as scratch:
        calibration = Calibration(model, grids, windows, PORTABLE, CPU)
        return sensitivity.measure(calibration, choices, Path(scratch), lambda *_: None)


def quantised(model, grids, windows=WINDOWS):
    gptq.quantise(Calibration(model, grids, windows, PORTABLE, CPU), True, kept := Kept(grids), lambda *_: None)
    return kept


def grids_of(model, bits):
    return {part.weight: Grid(bits, 32, True) for layer in model.layers for part in layer.linears}


@pytest.mark.parametrize("name", toys.TOYS | toys.FAMILY_TOYS)
def test_the_calibration_pass_is_the_model(toy, name):
    np.testing.assert_allclose(
        logits(read_native(resolve(toy(name)))[1], WINDOWS[:2])[1], toys.oracle_logits(toy(name), WINDOWS[1]), atol=1e-3
    )


def test_aiming_at_the_original_outputs_helps_on_other_text(toy, monkeypatch):
    model = read_native(resolve(toy("llama")))[1]
    expected, aimed = logits(model, HELD_OUT), logits(model, HELD_OUT, quantised(model, grids_of(model, 3)))
    monkeypatch.setattr(Hessian, "cautious_fit", lambda *_: 0)
    assert mean_kl(expected, aimed) < mean_kl(expected, logits(model, HELD_OUT, quantised(model, grids_of(model, 3))))


def test_the_drift_of_a_few_massive_tokens_does_not_pass_noise_off_as_a_fit(toy, monkeypatch):
    model, generator = read_native(resolve(toy("llama")))[1], torch.Generator().manual_seed(0)
    down, grids = model.layers[0].mlp.down, grids_of(model, 8)
    weights = DenseOps(PORTABLE, CPU).weight(down.weight).numpy()
    inputs = torch.randn(*WINDOWS.shape, weights.shape[1], generator=generator)
    residual, drift = torch.randn(2, *WINDOWS.shape, len(weights), generator=generator)
    inputs[:, 0], residual[:, 0], drift[:, 0] = inputs[0, 0].clone(), 1e4 * residual[0, 0], 100 * drift[0, 0]

    def moved():
        ops = gptq._GptqOps(Calibration(model, grids, WINDOWS, PORTABLE, CPU), True, kept := Kept(grids), {})
        ops.linear(gptq._held([inputs] * 2, CPU), [down], residual=gptq._held([residual, residual + drift], CPU))
        return np.linalg.norm(kept[down.weight].weights() - weights) / np.linalg.norm(weights)

    assert moved() < 0.02
    monkeypatch.setattr(gptq, "_LOUD", np.inf)
    assert moved() > 0.2


@pytest.mark.parametrize("name", ["gemma2", "gemma4-moe"])
def test_a_massive_token_does_not_swamp_the_hessian_of_a_product_that_is_normed(toy, name, monkeypatch):
    model = read_native(resolve(toy(name)))[1]
    down = getattr(mlp := model.layers[-1].mlp, "shared", mlp).down
    grids, weights = {down.weight: Grid(4, 32, True)}, DenseOps(PORTABLE, CPU).weight(down.weight).numpy()
    inputs = problem(weights.shape[1], WINDOWS.size)[1]
    inputs[0] = 1000

    def error():
        ops = gptq._GptqOps(Calibration(model, grids, WINDOWS, PORTABLE, CPU), True, kept := Kept(grids), {})
        ops.linear(gptq._held([inputs.view(*WINDOWS.shape, -1)] * 2, CPU), [down])
        return np.square(inputs[1:].numpy() @ (kept[down.weight].weights() - weights).T).sum()

    quietened = error()
    monkeypatch.setattr(gptq, "_LOUD", np.inf)
    assert quietened < 0.6 * error()


@pytest.mark.parametrize("silent", [0, 60])
def test_only_massive_tokens_are_scaled_down_and_not_if_most_are_silent(silent):
    weights, inputs = torch.eye(50), torch.randn(100, 50, generator=torch.Generator().manual_seed(0))
    inputs[:silent], inputs[-1] = 0, 1000 * inputs[-1]
    (found,) = gptq._quietened([gptq._Sample(inputs, inputs)], weights)
    assert found.quantised[:-1].equal(inputs[:-1])
    assert found.quantised[-1].norm() == pytest.approx(inputs[-1].norm() if silent else 2 * 50**0.5, rel=0.25)


def test_effort_lowers_the_loss_on_other_text(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenloom.quantizer.fisher._BAND", 100)  # so that a matrix has several, and a short one
    original = read_float_model(toy("gpt2"), None)
    model, grids = original.model, dict.fromkeys(original.matrices, Grid(4, 32, True))
    calibration = Calibration(model, grids, WINDOWS, PORTABLE, CPU)
    fisher = Fisher(tmp_path, {matrix: at for at, matrix in enumerate(grids)}, WINDOWS.size, 4)
    fisher.measure(calibration, tmp_path, lambda *_: None)
    gptq.quantise(calibration, True, kept := Kept(grids), lambda *_: None, fisher)
    expected, plain = logits(model, HELD_OUT), logits(model, HELD_OUT, quantised(model, grids))
    assert mean_kl(expected, logits(model, HELD_OUT, kept)) < 0.97 * mean_kl(expected, plain)


def test_sensitivities_foretell_the_divergence(toy):
    model = read_native(resolve(toy("gpt2")))[1]
    costs = measured(model, grids_of(model, 4))
    expected = logits(model, HELD_OUT)
    assert len(costs) == 8
    for matrix, cost in costs.items():
        real = mean_kl(expected, logits(model, HELD_OUT, quantised(model, {matrix: Grid(4, 32, True)})))
        assert 0.5 < cost[2] / real < 2
        assert cost[0] > cost[1] > cost[2] > cost[3]


def test_the_products_of_ngrams_have_a_sensitivity(toy):
    model = read_native(resolve(toy("qwen4-moe")))[1]
    grids = {part.weight: Grid(4, 32, True) for part in model.layers[0].ngram_input.gate.inputs}
    cost = sum(each[2] for each in measured(model, grids).values())
    real = mean_kl(logits(model, HELD_OUT), logits(model, HELD_OUT, quantised(model, grids)))
    assert 0.2 < cost / real < 2


def test_a_shared_cache_carries_gradients_back_to_its_source(toy):
    """The layer-by-layer pass agrees with one pass back through the whole model."""
    model, windows = read_native(resolve(toy("gemma4")))[1], WINDOWS[:2]
    unit = tuple(part.weight for part in model.layers[2].mixer.qkv)
    calibration = Calibration(model, dict.fromkeys(unit, Grid(4, 32, True)), windows, PORTABLE, CPU)
    whole = gradients._RecordingOps(calibration)
    whole._ids = torch.tensor(windows)
    x = forward(whole, model, model.parts[:-1], embed(whole, model).requires_grad_())
    x.backward(gradients._head_gradients(model, DenseOps(PORTABLE, CPU), x.detach(), CPU))
    with mock.patch.object(sensitivity, "add_moments", wraps=add_moments) as added:
        measured(model, calibration.grids, windows)
    inputs, outputs = whole.seen[unit]
    sizes = torch.cat([output.grad for output in outputs], -1).flatten(0, 1).norm(dim=1, keepdim=True)
    torch.testing.assert_close(added.call_args.args[1], inputs * sizes, rtol=1e-2, atol=1e-4)


def test_experts_with_few_tokens_or_none_stay_near_their_weights(toy):
    """Without the extra damping, GPTQ would move the weights far to suit those few."""
    model = read_native(resolve(toy("qwen3-moe")))[1]
    grids = {part.weight: Grid(4, 32, True) for mlp in model.layers[2].mlp.experts.mlps for part in mlp.parts}
    kept = quantised(model, grids, WINDOWS[:1, :2])
    for matrix, grid in grids.items():
        weight = DenseOps(PORTABLE, CPU).weight(matrix).numpy()
        plain = round_nearest(matrix, grid, SimpleNamespace(map=map)).weights()
        assert np.linalg.norm(kept[matrix].weights() - weight) < 1.05 * np.linalg.norm(plain - weight)


@pytest.mark.parametrize(
    ("target", "expected"), [(2, [2, 2, 2]), (3, [4, 3, 2]), (3.5, [4, 4, 2]), (4.75, [8, 4, 3]), (8, [8, 8, 8])]
)
def test_bits_go_where_they_gain_most(target, expected):
    costs = [{bits: weight / 4**bits for bits in BITS} for weight in (100, 20, 1)]
    assert sensitivity.allocate_bits(costs, [10, 20, 10], target) == expected
