import io
import json

import pytest
import torch
from safetensors.torch import load_file
from support import formats, toys

from tokenloom import ArgumentError
from tokenloom.compat import AutoTokenizer
from tokenloom.compat.belle import DEV, get_bloom, load_quant, main

from .helpers import greedy, their_tokenizer

LOADING = "Loading model ...\nDone.\n"


def framed(reply):
    return f"Assistant:\n\n{reply}\n\n-------------------------------\n\n"


def prompt_ids(folder, line):
    return their_tokenizer(folder).encode(f"Human: {line}\n\nAssistant:")


@pytest.fixture
def run(capsys, monkeypatch):
    def run(folder, *flags, typed=""):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        main([str(folder), *map(str, flags)])
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, -1), (4, 32), (8, 32), (16, -1)])
def test_a_session_prints_the_greedy_text_of_transformers(toy, tmp_path, run, bits, group_size):
    """With no history, and with or without flags that repeat what the file shows."""
    folder, quantised = toy("bloom"), bits < 16
    oracle = formats.write_gptq(folder, tmp_path, bits, group_size, "bare") if quantised else toys.oracle(folder)
    expected = (LOADING if quantised else "") + "Human:\n"
    for line in "Hello world", "the fox":
        ids = prompt_ids(folder, line)
        reply = their_tokenizer(folder).decode(greedy(oracle, ids, 50 - len(ids)), skip_special_tokens=True)
        expected += framed(reply) + "Human:\n"
    flags = ["--temperature", 0, "--max_length", 50, *(["--load", tmp_path / formats.BARE_FILE] if quantised else [])]
    for stated in [], ["--wbits", bits, "--groupsize", group_size]:
        assert run(folder, *flags, *stated, typed="  Hello world \nthe fox\n\nnever read\n") == (expected, "")


def test_the_calls_of_the_script(toy, tmp_path, capsys):
    folder = str(toy("bloom"))
    quantised = formats.write_gptq(toy("bloom"), tmp_path, 4, 32, "bare")
    capsys.readouterr()
    models = [load_quant(folder, str(tmp_path / formats.BARE_FILE), 4, 32), get_bloom(folder).eval()]
    assert capsys.readouterr().out == LOADING
    for model, oracle in zip(models, [quantised, toys.oracle(folder)], strict=True):
        model.to(torch.device("cuda:0"))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        ids = tokenizer.encode("Human: Hello\n\nAssistant:", return_tensors="pt").to(DEV)
        keywords = {"do_sample": True, "min_length": 10, "max_length": 50, "top_p": 1e-6, "temperature": 0.8}
        with torch.no_grad():
            output = [id.item() for id in model.generate(ids, **keywords)[0]]
        assert output == oracle.generate(torch.tensor(ids.tolist()), **keywords)[0].tolist()
        assert tokenizer.decode(output) == their_tokenizer(toy("bloom")).decode(output)
        assert model.seqlen == 2048


def test_the_defaults_sample_as_generate_does(toy, run):
    folder = toy("bloom")
    ids = prompt_ids(folder, "Hello")
    torch.manual_seed(0)
    keywords = {"do_sample": True, "min_length": 10, "max_length": 1024, "top_p": 0.95, "temperature": 0.8, "top_k": 50}
    new = get_bloom(folder).generate([ids], **keywords)[0, len(ids) :].tolist()
    torch.manual_seed(0)
    assert run(folder, "--text", "Hello").out == framed(their_tokenizer(folder).decode(new, skip_special_tokens=True))


def test_text_is_answered_and_the_reply_is_whole(parrot, run):
    """This tokenizer adds BOS, so the decoded prompt is longer than the typed one."""
    assert run(parrot("Hi ,é"), "--text", "a , b", typed="never read\n").out == framed("Hi ,é")


@pytest.mark.parametrize("typed", ["Hello", "Hello\n", "\ufeffHello\r\n\r\nnever read\r\n"])
def test_the_end_of_input_ends_the_session(parrot, run, typed):
    assert run(parrot("ok"), typed=typed) == (f"Human:\n{framed('ok')}Human:\n", "")


def test_both_lengths_include_the_prompt(parrot, run):
    folder = parrot("abc")
    length = len(prompt_ids(folder, "Hi"))
    flags = ["--text", "Hi", "--temperature", 0]
    assert run(folder, *flags, "--max_length", length + 2).out == framed("ab")
    assert run(folder, *flags, "--min_length", length + 3).out == framed("abc")
    assert run(folder, *flags, "--min_length", length + 4).out == framed("abcabc")


def test_a_line_that_is_too_long_does_not_end_the_session(parrot, run):
    out, err = run(parrot("ok"), "--max_length", 60, typed="é" * 60 + "\nHi\n")
    assert out == f"Human:\nHuman:\n{framed('ok')}Human:\n"
    assert "max_length, which includes it, is 60" in err


def test_a_terminal_gets_no_control_characters(parrot, run, monkeypatch):
    folder = parrot("\x1b[2J")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert run(folder, "--text", "Hi").out == framed(r"\x1b[2J")


def test_flags_that_contradict_the_file_are_refused(toy, tmp_path, run):
    formats.write_gptq(toy("bloom"), tmp_path, 4, 32, "bare")
    with pytest.raises(ArgumentError, match=r"bits is 8.* 4"):
        load_quant(toy("bloom"), tmp_path / formats.BARE_FILE, 8, 32)
    with pytest.raises(ArgumentError, match=r"size is 64.* 32"):
        load_quant(toy("bloom"), tmp_path / formats.BARE_FILE, 4, 64)
    assert "--wbits" in run(toy("bloom"), "--wbits", 4).err


def test_a_group_as_wide_as_a_layer_is_no_contradiction(toy, tmp_path):
    oracle = formats.write_gptq(toy("bloom"), tmp_path, 4, 128, "bare")
    model, ids = load_quant(toy("bloom"), tmp_path / formats.BARE_FILE, 4, 128), toys.random_ids(5)
    assert model.generate([ids], max_new_tokens=8).tolist() == [ids + greedy(oracle, ids, 8)]


@pytest.mark.parametrize("flags", [["--top_p", "2"], ["--max_length", "0"], ["--wbits", "5"], ["--load", "absent.pt"]])
def test_a_mistake_is_status_2(toy, run, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        run(toy("bloom"), *flags)
    assert flags[flags[0] == "--load"] in capsys.readouterr().err


@pytest.mark.parametrize(("bits", "group_size"), [(2, 128), (3, -1), (4, 128), (8, 128)])
def test_reference_checkpoints(shared, bits, group_size):
    root = shared / "checkpoints"
    case = next(c for c in json.loads((root / "cases.json").read_text()) if c["name"] == f"belle-bloom-{bits}bit")
    expected = load_file(root / case["expected"])
    model = load_quant(root / case["model"], root / case["weights"], bits, group_size)
    torch.testing.assert_close(model(expected["input_ids"][None]).logits[0], expected["logits"], atol=1e-3, rtol=0)
