"""Experts, the recurrent layer and the row-wise operations, against float64 and the portable kernels."""

import numpy as np
import pytest
from support.native import FORMATS, PORTABLE, assert_same_bits, random_matrix, rows, run, sequence


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    ("activation", "function"),
    [("sigmoid", sigmoid), ("tanh", np.tanh), ("gelu_quick", lambda x: x * sigmoid(1.702 * x))],
)
@pytest.mark.parametrize("width", [1, 31, 2077])
def test_combining_rows(runtime, activation, function, width):
    rng = np.random.default_rng(0)
    x, times, plus = 3 * normal(rng, 3, width), normal(rng, 3, 2077), normal(rng, 3, 2077)
    x[0, 0] = -200

    def combine(on):
        out = np.zeros_like(times)
        args = {"in": rows(x), "times": rows(times), "plus": rows(plus), "out": rows(out)}
        run(on, "combine", args | {"activation": activation, "scale": 0.5}, sequence(3))
        return out

    spread = function(x.astype(np.float64)).repeat(2077 // width, 1)
    np.testing.assert_allclose(combine(runtime), (spread * times + plus) / 2, atol=5e-6)
    assert_same_bits(combine(runtime), combine(PORTABLE))


def test_norms_of_runs_with_a_residual_and_columns(runtime):
    rng = np.random.default_rng(0)
    x, residual, weight = normal(rng, 2, 21), normal(rng, 2, 21), normal(rng, 7)
    out, part = np.zeros_like(x), np.zeros((2, 5), np.float32)
    args = {"in": rows(x), "out": rows(out), "residual": rows(residual), "weight": weight, "run": 7, "epsilon": 0.0}
    run(runtime, "norm", args, sequence(2))
    runs = x.reshape(6, 7).astype(np.float64)
    expected = (runs / np.sqrt((runs**2).mean(1, keepdims=True)) * weight).reshape(2, 21) + residual
    np.testing.assert_allclose(out, expected, atol=1e-5)
    run(runtime, "columns", {"in": rows(x), "out": rows(part), "start": 16}, sequence(2))
    assert_same_bits(part, x[:, 16:])
    with pytest.raises(ValueError, match="start"):
        run(runtime, "columns", {"in": rows(x), "out": rows(part), "start": 17}, sequence(2))


class MoeBlock:
    """Five experts of mixed formats and sizes, two chosen."""

    def __init__(self, normalised, limit):
        rng, self.normalised, self.limit = np.random.default_rng(0), normalised, limit
        formats = [FORMATS[name] for name in ("4-bit", "bfloat16", "8-bit", "float32", "3-bit")]
        shapes = [[(inner, 40), (inner, 40), (40, inner)] for inner in (70, 33, 70, 16, 70)]
        self.mlps = [[random_matrix(PORTABLE, rng, f, *s) for s in own] for f, own in zip(formats, shapes, strict=True)]
        self.x, self.residual, self.scales = normal(rng, 23, 40) / 50, normal(rng, 23, 40), normal(rng, 5)
        self.scores = normal(rng, 23, 5).round()  # with ties

    def run(self, runtime, exact, tokens=slice(None)):
        def product(matrices, **options):
            return {"parts": [{"matrix": matrix} for matrix, _ in matrices], "exact": exact, **options}

        up = {"activation": "gelu_quick", "gated": True, "limit": self.limit}
        experts = [{"up": product(m[:2], **up), "down": product(m[2:], activation="none")} for m in self.mlps]
        out = np.zeros_like(self.x[tokens])
        args = {
            "in": rows(self.x[tokens]),
            "scores": rows(self.scores[tokens]),
            "residual": rows(self.residual[tokens]),
        }
        args |= {
            "out": rows(out),
            "experts": experts,
            "chosen": 2,
            "normalised": self.normalised,
            "scales": self.scales,
        }
        run(runtime, "experts", args, sequence(len(out)))
        return out

    def in_float64(self):
        out = self.residual.astype(np.float64)
        for row, x, scores in zip(out, self.x, self.scores.astype(np.float64), strict=True):
            chosen = np.argsort(-scores, kind="stable")[:2]
            for index in chosen:
                gate, up = (weights @ x for _, weights in self.mlps[index][:2])
                if self.limit:
                    gate, up = np.minimum(gate, self.limit), up.clip(-self.limit, self.limit) + 1
                weight = np.exp(scores[index]) / np.exp(scores[chosen] if self.normalised else scores).sum()
                row += weight * self.scales[index] * (self.mlps[index][2][1] @ (gate * sigmoid(1.702 * gate) * up))
        return out


@pytest.mark.parametrize(("normalised", "limit"), [(True, 0.0), (False, 0.3)])
def test_experts(runtime, normalised, limit):
    mixture = MoeBlock(normalised, limit)
    expected = mixture.in_float64()
    errors = np.abs(mixture.run(runtime, True) - expected) / np.abs(expected).max(1, keepdims=True)
    assert errors.max() < 1e-4
    apart = [mixture.run(runtime, False, tokens) for tokens in (slice(1), slice(1, 4), slice(4, None))]
    assert_same_bits(np.vstack(apart), mixture.run(PORTABLE, False))


def test_a_nan_score_spoils_its_own_token_only(runtime):
    mixture = MoeBlock(True, 0.0)
    clean = mixture.run(runtime, False)
    mixture.scores[1, 4] = np.nan
    spoiled = mixture.run(runtime, False)
    assert np.isnan(spoiled[1]).all()
    assert_same_bits(spoiled[2:], clean[2:])


class Recurrence:
    """Two key heads of 9, four value heads of 37, and four taps."""

    def __init__(self, tiled):
        rng, self.tiled = np.random.default_rng(0), tiled
        self.x, self.filters = normal(rng, 12, 184 + 4 * 39), normal(rng, 184, 4)
        self.rates, self.bias, self.gains = normal(rng, 4) - 1, normal(rng, 4), normal(rng, 37)
        self.x[5, -4:] = 90, -800, 40, 0

    def run(self, runtime, steps):
        """Each step is (start, count, how many of them its state keeps)."""
        args = {"key_heads": 2, "value_heads": 4, "key_dim": 9, "value_dim": 37, "taps": 4, "tiled": self.tiled}
        args |= {"rates": -np.exp(self.rates) if self.tiled else self.rates, "log_rates": not self.tiled}
        args |= {"convolution": self.filters, "decay_bias": self.bias, "norm": {"weight": self.gains, "epsilon": 0.01}}
        args["states"], out = np.full(2 * (560 + 4 * 9 * 64), np.nan, np.float32), np.zeros((12, 148), np.float32)
        for index, (start, count, kept) in enumerate(steps):
            states = {"state_from": index % 2, "state_to": 1 - index % 2, "state_after": kept}
            own = {"in": rows(self.x[start:][:count]), "out": rows(out[start:][:count])}
            run(runtime, "delta", args | own, sequence(count, start, **states))
        return out

    def in_float64(self):
        mixed, gates, b, a = np.split(self.x.astype(np.float64), [184, 332, 336], 1)
        padded = np.pad(mixed, ((3, 0), (0, 0)))
        mixed = sum(padded[tap:][:12] * self.filters[:, tap] for tap in range(4))
        q, k, v = np.split(mixed * sigmoid(mixed), [18, 36], 1)
        q, k = (t.reshape(12, 2, 9)[:, [0, 1, 0, 1] if self.tiled else [0, 0, 1, 1]] for t in (q, k))
        q, k = (t / np.sqrt((t**2).sum(-1, keepdims=True) + 1e-6) for t in (q, k))
        state, out = np.zeros((4, 9, 37)), np.zeros((12, 4, 37))
        for t in range(12):
            state *= np.exp(-np.exp(self.rates) * np.logaddexp(0, a[t] + self.bias))[:, None, None]
            change = sigmoid(b[t])[:, None] * (v[t].reshape(4, 37) - np.einsum("hk,hkv->hv", k[t], state))
            state += k[t][:, :, None] * change[:, None]
            out[t] = np.einsum("hk,hkv->hv", q[t] / 3, state)
        normed = out / np.sqrt((out**2).mean(-1, keepdims=True) + 0.01) * self.gains
        return normed.reshape(12, -1) * gates * sigmoid(gates)


@pytest.mark.parametrize("tiled", [False, True])
def test_the_recurrent_layer_does_not_depend_on_chunks_or_replay(runtime, tiled):
    layer = Recurrence(tiled)
    whole = layer.run(PORTABLE, [(0, 12, 12)])
    np.testing.assert_allclose(whole, layer.in_float64(), atol=5e-5)
    assert_same_bits(layer.run(runtime, [(0, 1, 1), (1, 5, 1), (2, 4, 2), (4, 7, 7), (11, 1, 1)]), whole)


@pytest.mark.parametrize(
    "states", [{}, {"state_from": 0, "state_to": 0}, {"state_from": 2, "state_to": 0}, {"state_from": 0, "state_to": 2}]
)
def test_states_are_checked(runtime, states, monkeypatch):
    given = states | {"state_after": 1} if states else {}
    monkeypatch.setitem(globals(), "sequence", lambda count, start, real=sequence, **_: real(count, start, **given))
    with pytest.raises(ValueError, match="state_"):
        Recurrence(False).run(runtime, [(1, 1, 1)])
