"""Packing and multiplying: every instruction set equals the portable kernels, and those agree with float64."""

import math

import numpy as np
import pytest
from support import native
from support.native import CODE_FORMATS, FORMATS, PORTABLE, assert_same_bits, fitting, linear, random_matrix

from tokenloom import _native
from tokenloom.backends.cpu.packing import Rounding


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def activations(rng, tokens, columns):
    return rng.standard_normal((tokens, columns)).astype(np.float32)


def with_outliers(rng, tokens, columns):
    """The first and the last column are always large, and every other token has a few more of its own."""
    x = activations(rng, tokens, columns)
    planted = np.zeros(x.shape, bool)
    planted[:, [0, -1]] = True
    planted[::2] |= rng.random(x[::2].shape) < 0.01
    return np.where(planted, np.sign(x) * 10 ** rng.uniform(2, 5, x.shape), x).astype(np.float32), planted


def half_sums(block):
    """The largest sum of the eight values of a step that share a 16-bit sum, added in the kernels' order."""
    sums = block.reshape(len(block), 2, 16)
    sums = sums[..., :8] + sums[..., 8:]
    sums = sums[..., :4] + sums[..., 4:]
    return (sums[..., ::2] + sums[..., 1::2]).max(axis=(1, 2))[:, None]


def as_the_kernel_sees(x, format):
    """Activations without outliers, after `fast` precision's rounding."""
    if not format["bits"] or "e4m3" in format:
        return native.stored_as(x, "bfloat16" if format["number"] == "bfloat16" else "float32")[1]
    block = 128 if format["group"] >= x.shape[1] else math.gcd(format["group"], 128)
    block, kept = (32, 0xFFFFFFFF) if "sub_block" in format else (block, 0xFFFFFFFC)
    blocks = []
    for part in np.split(x, range(block, x.shape[1], block), axis=1):
        largest = np.abs(part).max(axis=1, keepdims=True)
        if "coding" in format and format["bits"] == 2:
            largest = np.maximum(largest, half_sums(np.abs(part)) * (np.float32(127) / np.float32(758)))
        scale = ((largest * np.float32(1 / 127)).view(np.uint32) & kept).view("f4")
        blocks.append(np.rint(part * (1 / scale)).astype(np.float64) * scale)
    return np.hstack(blocks)


def tolerance(name, exact=False):
    """A few float32 roundings of the terms. With sub-minimums, `fast` also rounds totals to 16 bits."""
    return 1e-5 if "sub-minimums" in name and not exact else 1e-6


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (37, 583)])
def test_packing_is_exact_and_the_same_everywhere(runtime, name, shape):
    shape = shape[0], fitting(name, shape[1])
    matrix, weights = random_matrix(runtime, np.random.default_rng(1), FORMATS[name], *shape)
    np.testing.assert_array_equal(native.read_back(runtime, matrix), weights.astype(np.float32))
    assert_same_bits(
        matrix["data"], random_matrix(PORTABLE, np.random.default_rng(1), FORMATS[name], *shape)[0]["data"]
    )


@pytest.mark.parametrize("number", native.FLOAT_FORMATS)
def test_a_transposed_source_packs_the_same(runtime, rng, number):
    raw, weights = native.stored_as(rng.standard_normal((45, 37)), number)
    matrix = native.empty_matrix(FORMATS[number], 37, 45)
    runtime.run("pack_floats", {"from": native.view(raw.T), "number": number, "to": matrix})
    np.testing.assert_array_equal(native.read_back(runtime, matrix), weights.T)


def test_every_float16_is_read_exactly(runtime):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    matrix = native.empty_matrix(FORMATS["float16"], 256, 256)
    runtime.run("pack_floats", {"from": native.view(values), "number": "float16", "to": matrix})
    np.testing.assert_array_equal(native.read_back(runtime, matrix), values.astype(np.float32))


