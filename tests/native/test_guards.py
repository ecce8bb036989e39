"""Native code checks every size it is handed, and leaves its caller as it found it."""

import contextlib
import copy
import platform
import random
import subprocess
import sys
from array import array

import numpy as np
import pytest
from support import native, replay
from support.native import FORMATS, PORTABLE, rows, sequence

from tokenloom import _native
from tokenloom.backends import Sampling
from tokenloom.backends.cpu import sampling
from tokenloom.checkpoint.gguf_types import TYPES


def valid_calls():
    rng = np.random.default_rng(0)

    def buffer(width, wanted_only=False):
        return rows(rng.standard_normal((2 if wanted_only else 5, width)).astype(np.float32), wanted_only)

    def matrix(name):
        return native.random_matrix(PORTABLE, rng, FORMATS[name], 20, native.fitting(name, 48))[0]

    vector, source = np.ones(48, np.float32), native.view(np.ones((20, 48), np.float32))
    part = {"matrix": matrix("4-bit-sub-minimums"), "bias": vector[:20], "order": np.arange(256, dtype=np.int32) % 48}
    coded = part | {"matrix": matrix("9-bit-quads")}
    heads = {"heads": 4, "key_heads": 1, "dim": 8, "scale": 1.0, "element_bytes": 2, "slopes": vector[:4]}
    sources = dict.fromkeys(["words", "scales", "offsets", "sub_scales", "sub_minimums"], source)
    blocks = native.empty_matrix(FORMATS["4-bit"], 20, 96)
    ops = {
        "embed": {"table": matrix("table"), "out": buffer(48), "by_position": False},
        "norm": {"in": buffer(48), "out": buffer(48), "weight": vector, "bias": vector, "epsilon": 1e-5},
        "pool": {"in": buffer(48), "out": buffer(48, True), "pooling": "weightedmean"},
        "clamp": {"in": buffer(48), "out": buffer(48), "low": -1.0, "high": 1.0},
        "merge": {"in": buffer(24), "out": buffer(48, True), "run": 2},
        "angles axes": {"out": buffer(8), "frequencies": vector[:4], "axes": np.int32([0, 1, 2, 1])},
        "embed segments": {"table": matrix("table"), "out": buffer(48), "by_segment": True},
        "attention ahead": heads
        | {"in": buffer(96), "out": buffer(32), "key_heads": 4, "cache": np.zeros(2**14, np.uint8), "ahead": 3}
        | {"window": 4, "keeps_all_pages": True, "biases": np.ones(8 * 40, np.float32), "bias_reach": 40}
        | {"angles": buffer(8), "two_rotations": True},
        "port": {"out": buffer(48), "index": 0},
        "select": {"in": buffer(48), "out": buffer(48, True)},
        "angles": {"out": buffer(96), "frequencies": vector},
        "linear": {"in": buffer(48), "out": buffer(40), "residual": buffer(40), "activation": "silu", "gated": False}
        | {"parts": [part, {"matrix": matrix("bfloat16")}], "exact": False},
        "attention": heads
        | {"in": buffer(48), "out": buffer(32), "angles": buffer(8), "cache": np.zeros(2304, np.uint8)},
        "sample": {"in": buffer(48, True)},
        "pack_floats": {"from": source, "number": "float32", "to": matrix("4-bit")},
        "pack_codes": sources | {"to": matrix("2-bit-sub-minimums"), "code_bits": 2, "order": part["order"]},
        "pack_codes from blocks": {"to": blocks, "code_bits": 8, "block_columns": 32, "block_bytes": 18}
        | {"blocks": native.view(np.ones((20, 54), np.uint8))}
        | {name: gather._asdict() for name, gather in TYPES[2].blocks.gathers.items()},
        "pack_codes of octets": {"to": matrix("9-bit-octets"), "code_bits": 8, "parity": True}
        | {"words": source, "scales": source, "sub_scales": source},
        "pack_codes of floats": {"to": matrix("e4m3"), "code_bits": 8, "words": source, "scales": source},
        "linear of other codes": {"in": buffer(48), "out": buffer(80), "activation": "none", "exact": False}
        | {"parts": [{"matrix": matrix(name)} for name in ("1-bit", "levels", "e4m3")] + [coded]},
        "powers": {"base": 2.0, "exponents": np.ones(3), "out": np.ones(3)},
    }
    options = sampling.sampling_args(Sampling(1, top_k=3, repetition_penalty=2.0, bias={3: 1.0}), 48)
    tally = {"length": 9, "ids": np.int32([3, 7]), "counts": np.int32([0, 2])}
    step = {"sequences": [sequence(5, 14, 2, tally=tally, **sampling.answer_slots(2, options, 2))]}
    inset = {"port": 0, "start": 12, "count": 4, "rows": np.ones(4 * 48, np.float32)}
    extras = {"blocks": np.int32([2, 16, 17, 19]), "positions": np.arange(15, dtype=np.int32), "insets": [inset]}
    extras |= {"tap": 0, "tapped": np.zeros(2 * 48, np.float32), "second_segment": 16}
    steps = {"pool": [sequence(5, 0, 2, pooled_from=1)], "merge": [sequence(4, 0, 2)]}
    steps |= {op: [sequence(5, 14, 2, **extras)] for op in ("port", "angles axes", "attention ahead", "embed segments")}
    return {op: {"args": args, "step": {"sequences": steps[op]} if op in steps else step} for op, args in ops.items()}


