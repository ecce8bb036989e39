"""GGUF's tensor types, against the gguf package and llama.cpp's own programs."""

import os
import shutil
import struct
import subprocess
import sys
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from support import gguf_blocks, gguf_files, toys
from support.format_cases import IDS, logits_of, source, weights_of
from support.gguf_blocks import NEWEST, NUMBERS, SIZES
from support.gguf_files import KINDS, write_gguf

import tokenloom
from tokenloom import CheckpointError
from tokenloom.backends.cpu.packing import PackedMatrix
from tokenloom.models.reading import read_checkpoint


def with_tensors(path, **tensors):
    """A model that also has these tensors, each given as its data and its type. A double underscore is a dot."""

    def edit(writer):
        for name, (data, kind) in tensors.items():
            gguf_blocks.add_tensor(writer, name.replace("__", "."), data, kind)

    return write_gguf(source("gpt2"), path, edit=edit)[0]


def any_blocks(kind):
    """Every bit is random, but scales are finite and normal. There are enough to be gathered in several pieces."""
    block, size = SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (403, 768 // block, size), np.uint8)
    simple = [size - 2] if block == 1 else [0, 2] if kind.endswith("_1") else [0]
    if kind == "MXFP4":
        data[..., 0] = data[..., 0].clip(2, 252)
    elif kind == "IQ1_M":
        data[..., 55] = data[..., 55] & 0x8F | 0x30
    elif kind == "F8_E4M3":
        data -= data & 0x7F == 0x7F
    else:
        for at in gguf_blocks.SCALES_AT.get(kind, simple):
            data[..., at + 1] = data[..., at + 1] & 0x87 | 0x30
    return data.reshape(403, -1)


@pytest.mark.parametrize("kind", KINDS)
def test_random_blocks_decode_exactly_and_stay_packed(tmp_path, kind):
    data = any_blocks(kind)
    path = with_tensors(tmp_path / "x.gguf", x__weight=(data, kind))
    matrix = read_checkpoint(tmp_path, path).weights.matrix("x", 403, 768)
    np.testing.assert_array_equal(weights_of(matrix), gguf_blocks.decode(data, kind))
    assert PackedMatrix(matrix.rows(range(400)), None).bytes <= 1.1 * data[:400].size


@pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="LLAMA_CPP does not name llama.cpp's source")
def test_llama_cpp_has_the_same_types_and_decodes_the_newest_alike(tmp_path):
    np.savez(tmp_path / "blocks.npz", **{kind: any_blocks(kind) for kind in NEWEST})
    script = """if True:
        import gguf, numpy as np
        types = gguf.GGMLQuantizationType
        np.savez("values.npz", **{k: gguf.dequantize(data, types[k]) for k, data in np.load("blocks.npz").items()})
        print(*(f"{kind.name}={kind.value}" for kind in types))
    """
    environment = os.environ | {"PYTHONPATH": f"{os.environ['LLAMA_CPP']}/gguf-py"}
    listed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert set(listed.split()) == {f"{name}={number}" for name, number in NUMBERS.items()}
    for kind in NEWEST:
        np.testing.assert_array_equal(
            gguf_blocks.decode(any_blocks(kind), kind), np.load(tmp_path / "values.npz")[kind]
        )


def test_other_types_are_refused_by_name(tmp_path):
    data = with_tensors(tmp_path / "x.gguf", x__weight=(np.zeros((1, 256), np.float32), "F32")).read_bytes()
    at = data.index(b"x.weight") + len("x.weight") + 4 + 16
    for name, number in [*((name, number) for name, number in NUMBERS.items() if name not in KINDS), ("999", 999)]:
        (tmp_path / "x.gguf").write_bytes(data[:at] + struct.pack("<I", number) + data[at + 4 :])
        with pytest.raises(CheckpointError, match=rf"'x\.weight' has the type {name}, which"):
            tokenloom.load(tmp_path / "x.gguf")


