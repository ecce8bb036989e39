"""Every layer, in a process where PyTorch and transformers cannot be imported."""

import os
import subprocess
import sys

import pytest
from support import formats
from support.described_gpus import pretend_gpus

from tokenloom.compat import belle, gptq_triton

CALLS = """
import random, sys, warnings
from tokenloom.compat import AutoTokenizer, belle, fortytwodot, gptq_triton, local_llm, vanilla_llama

warnings.filterwarnings("ignore", "There is no cuda:0")
folder, root = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
ids = tokenizer.encode("Hello", return_tensors="pt").to("cuda")
for model in gptq_triton.load_quant(f"{root}/triton"), belle.load_quant(folder, f"{root}/bare.pt", 4, 32):
    output = model.eval().to("cuda").generate(ids, max_length=len(ids[0]) + 9, do_sample=True, top_p=0.0)
    print(output.shape[1], ascii(tokenizer.decode([id.item() for id in output[0]])))
print(vanilla_llama.LLaMAInference(root, "7B").generate(["Hello"], temperature=0, max_length=9)[0])
llm = local_llm.LocalLM.from_pretrained(folder, api="hf")
print(list(llm.generate(llm.tokenizer("Hello", return_tensors="pt").input_ids.to(llm.device))))
model, tokenizer, processors = fortytwodot.load_model(folder, 0.5, 1.2, 0.95, 20, "cuda")
print(list(fortytwodot.generate_stream(model, tokenizer, processors, "Hello", 0, 1.2, 0.95, 20, 5, "cuda", True)))
print(processors(ids, model(input_ids=ids).logits[:, -1, :]).tolist())
"""
SEEDED = """
def draw(seed):
    random.seed(seed)
    return model.generate(ids, do_sample=True).tolist()
assert draw(1) == draw(1) != draw(2)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    blocked = tmp_path_factory.mktemp("blocked")
    for name in "torch", "transformers":
        (blocked / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")

    def run(*args, typed=""):
        env = os.environ | {"PYTHONPATH": str(blocked), "PYTHONUTF8": "1"}
        done = subprocess.run([sys.executable, *map(str, args)], input=typed.encode(), capture_output=True, env=env)
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout.decode()

    return run


@pytest.fixture(scope="module")
def root(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    formats.write_gptq(toy("llama"), root / "triton", 4, 32, "triton-pt")
    formats.write_gptq(toy("llama"), root, 4, 32, "bare")
    formats.write_meta(toy("llama"), root / "7B", 2)
    return root


def test_the_calls_give_what_they_do_with_torch(python, toy, root, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["-c", str(toy("llama")), str(root)])
    pretend_gpus(monkeypatch)
    capsys.readouterr()
    exec(CALLS, {})
    assert python("-c", CALLS + SEEDED, *sys.argv[1:]) == capsys.readouterr().out


def test_the_commands(python, toy, root, capsys):
    flags = ["--model", str(root / "triton"), "--quant", "--max-length", "9"]
    capsys.readouterr()
    gptq_triton.main(flags)
    text, took, _ = capsys.readouterr().out.partition("Generation took")
    assert python("-m", "tokenloom.compat.gptq_triton", *flags).startswith(text + took)

    flags = [str(toy("llama")), "--load", str(root / formats.BARE_FILE), "--top_p", "0", "--max_length", "40"]
    belle.main([*flags, "--text", "Hi"])
    expected = capsys.readouterr().out.replace("Done.\n", "Done.\nHuman:\n") + "Human:\n"
    assert python("-m", "tokenloom.compat.belle", *flags, typed="Hi\n") == expected