@pytest.mark.parametrize("number", native.FLOAT_FORMATS)
def test_every_e4m3_is_read_exactly_and_nan_spoils_its_group(runtime, number):
    matrix = native.empty_matrix(FORMATS["e4m3"] | {"number": number, "group": 16}, 256, 20)
    codes = np.full((256, 20), 0x38, np.uint8)
    codes[:, 17] = range(256)
    scales = native.view(native.stored_as(np.ones((256, 2)), number)[0])
    runtime.run("pack_codes", {"to": matrix, "words": native.view(codes.view("u4")), "code_bits": 8, "scales": scales})
    expected = native.E4M3[codes]
    expected[[0x7F, 0xFF], 16:] = np.nan
    np.testing.assert_array_equal(native.read_back(runtime, matrix), expected)


@pytest.mark.parametrize("name", ["bfloat16", "4-bit-sub-minimums"])
def test_a_factor_multiplies_the_weights_and_not_the_bias(runtime, rng, name):
    matrix, weights = random_matrix(PORTABLE, rng, FORMATS[name], 70, 256)
    x, bias, scaled = with_outliers(rng, 3, 256)[0], activations(rng, 1, 70)[0], matrix | {"factor": 0.3}
    expected = linear(PORTABLE, x, [matrix]) * np.float32(0.3) + bias
    assert_same_bits(linear(runtime, x, [{"matrix": scaled, "bias": bias}]), expected)
    np.testing.assert_array_equal(native.read_back(runtime, scaled), np.float32(weights) * np.float32(0.3))


@pytest.mark.parametrize(
    ("name", "bytes_per_256"),
    [
        ("4-bit", 144),
        ("8-bit", 272),
        ("2-bit-sub-minimums", 84),
        ("4-bit-sub-minimums", 144),
        ("6-bit-sub-scales", 210),
    ],
)
def test_packed_sizes_are_those_of_the_files(name, bytes_per_256):
    assert _native.tile_bytes(FORMATS[name] | {"rows": 16, "columns": 256}) == 16 * bytes_per_256


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_portable_products_agree_with_float64(rng, name, exact):
    matrix, weights = random_matrix(PORTABLE, rng, FORMATS[name], 70, fitting(name, 1100), exact=exact)
    x = activations(rng, 5, fitting(name, 1100))
    seen = x.astype(np.float64) if exact else as_the_kernel_sees(x, FORMATS[name])
    error = np.abs(linear(PORTABLE, x, [matrix], exact) - seen @ weights.T)
    assert (error <= tolerance(name, exact) * (np.abs(seen) @ np.abs(weights).T)).all()


@pytest.mark.parametrize("name", [*CODE_FORMATS, "bfloat16"])
@pytest.mark.parametrize("columns", [72, 1024, 1100])
def test_outliers_are_not_rounded_and_leave_their_neighbours_alone(rng, name, columns):
    columns = fitting(name, columns)
    matrix, weights = random_matrix(PORTABLE, rng, FORMATS[name], 70, columns, exact=False)
    x, planted = with_outliers(rng, 6, columns)
    seen = np.where(planted, x, as_the_kernel_sees(np.where(planted, 0, x), FORMATS[name]))
    error = np.abs(linear(PORTABLE, x, [matrix]) - seen @ weights.T)
    assert (error <= tolerance(name) * (np.abs(seen) @ np.abs(weights).T)).all()


def test_only_so_many_outliers_are_kept_and_they_are_the_largest(runtime, rng):
    """Each is far beyond all that are smaller. A row of 1,024 columns has room for 288."""
    matrix, weights = random_matrix(PORTABLE, rng, FORMATS["8-bit"], 20, 1024)
    x, columns = np.zeros((1, 1024), np.float32), rng.permutation(1024)[:320]
    x[0, columns] = 1.1 ** -np.arange(320)
    kept = np.isin(np.arange(1024), columns[:288])
    with np.errstate(all="ignore"):  # some blocks are all zero
        seen = np.where(kept, x, np.nan_to_num(as_the_kernel_sees(np.where(kept, 0, x), FORMATS["8-bit"])))
    out = linear(runtime, x, [matrix])
    assert (np.abs(out - seen @ weights.T) <= 1e-6 * (np.abs(seen) @ np.abs(weights).T)).all()
    assert_same_bits(out, linear(PORTABLE, x, [matrix]))