def call(runtime, op, request):
    program = runtime.program()
    program.add(op.split()[0], request["args"])
    program.run(request["step"])


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, dict | list):
            yield from places(item)
        else:
            yield value, key


def damaged(generator, value):
    if isinstance(value, int):
        return generator.choice([0, 1, -1, value + 1, value - 1, 2 * value, 16, 4096, 2**24, 2**31, -(2**63), None])
    if isinstance(value, float):
        return generator.choice([0.0, -1.0, 1e30, float("nan"), float("inf"), None, 1])
    if isinstance(value, str | None):
        return generator.choice(["", "float16", "minimum", "zero_point", 3])
    data = np.frombuffer(value, np.uint8)
    noise = np.frombuffer(generator.randbytes(data.size), np.uint8).copy()
    return generator.choice(
        [data[:-1].copy(), data[: data.size // 2].copy(), data[:0].copy(), data.tobytes(), noise, None]
    )


@pytest.mark.parametrize("op", valid_calls())
def test_damaged_arguments_are_refused_or_harmless(runtime, op):
    """Under the sanitizers, this also shows that whatever is accepted stays in bounds."""
    generator, valid, refused = random.Random(0), valid_calls()[op], 0
    call(runtime, op, valid)
    for _ in range(400):
        request = copy.deepcopy(valid)
        spots = list(places(request if op == "sample" or generator.random() < 0.3 else request["args"]))
        for holder, key in generator.sample(spots, generator.choice([1, 1, 2])):
            holder[key] = damaged(generator, holder[key])
        try:
            call(runtime, op, request)
        except ValueError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("embed", {"tokens": array("i", [20] * 19)}, "outside the table"),
        ("embed", {"tokens": array("i", [-1] * 19)}, "outside the table"),
        ("attention", {"pages": array("i", [0, 2])}, "outside the cache"),
        ("attention", {"pages": array("i", [0])}, "pages: holds 1 elements, needs 2"),
        ("norm", {"start": 0, "count": 6}, "more rows than the buffers hold"),
        ("sample", {"sampling": None}, "no next token"),
    ],
)
def test_a_bad_step_is_refused_by_name(runtime, op, change, message):
    request = valid_calls()[op]
    request["step"]["sequences"][0].update(change)
    with pytest.raises(ValueError, match=message):
        call(runtime, op, request)


def test_the_binding_refuses_what_it_cannot_convert():
    program = PORTABLE.program()
    nested = {}
    nested["again"] = nested
    for args in ({"in": object()}, {"in": np.ones((4, 4))[:, 1]}, {1: 2}, {"in": [3]}, {"in": 2**70}, nested):
        with pytest.raises((ValueError, TypeError, OverflowError, BufferError)):
            program.add("norm", args)
    with pytest.raises(ValueError, match="unknown operation"):
        program.add("nothing", {})
    with pytest.raises(ValueError, match="threads"):
        _native.Pool(0)


def test_subnormals_are_flushed_inside_and_kept_outside(runtime):
    matrix = native.empty_matrix(FORMATS["float32"], 200, 1)
    runtime.run(
        "pack_floats", {"from": native.view(np.full((200, 1), 1e-20, np.float32)), "number": "float32", "to": matrix}
    )
    assert not native.linear(runtime, np.full((30, 1), 1e-20, np.float32), [matrix]).any()
    with contextlib.suppress(ValueError):
        runtime.run("powers", {"base": 2.0, "exponents": np.array([1e9]), "out": np.ones(1)})
    assert np.float32(1e-20) * np.float32(1e-20) > 0


@pytest.fixture
def full(request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")


@pytest.mark.usefixtures("full")
@pytest.mark.parametrize(
    ("target", "offered"),
    [
        ("x86-without-avx", ["portable"]),
        ("x86-without-avx512", ["portable", "avx2"]),
        ("arm-without-dot-products", ["portable"]),
        ("arm-neon", ["portable", "neon"]),
        ("arm-i8mm", ["portable", "neon", "i8mm"]),
    ],
)
def test_a_cpu_is_offered_only_what_it_can_run(target, offered):
    assert replay.supported_on(target) == offered


@pytest.mark.usefixtures("full")
def test_kernels_export_nothing_outside_their_table():
    """Or the linker could give a plain CPU some helper's AVX-512 copy."""
    replay.driver("x86")
    objects = list((replay.ROOT / "build/replay-x86").glob("**/kernels/*.cpp.o"))
    assert len(objects) == 11
    for path in objects:
        symbols = subprocess.check_output(["nm", "-C", "--defined-only", "--extern-only", path], text=True).splitlines()
        assert {symbol.split()[2].split("::")[1] for symbol in symbols} == {path.parents[2].stem}


@pytest.mark.usefixtures("full")
def test_the_installed_package_runs_on_a_cpu_without_avx(toy):
    assert platform.machine() == "x86_64"
    script = (
        "import sys, tokenloom; m = tokenloom.load(sys.argv[1], bits=4);"
        "print(m.generate('Hello', max_tokens=8, seed=1).token_ids, m.info.kernels)"
    )
    command = [sys.executable, "-c", script, toy("llama3")]
    here = subprocess.check_output(command, text=True)
    emulated = subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", *command], text=True)
    assert emulated.split() == [*here.split()[:-1], "portable"]
