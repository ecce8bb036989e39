"""Checkpoints that name code of their own, which is never run."""

import numpy as np
import pytest
from support import toys

import tokenloom
from tokenloom import CheckpointError

IDS = toys.random_ids(8)


def logits(folder, **options):
    with tokenloom.load(folder, threads=1, **options) as model:
        return model.logits(IDS)


def name_code(folder, code, *, with_file=True, role="AutoModelForCausalLM"):
    toys.edit_json(folder / "config.json", auto_map={role: code})
    if with_file:
        (folder / f"{code.rpartition('--')[2].partition('.')[0]}.py").write_text("raise SystemExit")
    return folder


@pytest.mark.parametrize("backend", [None, "transformers"])
@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("modeling_loop.LoopForCausalLM", {}),
        ("modeling_loop.LoopModel", {"role": "AutoModel"}),
        ("modeling_loop.LoopLMHeadModel", {"role": "AutoModelWithLMHead"}),
        ("modeling_loop.LlamaForCausalLM", {"with_file": False}),
        ("modeling_llama.LlamaForCausalLM", {}),
        ("someone/else--modeling_llama.LlamaForCausalLM", {"with_file": False}),
        ("modeling_phi3.Phi3ForCausalLM", {}),
    ],
)
def test_a_class_of_its_own_is_refused_unless_it_is_to_be_ignored(toy, copy_of, code, options, backend):
    folder = name_code(copy_of("llama"), code, **options)
    with pytest.raises(CheckpointError, match=rf"needs its own code \({code}\).* ignore_own_code"):
        logits(folder, backend=backend)
    expected = logits(toy("llama"), backend=backend)
    np.testing.assert_array_equal(logits(folder, backend=backend, ignore_own_code=True), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "code", "with_file"),
    [
        ("phi3", "modeling_phi3.Phi3ForCausalLM", True),
        ("phi3", "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM", False),
        ("llama", "modeling_flash_llama.LlamaForCausalLM", True),
        ("gemma3", "modeling_gemma3.Gemma3ForCausalLM", False),
        ("gpt2", "modeling_gpt2.GPT2LMHeadModel", False),
    ],
)
def test_a_class_that_equals_the_stock_one_runs(toy, copy_of, name, code, with_file):
    np.testing.assert_array_equal(logits(name_code(copy_of(name), code, with_file=with_file)), logits(toy(name)))


def test_a_draft_models_own_class_changes_no_reply(toy, copy_of):
    draft, options = name_code(copy_of("llama"), "own.Better"), {"max_tokens": 6, "temperature": 0}
    drafted, plain = (tokenloom.load(toy("llama"), threads=1, draft_model=each) for each in (draft, None))
    assert drafted.generate(IDS, **options).text == plain.generate(IDS, **options).text