@pytest.mark.parametrize(("exact", "rows", "columns"), [(False, 83, 583), (False, 99, 608), (True, 83, 583)])
@pytest.mark.parametrize("name", FORMATS)
def test_products_do_not_depend_on_the_kernels_or_the_batch(runtime, rng, name, exact, rows, columns):
    """The common formats have kernels of their own, for rows of whole blocks. 99 rows leave a tile without a pair."""
    columns = fitting(name, columns)
    matrix, _ = random_matrix(PORTABLE, rng, FORMATS[name], rows, columns)
    x = np.vstack([with_outliers(rng, 14, columns)[0], activations(rng, 3, columns)])[rng.permutation(17)]
    x[-1, rng.permutation(columns)[:24]] *= 300
    expected = linear(PORTABLE, x, [matrix], exact)
    for tokens in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 14, 15, 17):
        assert_same_bits(linear(runtime, x[-tokens:], [matrix], exact), expected[-tokens:])


@pytest.mark.parametrize("name", ["4-bit", "8-bit", "2-bit-sub-minimums", "bfloat16"])
@pytest.mark.parametrize("tokens", [265, 530])
def test_several_slabs_of_tokens(runtime, rng, name, tokens):
    matrix, _ = random_matrix(PORTABLE, rng, FORMATS[name], 70, fitting(name, 60))
    x = with_outliers(rng, tokens, fitting(name, 60))[0]
    alone = np.vstack([linear(PORTABLE, row[None], [matrix]) for row in x])
    assert_same_bits(linear(runtime, x, [matrix]), alone)


@pytest.mark.parametrize("name", CODE_FORMATS)
@pytest.mark.parametrize("tokens", [1, 2, 18])
def test_extreme_codes_do_not_saturate(runtime, rng, name, tokens):
    format = FORMATS[name]
    matrix, weights = random_matrix(PORTABLE, rng, format, 2, 256, extreme=True, exact=False)
    x = np.repeat(np.resize(np.float32([127, -127]), (tokens, 1)), 256, axis=1)
    error = np.abs(linear(runtime, x, [matrix]) - as_the_kernel_sees(x, format) @ weights.T)
    assert (error <= 1e-5 * np.abs(x) @ np.abs(weights).T + 1e-2).all()


def test_sub_scales_need_whole_groups_and_a_known_format():
    with pytest.raises(ValueError, match="whole groups"):
        native.empty_matrix(FORMATS["4-bit-sub-minimums"], 16, 288)
    with pytest.raises(ValueError, match="no kernel has this format"):
        native.empty_matrix(FORMATS["4-bit-sub-minimums"] | {"sub_block": 16}, 16, 256)


def test_fused_multiply_add_rounds_once(runtime):
    """Each sum is a hair from a tie, and rounding it to float64 first would land on the tie."""
    small = np.float32([1 + 2**-23, -1 - 2**-23])
    weights = np.stack([small * np.float32(2**-24), np.float32([1 + 2**-23] * 2)], axis=1)
    matrix = native.empty_matrix(FORMATS["float32"], 2, 2)
    runtime.run("pack_floats", {"from": native.view(weights), "number": "float32", "to": matrix})
    assert linear(runtime, np.float32([[1 - 2**-23, 1]]), [matrix]).tolist() == [[1 + 2**-23] * 2]


