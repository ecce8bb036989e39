"""GPTQ, AWQ and compressed-tensors: layers worked by hand, and files that are refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import formats, toys
from support.format_cases import assert_matches, case, logits_of, weights_of
from support.formats import pack

import tokenloom
from tokenloom import CheckpointError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.containers import read_tensors
from tokenloom.checkpoint.packings import packing_for
from tokenloom.checkpoint.weights import Weights

LAYER = "model.layers.1.mlp.down_proj"
IDS = toys.random_ids(12)


def gptq_layer(folder, settings, codes, zeros, scales, g_idx=None):
    """Eight outputs that are alike. `zeros` are the stored fields, or else a whole word, for each group."""
    words = np.array([[zero if zero > 15 else zero * 0x11111111] for zero in zeros], np.uint32).view(np.int32)
    tensors = {
        "x.qweight": pack(np.array([codes] * 8), 4).T,
        "x.qzeros": words,
        "x.scales": np.float16([scales] * 8).T,
        **({} if g_idx is None else {"x.g_idx": np.int32(g_idx)}),
    }
    path = folder / "layer.safetensors"
    save_file({name: torch.tensor(values).contiguous() for name, values in tensors.items()}, path)
    stored = read_tensors(path)
    return weights_of(Weights(path, stored, packing_for(Config(path, settings), stored)).matrix("x", 8, len(codes)))


def test_a_stored_group_index_wins_over_the_config(tmp_path):
    settings = {"bits": 4, "group_size": 4, "desc_act": False}
    weights = gptq_layer(tmp_path, settings, [9] * 8, [7, 7], [1, 10], [1, 0] * 4)
    assert weights.tolist() == [[10, 1] * 4] * 8


@pytest.mark.parametrize(("format", "right", "wrong"), [("gptq", 7, 8), (None, 7, 8), ("gptq_v2", 8, 7)])
def test_a_true_zero_of_eight(tmp_path, format, right, wrong):
    settings = {"bits": 4, "sym": True, "checkpoint_format": format}
    assert gptq_layer(tmp_path, settings, [9] * 8, [right], [0.5]).tolist() == [[0.5] * 8] * 8
    with pytest.raises(CheckpointError, match=r"'x\.qzeros' contradicts the config"):
        gptq_layer(tmp_path, settings, [9] * 8, [wrong], [0.5])


def test_a_zero_of_nought_borrows_from_its_neighbour_only_in_gptqmodel(tmp_path):
    settings = {"bits": 4, "meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:1.9.0"]}}
    assert gptq_layer(tmp_path, settings, [9] * 8, [0x7777776F], [1])[:, 0].tolist() == [9, 1, 1, 1, 1, 1, 1, 1]
    assert gptq_layer(tmp_path, {"bits": 4}, [9] * 8, [0x7777776F], [1])[:, 0].tolist() == [9, 2, 1, 1, 1, 1, 1, 1]


def test_groups_of_uneven_size(tmp_path):
    g_idx = [2] * 40 + [0] * 7 + [2]
    weights = gptq_layer(tmp_path, {"bits": 4}, [9] * 48, [7, 7, 6], [1, 10, 100], g_idx)
    assert weights.tolist() == [[200] * 40 + [1] * 7 + [200]] * 8


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("style", "bits"), [("v2", 4), ("v2", 2), ("gptqmodel", 4), ("gptqmodel-legacy", 3)])
def test_weights_given_as_a_file_are_read_as_they_were_written(toy, tmp_path, style, bits, symmetric):
    """With their config beside them, with it beside what they link to, and alone."""
    model = formats.write_gptq(toy("qwen3"), tmp_path / "made", bits, style=style, sym=symmetric)
    file, expected = tmp_path / "made/model.safetensors", logits_of(model, IDS)
    (tmp_path / "link.safetensors").symlink_to(file)
    for path in (file, tmp_path / "link.safetensors", shutil.copy(file, tmp_path / "alone.safetensors")):
        with tokenloom.load(toy("qwen3"), weights_file=path, precision="exact") as loaded:
            np.testing.assert_allclose(loaded.logits(IDS), expected, atol=1e-3)


def test_the_label_of_the_sources_own_weights_does_not_describe_another_file(toy, tmp_path):
    formats.write_gptq(toy("qwen3"), tmp_path / "source", style="gptqmodel")
    expected = logits_of(formats.write_gptq(toy("qwen3"), tmp_path / "made", style="v2"), IDS)
    file = shutil.copy(tmp_path / "made/model.safetensors", tmp_path)
    with tokenloom.load(tmp_path / "source", weights_file=file, precision="exact") as loaded:
        np.testing.assert_allclose(loaded.logits(IDS), expected, atol=1e-3)


def test_the_settings_beside_a_file_tell_its_packing(toy, tmp_path):
    expected = logits_of(formats.write_awq(toy("qwen3"), tmp_path), IDS)
    with tokenloom.load(toy("qwen3"), weights_file=tmp_path / "model.safetensors", precision="exact") as loaded:
        np.testing.assert_allclose(loaded.logits(IDS), expected, atol=1e-3)


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("name", ["v2-4bit", "v2-dynamic-lmhead", "v1-3bit-legacy", "v1-4bit-zero-wrap"])
def test_gptqmodels_own_weights_given_as_a_file(shared, tmp_path, name, alone):
    made = shared / f"checkpoints/gptqmodel-{name}"
    expected, file = load_file(shared / f"checkpoints/expected/{made.name}.safetensors"), made / "model.safetensors"
    base = shutil.copytree(made, tmp_path / "base", ignore=shutil.ignore_patterns("model*", "quant*"))
    toys.edit_json(base / "config.json", quantization_config=None)
    with tokenloom.load(base, weights_file=shutil.copy(file, tmp_path) if alone else file, precision="exact") as model:
        np.testing.assert_allclose(model.logits(expected["input_ids"].flatten()), expected["logits"], atol=1e-3)


@pytest.mark.parametrize(("style", "label"), [("v2", "gptq"), ("gptqmodel", "gptq_v2")])
def test_symmetric_weights_that_contradict_their_label_but_do_not_say_sym(toy, tmp_path, style, label):
    formats.write_gptq(toy("qwen3"), tmp_path, style=style, sym=True)
    edit_settings(tmp_path, checkpoint_format=label, sym=False)
    with pytest.raises(CheckpointError, match=f"checkpoint_format is '{label}', .* contradicts the config"):
        tokenloom.load(tmp_path)


def test_what_lies_beside_quantised_weights_is_not_taken_for_them(tmp_path):
    copy = case("autogptq-3").copy(tmp_path)
    for name in ("mtp", "model_mtp", "adapter_model", "._gptq_model"):
        (copy.folder / f"{name}.safetensors").write_bytes(b"x")
    assert_matches(copy.load, copy.expected)


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    toys.edit_json(folder / "config.json", quantization_config=settings | changes)


def scheme(**changes):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4}} | changes}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        *(("gptqmodel-4", {"checkpoint_format": label}, label) for label in ("marlin", "bitblas", "gptq_p")),
        ("gptqmodel-4", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptqmodel-4", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptqmodel-4", {"bits": 5}, "bits is 5"),
        ("gptqmodel-4", {"bits": 8}, "holds 4-bit codes, but the config says 8"),
        ("gptqmodel-4", {"quant_method": "hqq"}, "'hqq'"),
        ("gptqmodel-4", {"quant_method": "awq", "checkpoint_format": None}, "qweight' has the shape"),
        ("gptq-biases", {"checkpoint_format": "gptq"}, "contradicts the config"),
        ("awq", {"version": "GEMV"}, "version is 'GEMV'"),
        ("awq", {"format": "marlin"}, "format is 'marlin'"),
        ("awq", {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        ("awq", {"bits": 3}, "bits is 3"),
        ("compressed-4", {"format": "marlin-24"}, "'marlin-24'"),
        ("compressed-4", scheme(weights={"type": "float"}), "type is 'float'"),
        ("compressed-4", scheme(weights={"strategy": "block"}), "strategy is 'block'"),
        ("compressed-4", scheme(weights={"num_bits": 4, "symmetric": False}), "no tensor .*weight_zero_point"),
    ],
)
def test_settings_that_are_refused(tmp_path, name, changes, message):
    copy = case(name).copy(tmp_path)
    edit_settings(copy.folder, **changes)
    with pytest.raises(CheckpointError, match=message):
        copy.load()


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        *(("act-order-4", part, None, "has no tensor") for part in ("qzeros", "scales", "g_idx")),
        ("act-order-4", "extra", lambda t: torch.ones(1), "does not call for"),
        ("act-order-4", "weight", lambda t: torch.ones(128, 320), "does not call for"),
        ("act-order-4", "qweight", lambda t: t[1:], "39 words for 320 inputs"),
        ("act-order-4", "qweight", lambda t: t.float(), "is float32"),
        ("act-order-4", "qzeros", lambda t: t[1:], "has the shape"),
        ("act-order-4", "scales", lambda t: t.T, "has the shape"),
        ("act-order-4", "g_idx", lambda t: t[1:], "has the shape"),
        ("act-order-4", "g_idx", lambda t: t + 1, "index out of range"),
        ("act-order-4", "g_idx", lambda t: t - 1, "index out of range"),
        ("act-order-4", "bias", lambda t: t + 1, "is not zero"),
        ("awq", "qzeros", None, "has no tensor"),
        ("awq", "qweight", lambda t: t.T, "has the shape"),
        ("compressed-4-zeros", "weight_shape", lambda t: t * 2**40, "the config calls for"),
        ("compressed-4-zeros", "weight_g_idx", lambda t: t * 9, "index out of range"),
        ("compressed-4-zeros", "weight_zero_point", lambda t: t[1:], "does not fit 72 outputs"),
        ("compressed-4-old-zeros", "weight_zero_point", lambda t: t + 9, "out of range"),
    ],
)
def test_tensors_that_are_refused(tmp_path, name, tensor, change, message):
    copy, tensor = case(name).copy(tmp_path), f"{LAYER}.{tensor}"
    (path,) = copy.folder.glob("*.safetensors")
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    old = tensors.pop(tensor, None)
    save_file(tensors | ({tensor: change(old).contiguous()} if change else {}), path)
    with pytest.raises(CheckpointError, match=message) as caught:
        copy.load()
    assert tensor in str(caught.value)


def test_settings_under_their_older_name(tmp_path):
    copy = case("compressed-4").copy(tmp_path)
    path = copy.folder / "config.json"
    path.write_text(path.read_text().replace("quantization_config", "compression_config"))
    assert_matches(copy.load, copy.expected)


def test_several_weights_files_need_a_name(tmp_path):
    copy = case("autogptq-4").copy(tmp_path)
    (path,) = copy.folder.glob("*.safetensors")
    (copy.folder / "another.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=f"several weights files.*another.safetensors, {path.name}"):
        copy.load()
    toys.edit_json(copy.folder / "quantize_config.json", model_file_base_name=path.stem)
    assert_matches(copy.load, copy.expected)


@pytest.mark.parametrize("name", ["autogptq-4", "triton", "meta-merged", "pytorch-sharded"])
def test_json_edited_on_windows(tmp_path, name):
    copy = case(name).copy(tmp_path)
    for path in copy.folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1) + "\n\n", "utf-8-sig", newline="\r\n")
    assert_matches(copy.load, copy.expected)
