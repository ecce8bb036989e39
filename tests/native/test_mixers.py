"""Experts, the recurrent layers and the row-wise operations, against float64 and the portable kernels."""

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


@pytest.mark.parametrize("wanted_only", [False, True])
def test_each_sequence_gains_its_own_adapter(runtime, wanted_only):
    rng, shapes = np.random.default_rng(0), [(0, 0, 3, 20), (0, 30, 17, 40), (2, 5, 8, 65)]
    pairs = [
        [random_matrix(PORTABLE, rng, FORMATS["float32"], *size) for size in ((r, 50), (n, r))] for _, _, r, n in shapes
    ]
    parts = [(0, 150, 2), (None, 2, 1), (2, 3, 0), (1, 1, 1), (2, 4, 4), (0, 1, 1)]  # adapter, tokens, wanted
    owners = np.array([adapter for adapter, *counts in parts for _ in range(counts[wanted_only])])
    x, base = normal(rng, len(owners), 50), normal(rng, len(owners), 70)
    updates = [
        {"adapter": adapter, "start": start}
        | {name: {"parts": [{"matrix": each[0]}], "activation": "none"} for name, each in zip("ab", pair, strict=True)}
        for (adapter, start, *_), pair in zip(shapes, pairs, strict=True)
    ]

    def updated(on, updates=updates):
        args = {"in": rows(x), "out": rows(out := base.copy())}
        args = {name: each | {"wanted_only": wanted_only} for name, each in args.items()} | {"updates": updates}
        run(on, "adapters", args, *(sequence(count, 0, wanted, adapter=adapter) for adapter, count, wanted in parts))
        return out

    expected = base.astype(np.float64)
    for (adapter, start, _, width), (a, b) in zip(shapes, pairs, strict=True):
        expected[owners == adapter, start : start + width] += x[owners == adapter] @ a[1].T @ b[1].T
    np.testing.assert_allclose(updated(runtime), expected, atol=1e-5 * np.abs(expected).max())
    assert_same_bits(updated(runtime), updated(PORTABLE))
    for wrong, problem in ([updates[0]] * 2, "overlap"), ([updates[2] | {"start": 6}], "start"):
        with pytest.raises(ValueError, match=problem):
            updated(runtime, wrong)


def test_a_nan_score_spoils_its_own_token_only(runtime):
    mixture = MoeBlock(True, 0.0)
    clean = mixture.run(runtime, False)
    mixture.scores[1, 4] = np.nan
    spoiled = mixture.run(runtime, False)
    assert np.isnan(spoiled[1]).all()
    assert_same_bits(spoiled[2:], clean[2:])


TOKENS = 35


def convolved(x, filters):
    padded = np.pad(x, ((filters.shape[1] - 1, 0), (0, 0)))
    return sum(padded[tap:][:TOKENS] * each for tap, each in enumerate(filters.T))


class Recurrent:
    """A subclass has an `op` and its `args`, inputs `x`, the output's `width`, and `state_floats`."""

    def run(self, runtime, steps):
        """Each step is (start, count, how many of them its state keeps)."""
        held, out = np.full(2 * self.state_floats, np.nan, np.float32), np.zeros((TOKENS, self.width), np.float32)
        for index, (start, count, kept) in enumerate(steps):
            states = {"state_from": index % 2, "state_to": 1 - index % 2, "state_after": kept}
            own = {"in": rows(self.x[start:][:count]), "out": rows(out[start:][:count]), "states": held}
            run(runtime, self.op, self.args | own, sequence(count, start, **states))
        return out