@pytest.mark.parametrize(
    "name", ["4-bit", "8-bit", "4-bit-sub-minimums", "6-bit-sub-scales", "9-bit-octets", "e4m3", "bfloat16", "float16"]
)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_token_only(runtime, rng, name, poison):
    matrix, _ = random_matrix(PORTABLE, rng, FORMATS[name], 20, fitting(name, 64))
    x = activations(rng, 3, fitting(name, 64))
    clean = linear(runtime, x, [matrix])
    x[1, 40] = poison
    spoiled = linear(runtime, x, [matrix])
    assert not np.isfinite(spoiled[1]).any()
    assert_same_bits(spoiled[::2], clean[::2])


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(runtime, activation):
    values = np.float32([*np.linspace(-12, 12, 999), -200, -88, 88, 200, 1e-30])[:, None]
    matrix = native.empty_matrix(FORMATS["float32"], len(values), 1)
    runtime.run("pack_floats", {"from": native.view(values), "number": "float32", "to": matrix})
    one = np.ones((1, 1), np.float32)
    out = linear(runtime, one, [matrix], activation=activation)
    np.testing.assert_allclose(out[0], ACTIVATIONS[activation](values[:, 0].astype(np.float64)), rtol=5e-7, atol=5e-7)
    assert_same_bits(out, linear(PORTABLE, one, [matrix], activation=activation))


@pytest.mark.parametrize("tokens", [1, 9])
def test_gating_with_biases_and_a_residual(runtime, rng, tokens):
    (gate, gate_weights), (up, up_weights) = (
        random_matrix(PORTABLE, rng, FORMATS[n], 75, 40) for n in ("3-bit", "float16")
    )
    x, biases, residual = activations(rng, tokens, 40), activations(rng, 2, 75), activations(rng, tokens, 75)
    parts = [{"matrix": gate, "bias": biases[0]}, {"matrix": up, "bias": biases[1]}]
    out = linear(runtime, x, parts, exact=True, activation="silu", gated=True, residual=residual)
    expected = ACTIVATIONS["silu"](x @ gate_weights.T + biases[0]) * (x @ up_weights.T + biases[1]) + residual
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("tokens", [1, 40])
def test_fused_matrices_may_differ_in_format_and_column_order(runtime, rng, tokens):
    x = with_outliers(rng, tokens, 70)[0]
    order = np.int32([*rng.permutation(70), -1, -1])
    a, b = (random_matrix(PORTABLE, rng, FORMATS[name], 21, 70)[0] for name in ("4-bit", "bfloat16"))
    c = random_matrix(PORTABLE, rng, FORMATS["4-bit"], 66, 72)[0]
    reordered = np.ascontiguousarray(np.where(order < 0, np.float32(0), x[:, order]))
    apart = [linear(PORTABLE, x, [a]), linear(PORTABLE, x, [b]), linear(PORTABLE, reordered, [c])]
    assert_same_bits(linear(runtime, x, [a, b, {"matrix": c, "order": order}]), np.hstack(apart))


def test_codes_can_be_reordered_while_packing(runtime, rng):
    codes, order = rng.integers(0, 8, (5, 40)), np.int32([*rng.permutation(40), -1])
    matrix = native.empty_matrix(FORMATS["3-bit"], 5, 41)
    words = np.asfortranarray(native.bit_stream(codes, 3))
    scales = native.view(np.ones((5, 2), np.float16))
    runtime.run(
        "pack_codes", {"to": matrix, "words": native.view(words), "code_bits": 3, "order": order, "scales": scales}
    )
    np.testing.assert_array_equal(native.read_back(runtime, matrix)[:, :40], codes[:, order[:40]] - 4)


