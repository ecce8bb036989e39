import re

import pytest
import torch
from safetensors import safe_open
from support import formats, toys

from tokenloom import CheckpointError
from tokenloom.compat import AutoTokenizer
from tokenloom.compat.gptq_triton import get_llama, load_quant, main

from .helpers import PROMPT, greedy, spell, their_tokenizer, write_parrot

LOADING = "Loading model ...\nWarming up autotune cache ...\nDone.\n"
OUTPUT = re.compile(
    r"(.*)\n\nGeneration took \d+\.\d\d seconds\nTotal tokens generated: (\d+)\n"
    r"Average generation speed: \d+\.\d\d tokens per second\n",
    re.DOTALL,
)


@pytest.fixture
def run(capsys):
    """All that comes before the statistics, and the count of tokens."""

    def run(folder, *flags):
        capsys.readouterr()
        main(["--model", str(folder), *map(str, flags)])
        text, count = OUTPUT.fullmatch(capsys.readouterr().out).groups()
        return text, int(count)

    return run


def text_of(folder, ids):
    """Transformers' text, but with one U+FFFD for each stretch of bytes that is no character."""
    tokens = their_tokenizer(folder).convert_ids_to_tokens([id for id in ids if 2 < id < toys.VOCAB_SIZE - 2])
    parts = [bytes.fromhex(t[3:5]) if t.startswith("<0x") else t.replace("▁", " ").encode() for t in tokens]
    return b"".join(parts).decode(errors="replace").removeprefix(" ")


@pytest.mark.parametrize(
    ("style", "bits", "group_size"), [("triton", 4, 32), ("triton-pt", 4, -1), ("triton", 8, 32), (None, None, None)]
)
def test_the_defaults_print_the_greedy_text_of_transformers(toy, tmp_path, run, style, bits, group_size):
    source = toy("llama")
    oracle = formats.write_gptq(source, tmp_path, bits, group_size, style) if style else toys.oracle(source)
    ids = their_tokenizer(source).encode("The quick brown fox", add_special_tokens=False)
    new = greedy(oracle, ids, 30)
    printed = run(tmp_path, "--quant", "--max-length", 30) if style else run(source, "--max-length", 30)
    assert printed == ((LOADING if style else "") + text_of(source, ids + new), len(new))


def test_the_calls_of_the_script(toy, tmp_path, capsys):
    oracle = formats.write_gptq(toy("llama"), tmp_path, 4, 32, "triton")
    model = load_quant(str(tmp_path))
    assert capsys.readouterr().out == LOADING
    model.eval()
    model.to("cuda")
    tokenizer = AutoTokenizer.from_pretrained(str(tmp_path), use_fast=False)
    ids = tokenizer.encode(PROMPT, add_special_tokens=False, return_tensors="pt").to("cuda")
    keywords = {"temperature": 1.0, "top_k": 0, "top_p": 0.0, "repetition_penalty": 1.3, "do_sample": True}
    keywords |= {"max_length": 30 + len(ids[0]), "num_return_sequences": 1}
    output = model.generate(input_ids=ids, **keywords)
    assert len(output.shape) == 2
    assert output.tolist() == oracle.generate(input_ids=torch.tensor(ids.tolist()), **keywords).tolist()
    assert tokenizer.decode(ids[0], clean_up_tokenization_spaces=True) == PROMPT
    assert tokenizer.decode(output[0].tolist(), clean_up_tokenization_spaces=True).startswith(PROMPT)

    assert load_quant(tmp_path, False, None, True).seqlen == get_llama(toy("llama")).seqlen == 2048
    assert capsys.readouterr().out == "Loading model ...\nDone.\n"


def test_the_sampling_flags_are_used(toy, run):
    def text(*flags):
        torch.manual_seed(0)
        return run(toy("llama"), "--max-length", 40, *flags)

    assert text() == text("--top-p", 1, "--top-k", 1) == text("--top-p", 1, "--temperature", 0)
    others = [("--top-p", 1), ("--top-p", 1, "--temperature", 3), ("--repetition-penalty", 0.2), ("--prompt", "Hi")]
    assert len({text(), *(text(*flags) for flags in others)}) == 5


def test_the_default_length_stops_at_the_end_of_the_context(copy_of, run):
    folder = copy_of("llama")
    write_parrot(folder, spell(folder, "aba"))
    toys.edit_json(folder / "config.json", max_position_embeddings=2048)
    prompt = their_tokenizer(folder).encode("Hello", add_special_tokens=False)
    text, count = run(folder, "--prompt", "Hello")
    assert (text, count) == ("Hello" + ("ab" * 1024)[:count], 2048 - len(prompt))


def test_spaces_before_punctuation_stay_and_the_end_token_is_not_printed(parrot, run):
    assert run(parrot("x ,y"), "--prompt", "Hello . world") == ("Hello . worldx ,y", 5)


def test_a_tensor_missing_from_model_pt_is_named(toy, tmp_path):
    formats.write_gptq(toy("llama"), tmp_path, 4, -1, "triton-pt")
    state = torch.load(tmp_path / "model.pt")
    del state["model.layers.1.mlp.up_proj.scales"]
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj\.scales"):
        load_quant(tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-length", "-1"], "--max-length"),
        (["--temperature", "nan"], "--temperature"),
        (["--top-k", "-2"], "--top-k"),
        (["--top-p", "1.5"], "--top-p"),
        (["--repetition-penalty", "0"], "--repetition-penalty"),
        (["--prompt", ""], "--prompt"),
        (["--prompt", "é" * 700], "context window is 700"),
        (["--model", "/no/such/model"], "does not exist"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(toy, capsys, flags, cause):
    folder = toy("llama")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(["--model", str(folder), *flags])
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


@pytest.mark.parametrize("name", ["gptq-triton-4bit-g32", "gptq-triton-4bit-pt"])
def test_reference_checkpoints(shared, run, name):
    with safe_open(shared / f"checkpoints/expected/{name}.safetensors", "pt") as file:
        text, ids, logits = file.metadata()["text"], file.get_tensor("input_ids"), file.get_tensor("logits")
    folder = shared / "checkpoints" / name
    assert AutoTokenizer.from_pretrained(folder).encode(text) == ids.tolist()
    torch.testing.assert_close(load_quant(folder)(ids[None]).logits[0], logits, atol=1e-3, rtol=0)
    assert run(folder, "--quant", "--max-length", 5)[0].startswith(LOADING + "The quick brown fox")
