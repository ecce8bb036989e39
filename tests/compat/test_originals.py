"""The five original scripts, with just the edits that compat.md lists, give Transformers' greedy text."""

import io
import re

import pytest
import sentencepiece
import torch
import transformers
from support import formats, manual, toys

from .helpers import PROMPT, greedy, their_tokenizer

FILES = {"GPTQ-triton": "gptq_triton", "local_llm": "local_llm", "42dot": "fortytwodot", "BELLE": "belle"}
FILES["vanilla-llama"] = "vanilla_llama"
EDITS = re.findall(r"(?m)^\| ([\w-]+) \| (\d+)(?: to (\d+))?, [^|]+ \| ([^|]+) \|$", manual.text("compat.md"))
pytestmark = pytest.mark.filterwarnings("ignore:There is no cuda")


@pytest.fixture
def script(shared, monkeypatch, capsys):
    """Runs a script. With arguments it is the main program and its output comes back, and otherwise its names do."""
    for name in ("kaiming_uniform_", "uniform_", "normal_"):  # which one of them replaces for good
        monkeypatch.setattr(torch.nn.init, name, getattr(torch.nn.init, name))

    def run(project, *arguments, typed=""):
        lines = (shared / f"originals/{FILES[project]}.py.txt").read_text().splitlines()
        for _, first, last, new in reversed([each for each in EDITS if each[0] == project]):
            old = lines[int(first) - 1 : int(last or first)]
            assert project in ("BELLE", "vanilla-llama") or all(" import " in line for line in old)
            indent, module = re.match(r"\s*", old[0])[0], re.fullmatch(r"the same from `(\S+)`", new)
            added = [re.sub(r"from \S+", f"from {module[1]}", line) for line in old] if module else None
            lines[int(first) - 1 : int(last or first)] = added or [
                indent + each for each in re.findall("`([^`]+)`", new)
            ]
        monkeypatch.setattr("sys.argv", [project, *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        exec("\n".join(lines), names := {"__name__": "__main__" if arguments else "script"})
        return capsys.readouterr().out if arguments else names

    return run


@pytest.fixture(scope="module")
def smol(smol_folder):
    """A prompt's ids and their greedy continuation, and the tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)

    def continued(ids):
        return ids, greedy(oracle, ids, 12)

    return continued, tokenizer


def test_gptq_triton(script, smol, smol_folder, toy, tmp_path):
    continued, tokenizer = smol
    ids, new = continued(tokenizer.encode("The quick brown fox"))
    assert script("GPTQ-triton", "--model", smol_folder, "--max-length", 12).startswith(
        tokenizer.decode(ids + new) + "\n\n"
    )

    oracle, tokenizer = formats.write_gptq(toy("llama"), tmp_path, 4, 32, "triton"), their_tokenizer(toy("llama"))
    ids = tokenizer.encode(PROMPT, add_special_tokens=False)
    printed = script("GPTQ-triton", "--model", tmp_path, "--quant", "--prompt", PROMPT, "--max-length", 20)
    assert f"Done.\n{tokenizer.decode(ids + greedy(oracle, ids, 20))}\n\nGeneration took" in printed


def test_local_llm(script, smol, smol_folder):
    continued, tokenizer = smol
    ids, new = continued(tokenizer.encode("Once upon a time,"))
    kind = script("local_llm")["HFModel"]
    model = kind(str(smol_folder))
    assert model.generate("Once upon a time,", streaming=False, max_new_tokens=12) == tokenizer.decode(ids + new)
    assert "".join(model.generate("Once upon a time,", max_new_tokens=12)) == tokenizer.decode(new)
    assert (model.config.max_length, model.stats.encode_tokens) == (8192, len(ids))
    assert kind(str(smol_folder), init_empty_weights=True).config.vocab_size == model.config.vocab_size


@pytest.mark.parametrize("debug", [False, True])
def test_42dot(script, smol, smol_folder, debug):
    (continued, tokenizer), names, settings = smol, script("42dot"), (0.5, 1.0, 0.95, 1)
    ids, new = continued([tokenizer.bos_token_id, *tokenizer.encode("Once upon a time,")])
    loaded = names["load_model"](smol_folder, *settings, "cpu")
    *_, last = names["generate_stream"](*loaded, "Once upon a time,", *settings, 12, "cpu", debug)
    assert (last["output_ids"], last["text"]) == (ids + new, tokenizer.decode(new, skip_special_tokens=True))


@pytest.mark.parametrize("quantised", [False, True])
def test_belle(script, toy, tmp_path, quantised):
    folder, prompt = toy("bloom"), "Human: the fox\n\nAssistant:"
    oracle = formats.write_gptq(folder, tmp_path, 4, 32, "bare") if quantised else toys.oracle(folder)
    flags = ["--load", tmp_path / formats.BARE_FILE, "--wbits", 4, "--groupsize", 32] * quantised
    printed = script("BELLE", folder, *flags, "--top_p", 0, "--max_length", 40, typed="the fox\n\n")
    ids = (tokenizer := their_tokenizer(folder)).encode(prompt)
    assert (
        f"Assistant:\n\n{tokenizer.decode(ids + greedy(oracle, ids, 40 - len(ids)))[len(prompt) :]}\n\n---" in printed
    )


def test_vanilla_llama(script, toy, tmp_path):
    formats.write_meta(toy("llama"), tmp_path / "7B", 0)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    ids, kind = [1, *pieces.encode(PROMPT)], script("vanilla-llama")["LLaMAInference"]
    texts, stats = kind(str(tmp_path), "7B").generate([PROMPT], temperature=0, max_length=12)
    new = [id for id in greedy(toys.oracle(toy("llama")), ids, 12) if id < pieces.vocab_size()]
    assert (texts, kind.generate.__module__, stats["tok/s"] > 0) == ([pieces.decode(ids + new)], "script", True)