class DeltaNet(Recurrent):
    """Two key heads of 9, four value heads of 37, and four taps."""

    op, width, state_floats = "delta", 148, 560 + 4 * 9 * 64

    def __init__(self, tiled=False):
        rng, self.tiled = np.random.default_rng(0), tiled
        self.x, self.filters = normal(rng, TOKENS, 184 + 4 * 39), normal(rng, 184, 4)
        self.rates, self.bias, self.gains = normal(rng, 4) - 1, normal(rng, 4), normal(rng, 37)
        self.x[5, -4:] = 90, -800, 40, 0
        self.args = {"key_heads": 2, "value_heads": 4, "key_dim": 9, "value_dim": 37, "taps": 4, "tiled": tiled}
        self.args |= {"rates": -np.exp(self.rates) if tiled else self.rates, "log_rates": not tiled}
        self.args |= {"convolution": self.filters, "decay_bias": self.bias}
        self.args["norm"] = {"weight": self.gains, "epsilon": 0.01}

    def in_float64(self):
        mixed, gates, b, a = np.split(self.x.astype(np.float64), [184, 332, 336], 1)
        mixed = convolved(mixed, self.filters)
        q, k, v = np.split(mixed * sigmoid(mixed), [18, 36], 1)
        q, k = (t.reshape(TOKENS, 2, 9)[:, [0, 1, 0, 1] if self.tiled else [0, 0, 1, 1]] for t in (q, k))
        q, k = (t / np.sqrt((t**2).sum(-1, keepdims=True) + 1e-6) for t in (q, k))
        state, out = np.zeros((4, 9, 37)), np.zeros((TOKENS, 4, 37))
        for t in range(TOKENS):
            state *= np.exp(-np.exp(self.rates) * np.logaddexp(0, a[t] + self.bias))[:, None, None]
            change = sigmoid(b[t])[:, None] * (v[t].reshape(4, 37) - np.einsum("hk,hkv->hv", k[t], state))
            state += k[t][:, :, None] * change[:, None]
            out[t] = np.einsum("hk,hkv->hv", q[t] / 3, state)
        normed = out / np.sqrt((out**2).mean(-1, keepdims=True) + 0.01) * self.gains
        return normed.reshape(TOKENS, -1) * gates * sigmoid(gates)


