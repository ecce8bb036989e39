"""The text part of Qwen3-VL. Transformers has no causal class for it, so it cannot be one of the toys."""

import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import llama_cpp_converter, toys

import tokenloom

IDS = toys.random_ids(40)
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "deepstack_visual_indexes": [0]}
ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
TEXT = toys.FAMILY_TOYS["mistral"][1] | {"rope_parameters": ROPE, "use_sliding_window": True}  # which it ignores
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
# The experts' width makes one stack or the other square.
CASES = {
    "dense": ("qwen3_vl", TEXT),
    "square-gates": ("qwen3_vl_moe", TEXT | EXPERTS | {"moe_intermediate_size": 32}),
    "square-downs": ("qwen3_vl_moe", TEXT | EXPERTS | {"moe_intermediate_size": 64}),
}


@functools.cache
def built(case):
    family, text = json.loads(json.dumps(CASES[case]))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=TOWER | {"out_hidden_size": 64})
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    model.config.architectures = [type(model).__name__]
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, float(parameter.ndim == 1), 0.15)
    with torch.no_grad():
        return model, model(torch.tensor([IDS])).logits[0].numpy()


def write(case, folder, published=True):
    """Returns transformers' logits. Published folders have their stacks of experts transposed."""
    model, expected = built(case)
    state = {key: each.mT if published and ".experts." in key else each for key, each in model.state_dict().items()}
    model.config.save_pretrained(folder)
    save_file({key: each.contiguous().clone() for key, each in state.items()}, folder / "model.safetensors")
    toys.write_tokenizer(folder, sentencepiece_style=False)
    return expected


def assert_matches(path, expected):
    with tokenloom.load(path, precision="exact", backend="native", threads=1) as model:
        np.testing.assert_allclose(model.logits(IDS), expected, atol=1e-3)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("published", [True, False])
def test_its_text_part_matches_transformers(tmp_path, case, published):
    assert_matches(tmp_path, write(case, tmp_path, published))


@pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="LLAMA_CPP does not name llama.cpp's source folder")
def test_its_text_part_through_llama_cpps_converter(tmp_path):
    expected = {tmp_path / case: write(case, tmp_path / case) for case in ("dense", "square-gates")}
    commands = [[str(folder), "--outtype", "f32", "--outfile", f"{folder}.gguf"] for folder in expected]
    command = [sys.executable, "-B", llama_cpp_converter.__file__, os.environ["LLAMA_CPP"], json.dumps(commands)]
    failures = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for folder, logits in expected.items():
        assert folder.with_suffix(".gguf").exists(), failures
        assert_matches(folder.with_suffix(".gguf"), logits)