@pytest.mark.parametrize("number", native.FLOAT_FORMATS)
@pytest.mark.parametrize("to", [FORMATS["float16"], Rounding(8).format(43)], ids=["float16", "8-bit"])
def test_floats_can_be_reordered_while_packing(runtime, rng, number, to):
    raw, weights = native.stored_as(rng.standard_normal((37, 60)), number)
    order = np.int32([-1, *range(20, 57), -1, 3, 59, 1, 2])
    matrix, plain = (native.empty_matrix(to, 37, 43) for _ in range(2))
    runtime.run("pack_floats", {"from": native.view(raw), "number": number, "order": order, "to": matrix})
    gathered = np.where(order < 0, 0, weights[:, order]).astype(np.float32 if to["bits"] else np.float16)
    PORTABLE.run("pack_floats", {"from": native.view(gathered), "number": gathered.dtype.name, "to": plain})
    assert_same_bits(matrix["data"], plain["data"])


def rounded(runtime, weights, rounding):
    matrix = native.empty_matrix(rounding.format(weights.shape[1]), *weights.shape)
    runtime.run("pack_floats", {"from": native.view(weights), "number": weights.dtype.name, "to": matrix})
    return matrix


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_rounding_beats_plain_rounding_and_is_the_same_everywhere(runtime, rng, bits, group_size):
    weights = (rng.standard_normal((40, 200)) * 0.05).astype(np.float16)
    weights[3] = 0
    matrix = rounded(runtime, weights, Rounding(bits, group_size))
    assert_same_bits(matrix["data"], rounded(PORTABLE, weights, Rounding(bits, group_size))["data"])

    plain_error = 0
    for group in np.split(
        weights.astype(np.float64), range(group_size, 200, group_size) if group_size > 0 else 1, axis=1
    ):
        step = np.maximum(np.abs(group).max(axis=1, keepdims=True), 1e-9) / (2 ** (bits - 1) - 1)
        plain_error += ((np.rint(group / step) * step - group) ** 2).sum()
    decoded = native.read_back(runtime, matrix)
    assert ((decoded - weights) ** 2).sum() < plain_error
    assert not decoded[3].any()


@pytest.mark.parametrize("group_size", [32, -1])
def test_small_pairs_cost_little_accuracy_and_overflow_no_kernel(runtime, rng, group_size):
    """Some rows are all alike, so that their pairs are at the limit, and some have scales that float16 barely holds."""
    weights = np.float32(rng.standard_normal((40, 201)) * 0.05)
    weights[0], weights[1], weights[2:12] = 1, -1, np.geomspace(3e-6, 3e-5, 10)[:, None]
    matrix = rounded(runtime, weights, Rounding(8, group_size, many_tokens=True))
    assert_same_bits(matrix["data"], rounded(PORTABLE, weights, Rounding(8, group_size, many_tokens=True))["data"])
    plain = rounded(runtime, weights, Rounding(8, group_size))
    errors = [((native.read_back(runtime, each) - weights) ** 2).sum() for each in (matrix, plain)]
    assert errors[0] < 2 * errors[1]
    x = activations(rng, 23, 201)
    x[0], x[1] = 1, -1
    for tokens in (2, 9, 23):
        unmarked = native.linear(PORTABLE, x[:tokens], [matrix | {"small_pairs": False}])
        assert_same_bits(native.linear(runtime, x[:tokens], [matrix]), unmarked)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("bits", [2, 4])
def test_rounding_does_not_hide_a_bad_weight(runtime, rng, poison, bits):
    weights = activations(rng, 2, 32)
    weights[0, 5] = poison
    decoded = native.read_back(runtime, rounded(runtime, weights, Rounding(bits)))
    assert np.isnan(decoded[0]).all()
    assert np.isfinite(decoded[1]).all()


@pytest.mark.parametrize(("name", "entry"), [("8-bit-octets", 0x4), ("8-bit-quads", 0x8), ("8-bit-quads", 0x10)])
def test_a_codebook_with_too_wide_a_code_is_refused(name, entry):
    layout = FORMATS[name] | {"rows": 16, "columns": 256}
    assert _native.tile_bytes(layout)
    with pytest.raises(ValueError, match="too wide a code"):
        _native.tile_bytes(layout | {"codebook": np.full(256, entry, np.uint32)})