class Mamba(Recurrent):
    """Six heads in two groups, with states of 9 rows. Some time steps are tiny, and some pass each limit."""

    op = "mamba2"

    def __init__(self, dim=37, limits=(0.0, 1e30), biased=True):
        rng, self.dim, self.limits = np.random.default_rng(0), dim, limits
        self.width, channels = 6 * dim, 6 * dim + 36
        self.x, self.filters = normal(rng, TOKENS, self.width + channels + 6), normal(rng, channels, 4)
        self.bias, self.gains = normal(rng, channels) * biased, normal(rng, self.width)
        self.rates, self.step_bias, self.skips = normal(rng, 3, 6)
        self.x[5, -4:] = 90, -800, 17, -9
        self.state_floats = -(-3 * channels // 16) * 16 + 6 * 9 * -(-dim // 32) * 32
        self.args = {"heads": 6, "groups": 2, "head_dim": dim, "state_size": 9, "taps": 4, "log_rates": biased}
        self.args |= {"convolution": self.filters, "convolution_bias": self.bias if biased else None}
        self.args |= {"rates": self.rates if biased else -np.exp(self.rates), "skips": self.skips}
        self.args |= {"step_bias": self.step_bias, "least_step": limits[0], "most_step": limits[1]}
        self.args["norm"] = {"weight": self.gains, "epsilon": 0.01}

    def in_float64(self):
        gates, mixed, steps = np.split(self.x.astype(np.float64), [self.width, -6], 1)
        mixed = convolved(mixed, self.filters) + self.bias
        x, b, c = np.split(mixed * sigmoid(mixed), [self.width, -18], 1)
        x, (b, c) = x.reshape(TOKENS, 6, -1), (each.reshape(TOKENS, 2, 9).repeat(3, 1) for each in (b, c))
        steps = np.logaddexp(0, steps + self.step_bias).clip(*self.limits)
        state, out = np.zeros((6, 9, self.dim)), x * self.skips[:, None]
        for t in range(TOKENS):
            state *= np.exp(-np.exp(self.rates) * steps[t])[:, None, None]
            state += np.einsum("h,hn,hp->hnp", steps[t], b[t], x[t])
            out[t] += np.einsum("hn,hnp->hp", c[t], state)
        groups = (out.reshape(TOKENS, -1) * gates * sigmoid(gates)).reshape(TOKENS, 2, -1)
        return (groups / np.sqrt((groups**2).mean(-1, keepdims=True) + 0.01)).reshape(TOKENS, -1) * self.gains


class ShortConv(Recurrent):
    op, width = "short_conv", 37

    def __init__(self, taps=3):
        rng = np.random.default_rng(0)
        self.x, self.filters, self.bias = normal(rng, TOKENS, 111), normal(rng, 37, taps), normal(rng, 37)
        self.state_floats = -(-(taps - 1) * 37 // 16) * 16
        self.args = {"width": 37, "taps": taps, "convolution": self.filters, "convolution_bias": self.bias}

    def in_float64(self):
        b, c, x = np.split(self.x.astype(np.float64), 3, 1)
        return c * (convolved(b * x, self.filters) + self.bias)


class NgramGate(Recurrent):
    op, width = "ngram_gate", 3 * 37

    def __init__(self):
        rng = np.random.default_rng(0)
        self.x, self.filters, self.gains = normal(rng, TOKENS, 4 * 37), normal(rng, 111, 4), normal(rng, 111)
        self.x[3, :37], self.x[4, :37] = 0, -1e-9
        self.state_floats = -(-9 * 111 // 16) * 16
        self.args = {"streams": 3, "width": 37, "taps": 4, "dilation": 3, "convolution": self.filters}
        self.args["norm"] = {"weight": self.gains, "epsilon": 0.01}

    def in_float64(self):
        parts = self.x.astype(np.float64).reshape(TOKENS, 4, -1)
        matches = parts[:, :3].sum(-1, keepdims=True) / 37**0.5
        y = sigmoid(np.sign(matches) * np.maximum(np.abs(matches), 1e-6) ** 0.5) * parts[:, 3:]
        normed = (y / np.sqrt((y**2).mean(-1, keepdims=True) + 0.01)).reshape(TOKENS, -1) * self.gains
        spread = np.zeros((111, 10))
        spread[:, ::3] = self.filters
        mixed = convolved(normed, spread)
        return y.reshape(TOKENS, -1) + mixed * sigmoid(mixed)


RECURRENT = {
    "delta": DeltaNet,
    "delta tiled": lambda: DeltaNet(tiled=True),
    "mamba": Mamba,
    "mamba with limits": lambda: Mamba(64, (0.3, 1.5), biased=False),
    "mamba with ragged blocks": lambda: Mamba(53),
    "short convolution": ShortConv,
    "long convolution": lambda: ShortConv(7),
    "n-gram gate": NgramGate,
}


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_does_not_depend_on_chunks_or_replay(runtime, name):
    layer = RECURRENT[name]()
    whole = layer.run(PORTABLE, [(0, TOKENS, TOKENS)])
    np.testing.assert_allclose(whole, layer.in_float64(), atol=5e-5)
    steps = [(0, 3, 1), (1, 5, 1), (2, 4, 2), (4, 7, 7), (11, 1, 1), (12, 23, 18), (30, 5, 5)]
    assert_same_bits(layer.run(runtime, steps), whole)


def test_a_tiny_time_step_keeps_its_precision(runtime):
    """With no skip, the whole output is in proportion to the steps."""
    layer = Mamba()
    layer.x[:, -6:], layer.skips[:], layer.args["norm"]["epsilon"] = -14, 0, 1.0
    expected = layer.in_float64() / 10  # its epsilon is a hundredth, and outweighs the squares
    errors = np.abs(layer.run(runtime, [(0, TOKENS, TOKENS)]) - expected)
    assert errors.max() < 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("kind", [DeltaNet, Mamba, ShortConv, NgramGate])
@pytest.mark.parametrize(
    "states", [{}, {"state_from": 0, "state_to": 0}, {"state_from": 2, "state_to": 0}, {"state_from": 0, "state_to": 2}]
)
def test_states_are_checked(runtime, kind, states, monkeypatch):
    given = states | {"state_after": 1} if states else {}
    monkeypatch.setitem(globals(), "sequence", lambda count, start, real=sequence, **_: real(count, start, **given))
    with pytest.raises(ValueError, match="state_"):
        kind().run(runtime, [(1, 1, 1)])


SHORT = np.ones(5, np.float32)


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        *((Mamba, {name: SHORT}, name) for name in ("convolution", "convolution_bias", "rates", "step_bias", "skips")),
        (Mamba, {"norm": {"weight": SHORT, "epsilon": 0.0}}, "weight"),
        (Mamba, {"groups": 4, "state_size": 4}, "groups"),
        (Mamba, {"state_size": 8}, "in"),
        (Mamba, {"most_step": float("nan")}, "most_step"),
        (ShortConv, {"width": 36}, "in"),
        (ShortConv, {"taps": 1}, "taps"),
        (ShortConv, {"taps": 17}, "taps"),
    ],
)
def test_a_recurrent_layers_sizes_are_checked(kind, changes, named):
    layer = kind()
    layer.args |= changes
    with pytest.raises(ValueError, match=f"^{named}:"):
        layer.run(PORTABLE, [(0, 1, 1)])