@pytest.mark.parametrize("kind", ["F8_E4M3", "NVFP4", "Q4_K", "F16"])
def test_a_scale_multiplies_its_weight_and_an_input_scale_is_passed_over(tmp_path, kind):
    data, scale = any_blocks(kind), (np.float32([0.3]), "F32")
    path = with_tensors(tmp_path / "x.gguf", x__input_scale=scale, x__weight=(data, kind), x__scale=scale)
    weights = read_checkpoint(tmp_path, path).weights
    assert "x.scale" not in weights
    assert "x.input_scale" not in weights
    expected = gguf_blocks.decode(data, kind) * np.float32(0.3)
    np.testing.assert_array_equal(weights_of(weights.matrix("x", 403, 768)), expected)


@pytest.mark.parametrize(
    ("scale", "message"), [([1, 2], r"has the shape \[2\], which is no scale"), ([np.nan], "is not a usable number")]
)
def test_a_bad_scale(tmp_path, scale, message):
    weight = (any_blocks("NVFP4"), "NVFP4")
    with pytest.raises(CheckpointError, match=rf"'x\.scale' {message}"):
        tokenloom.load(with_tensors(tmp_path / "x.gguf", x__weight=weight, x__scale=(np.float32(scale), "F32")))


@pytest.mark.parametrize("options", [{"precision": "exact"}, {"bits": 8}])
@pytest.mark.backends("native", "torch")
def test_a_model_with_scales(tmp_path, options):
    """Rows that are reordered, and weights that are rounded, keep their scale."""
    reference = toys.oracle(source("wide"))
    layer = reference.model.layers[0]

    def edit(writer):
        for name, module in {"attn_q": layer.self_attn.q_proj, "ffn_down": layer.mlp.down_proj}.items():
            writer.add_tensor(f"blk.0.{name}.scale", np.float32([3]))
            with torch.no_grad():
                module.weight *= 3

    unscaled, (path,) = logits_of(reference), write_gguf(source("wide"), tmp_path / "x.gguf", edit=edit)
    expected = logits_of(reference)
    error = np.abs(tokenloom.load(path, **options).logits(IDS) - expected).max()
    assert error < (0.1 * np.abs(unscaled - expected).max() if "bits" in options else 1e-3)


@pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="llama-imatrix is not on PATH")
def test_gpt2_in_the_smallest_types_from_llama_quantize(request, tmp_path):
    """Each layer's attention has a type of its own, which leaves a model that still makes sense."""
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    folder, text = request.getfixturevalue("gpt2_folder"), Path(__file__).parents[2] / "docs" / "architecture.md"
    (plain,), path = write_gguf(folder, tmp_path / "plain.gguf", ["F16"]), tmp_path / "quantised.gguf"
    kinds = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ2_0", "TQ1_0", "Q1_0"]
    chosen = [f"--tensor-type blk.{i}.attn_output={kind}".split() for i, kind in enumerate(kinds, 2)]
    importance = tmp_path / "imatrix.gguf"
    for command in (
        ["llama-imatrix", "-m", plain, "-f", text, "-c", "64", "--chunks", "1", "-t", "1", "-o", importance],
        ["llama-quantize", "--imatrix", importance, *chain(*chosen), plain, path, "Q8_0", "1"],
    ):
        subprocess.run(command, check=True, capture_output=True)
    reference, held = gguf_files.decoded(folder, [path])
    assert held >= set(kinds)
    exact, fast = (tokenloom.load(path, precision=precision) for precision in ("exact", "fast"))
    ids = exact.encode(text.read_text())[:128]
    expected, ours, rounded = (
        torch.tensor(logits).log_softmax(-1)
        for logits in (logits_of(reference, ids), exact.logits(ids), fast.logits(ids))
    )
    assert (ours - expected).abs().max() < 0.005
    assert (ours.exp() * (ours - rounded)).sum(-1).mean() < 0.005
