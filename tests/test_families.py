"""Whole models against transformers in float32."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import toys

import tokenloom


def relative_rms(logits, reference):
    return np.sqrt(np.mean((logits - reference) ** 2)) / reference.std()


@pytest.mark.parametrize("name", toys.TOYS)
def test_toys_match_transformers(toy, name):
    ids = toys.random_ids(300)
    expected = toys.oracle_logits(toy(name), ids)
    logits = tokenloom.load(toy(name), precision="exact").logits(ids)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    assert relative_rms(tokenloom.load(toy(name)).logits(ids), expected) < 0.03


@pytest.mark.parametrize("name", ["llama", "bloom", "gpt2"])
def test_more_bits_come_closer(toy, name):
    ids = toys.random_ids(60)
    expected = toys.oracle_logits(toy(name), ids)
    errors, sizes = [], []
    for bits in (2, 3, 4, 8):
        fast, exact = (tokenloom.load(toy(name), bits=bits, precision=precision) for precision in ("fast", "exact"))
        assert relative_rms(fast.logits(ids), exact.logits(ids)) < 0.06
        errors.append(relative_rms(exact.logits(ids), expected))
        sizes.append(fast.info.weight_bytes)
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.03
    assert sizes == sorted(set(sizes))


@pytest.mark.parametrize("group_size", [16, 48, 128, -1, 10**9 * 16])
def test_any_group_size_loads(toy, group_size):
    model = tokenloom.load(toy("llama"), bits=8, group_size=group_size)
    assert model.info.group_size == group_size
    assert relative_rms(model.logits([5, 6, 7]), toys.oracle_logits(toy("llama"), [5, 6, 7])) < 0.08


@pytest.mark.parametrize("name", ["llama3", "llama-linear-biases"])
@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_transformers_4_configs_give_the_same_bits(toy, copy_of, name, key):
    folder = copy_of(name)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    toys.edit_json(folder / "config.json", rope_parameters=None, rope_theta=theta, rope_scaling=rope | {key: kind})
    ids = toys.random_ids(40)
    np.testing.assert_array_equal(tokenloom.load(folder).logits(ids), tokenloom.load(toy(name)).logits(ids))


@pytest.mark.parametrize("name", ["bloom", "gpt2"])
def test_weights_saved_without_the_head_or_with_a_copy_of_it(toy, copy_of, name):
    folder = copy_of(name)
    tensors = {
        key.removeprefix("transformer."): value for key, value in load_file(folder / "model.safetensors").items()
    }
    embedding = tensors["wte.weight" if name == "gpt2" else "word_embeddings.weight"]
    original = tokenloom.load(toy(name))
    for head, factor in (({}, 1), ({"lm_head.weight": embedding.clone()}, 1), ({"lm_head.weight": embedding * 2}, 2)):
        save_file(tensors | head, folder / "other.safetensors")
        model = tokenloom.load(folder, weights_file=folder / "other.safetensors")
        np.testing.assert_allclose(model.logits([4, 5]), factor * original.logits([4, 5]), atol=1e-6)
        assert (model.info.weight_bytes == original.info.weight_bytes) == (factor == 1)


def test_parameters_are_counted_as_transformers_counts_them(toy):
    for name in ("llama", "llama3", "gpt2"):
        assert tokenloom.load(toy(name)).info.parameters == toys.oracle(toy(name)).num_parameters()


def test_the_reference_checkpoint_of_transformers_5(shared):
    with safe_open(shared / "checkpoints/expected/llama-transformers5.safetensors", "numpy") as file:
        ids, expected, text = file.get_tensor("input_ids"), file.get_tensor("logits"), file.metadata()["text"]
    folder = shared / "checkpoints/llama-transformers5"
    exact = tokenloom.load(folder, precision="exact")
    assert exact.encode(text) == ids.tolist()
    np.testing.assert_allclose(exact.logits(ids), expected, atol=1e-3)
    assert relative_rms(tokenloom.load(folder).logits(ids), expected) < 0.06
