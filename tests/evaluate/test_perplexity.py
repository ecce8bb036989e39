"""Perplexity and KL against transformers and llama.cpp."""

import math
import os
import pty
import re
import shutil
import subprocess
import tracemalloc
from dataclasses import asdict

import numpy as np
import pytest
import torch
import transformers
from support import toys
from support.commands import COMMAND, run, run_json
from support.gguf_files import write_gguf
from support.steps import engine_of, limit_rows, touched_pages

import tokenloom
from tokenloom import ArgumentError, perplexity
from tokenloom.backends.stages import LOGIT_BYTES
from tokenloom.inputs.text_files import read_user_text

TEXT = " ".join(np.random.default_rng(0).choice(" ".join(toys.CORPUS).split(), 500))


@torch.no_grad()
def strided_perplexity(oracle, ids, length, stride):
    """By transformers' own loss. A token is masked out once any window has held it."""
    unseen, total, count = torch.tensor(ids), 0.0, 0
    for start in range(0, len(ids), stride):
        labels = unseen[None, start : start + length].clone()
        unseen[start : start + length] = -100
        if scored := int((labels[0, 1:] >= 0).sum()):
            total += scored * oracle(torch.tensor([ids[start : start + length]]), labels=labels).loss.item()
            count += scored
    return math.exp(total / count), count


def log_probabilities(folder, ids, columns=None):
    return torch.tensor(toys.oracle_logits(folder, ids)[:-1, :columns]).double().log_softmax(1)


def exact(folder, **options):
    return tokenloom.load(folder, precision="exact", **options)


def altered(source, folder, vocab_size=None):
    model = toys.oracle(source)
    torch.manual_seed(1)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    toys.write_tokenizer(folder, sentencepiece_style=True)
    return folder


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def test_gpt2_equals_transformers(gpt2_folder, shared):
    text = read_user_text(shared / "data/wikitext-2-raw.test.txt", "text file")
    ids = transformers.AutoTokenizer.from_pretrained(gpt2_folder)(text[:20_000]).input_ids[:1100]
    expected, count = strided_perplexity(toys.oracle(gpt2_folder), ids, 1024, 960)
    with tokenloom.load(gpt2_folder) as model:
        result = perplexity(model, text, stride=960, max_tokens=1100)
    assert (result.tokens, result.context_length) == (count, 1024)
    assert result.perplexity == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("count", "length", "stride"), [(200, 64, 64), (129, 64, 64), (200, 64, 63), (200, 64, 17), (20, 8, 1), (2, 64, 5)]
)
def test_windows(toy, count, length, stride):
    ids = toys.random_ids(count)
    result = perplexity(exact(toy("llama")), ids, context_length=length, stride=stride)
    expected, scored = strided_perplexity(toys.oracle(toy("llama")), ids, length, stride)
    assert (result.perplexity, result.tokens) == (pytest.approx(expected, rel=1e-4), scored)


def test_scoring_a_whole_window_never_holds_its_logits(tmp_path, monkeypatch):
    toys.write_toy("llama", tmp_path, vocab_size=49152, max_position_embeddings=8192)
    model = tokenloom.load(tmp_path, bits=4)
    backend, rows = engine_of(model).backend, []
    step = backend.step
    monkeypatch.setattr(backend, "step", lambda batch: rows.append(sum(w.wanted for w in batch)) or step(batch))
    tracemalloc.start()
    scores = model.score([i % 5000 for i in range(8192)], logprobs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(scores) == sum(rows) == 8191
    assert max(rows) * model.info.vocab_size * 4 <= LOGIT_BYTES
    assert peak < LOGIT_BYTES  # all the logits would be 1.6 GB


def test_the_default_window_is_capped(toy):
    model = tokenloom.load(toy("bloom"), context_length=131_072)
    assert perplexity(model, "Hello world, again").context_length == 2048


@pytest.mark.parametrize(("name", "start"), [("llama", [1]), ("gpt2", [])])
def test_second_halves(toy, name, start):
    model = exact(toy(name))
    ids, losses = model.encode(TEXT), []
    for window in (start + ids[at + len(start) : at + 64] for at in (0, 64, 128)):
        rows = log_probabilities(toy(name), window)
        losses += [-rows[row, window[row + 1]] for row in range(32, 63)]
    result = perplexity(model, TEXT, context_length=64, max_tokens=250, second_halves=True)
    assert (result.perplexity, result.tokens) == (pytest.approx(math.exp(np.mean(losses)), rel=1e-4), 93)


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH")
def test_second_halves_equal_llama_cpp(smol, smol_folder, shared, tmp_path):
    write_gguf(smol_folder, tmp_path / "smol.gguf", ("F16",))
    path = shared / "data/wikitext-2-raw.test.txt"
    command = ["llama-perplexity", "-m", tmp_path / "smol.gguf", "-f", path, "-c", "128", "--chunks", "2", "-t", "1"]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    result = perplexity(smol, path.read_text(), context_length=128, max_tokens=256, second_halves=True)
    assert result.perplexity == pytest.approx(float(re.search(r"PPL = ([\d.]+)", printed)[1]), rel=3e-3)


@pytest.mark.backends("native", "transformers")
@pytest.mark.parametrize("padded_to", [None, 448])
def test_a_comparison_equals_one_made_in_torch(toy, tmp_path, padded_to):
    other, ids = altered(toy("llama"), tmp_path, padded_to), toys.random_ids(4 * 150)
    windows = [ids[start : start + 150] for start in range(0, len(ids), 150)]
    ours, theirs = (
        torch.stack([log_probabilities(folder, window, toys.VOCAB_SIZE) for window in windows])
        for folder in (other, toy("llama"))
    )
    kl = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(2)
    agreed = (ours.argmax(2) == theirs.argmax(2)).double()
    losses, reference_losses = (
        torch.stack([-log_probabilities(folder, window)[range(149), window[1:]] for window in windows])
        for folder in (other, toy("llama"))
    )
    ratio = (losses - reference_losses).mean().exp()

    def error(values):
        return values.mean(1).std() / 2

    expected = {
        "perplexity": losses.mean().exp(),
        "perplexity_error": losses.mean().exp() * error(losses),
        "tokens": 4 * 149,
        "windows": 4,
        "context_length": 150,
        "stride": 150,
        "reference_perplexity": reference_losses.mean().exp(),
        "perplexity_ratio": ratio,
        "perplexity_ratio_error": ratio * error(losses - reference_losses),
        "mean_kl": kl.mean(),
        "mean_kl_error": error(kl),
        "p99_kl": kl.quantile(0.99),
        "top_agreement": agreed.mean(),
        "top_agreement_error": error(agreed),
    }
    model, reference = limit_rows(exact(other), 7), limit_rows(exact(toy("llama")), 50)
    result = perplexity(model, ids, context_length=150, against=reference)
    assert asdict(result) == pytest.approx({name: float(value) for name, value in expected.items()}, rel=3e-4)


def test_a_model_against_itself_in_a_cache_that_holds_one_window(toy):
    model = limit_rows(tokenloom.load(toy("llama"), cache_bytes=30_000), 9)
    length = model.info.usable_context_length
    assert length < model.info.context_length
    result = perplexity(model, TEXT, context_length=length, against=model)
    assert (result.mean_kl, result.top_agreement, result.perplexity_ratio) == (0, 1, 1)
    assert result.perplexity == pytest.approx(perplexity(model, TEXT, context_length=length).perplexity, rel=1e-6)


def test_memory_follows_a_step_and_not_the_window_or_the_text(toy):
    model, reference = (limit_rows(tokenloom.load(toy("llama")), 8) for _ in range(2))
    ids = toys.random_ids(2100)
    perplexity(model, ids[:9], against=reference)
    tracemalloc.start()
    perplexity(model, ids, against=reference)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 700 * toys.VOCAB_SIZE * 4 / 2
    perplexity(model, ids)
    assert touched_pages(model) <= math.ceil(700 / 16)


@pytest.mark.parametrize("text", [TEXT, "Hello world " * 900])
def test_max_tokens_tokenises_only_the_start(model, monkeypatch, text):
    expected = perplexity(model, model.encode(text * 2)[:300])
    lengths, encode = [], model.encode
    monkeypatch.setattr(model, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more))
    assert perplexity(model, text * 1000, max_tokens=300) == expected
    assert sum(lengths) < 20_000
    assert expected.perplexity_error is None


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "too short"),
        (b"bytes", {}, "text must be a string"),
        ([5, 9999], {}, "token id"),
        ("Hello", {"second_halves": True}, "whole windows of 700"),
        (TEXT, {"second_halves": True, "stride": 5}, "takes no stride"),
        (TEXT, {"stride": 701}, "stride must be an integer from 1 to 700"),
        (TEXT, {"context_length": 1}, "context_length must be"),
        (TEXT, {"context_length": 701}, "the model takes 700"),
        (TEXT, {"max_tokens": 1}, "max_tokens must be"),
        (TEXT, {"against": "a/name"}, "against must be a Model"),
        (TEXT, {"strid": 1}, "Did you mean 'stride'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_arguments(model, text, options, message):
    with pytest.raises(ArgumentError, match=message):
        perplexity(model, text, **options)


def test_another_vocabulary_is_refused(model, toy):
    with pytest.raises(ArgumentError, match="against: Its vocabulary differs"):
        perplexity(model, TEXT, against=tokenloom.load(toy("gpt2")))


@pytest.mark.parametrize(("scale", "message"), [(math.nan, "NaN"), (1e4, "too large")])
def test_damaged_weights(model, toy, tmp_path, scale, message):
    damaged = toys.oracle(toy("llama"))
    damaged.model.norm.weight.data *= scale
    damaged.save_pretrained(tmp_path)
    toys.write_tokenizer(tmp_path, sentencepiece_style=True)
    for against in (None, model):
        with pytest.raises(tokenloom.TokenloomError, match=message):
            perplexity(exact(tmp_path), TEXT, against=against)


def test_the_command_rounds_only_the_first_model(toy, model, text_file):
    folder = toy("llama")
    result = run_json("perplexity", folder, text_file, "--bits", 4, "--against", folder, "--context-length", 200)
    assert result == asdict(perplexity(tokenloom.load(folder, bits=4), TEXT, context_length=200, against=model))
    assert result["mean_kl"] > 0.001


def test_the_command_reads_a_pipe(toy, model):
    result = run_json("perplexity", toy("llama"), "/dev/stdin", "--stride", 99, stdin=TEXT.encode("utf-16"))
    assert result == {k: v for k, v in asdict(perplexity(model, TEXT, stride=99)).items() if v is not None}


def test_the_command_on_a_terminal(toy, text_file):
    screen, terminal = pty.openpty()
    command = [*COMMAND, "perplexity", toy("llama"), text_file, "--against", toy("llama"), "--context-length", "200"]
    out = subprocess.check_output(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, text=True)
    assert b"Scoring windows" in os.read(screen, 10_000)
    assert re.search(r"same top token +100.00% \+/- 0.00%", out)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("flags", "message"), [(["--against", "./nowhere"], "against: "), (["--draft-model", "x"], "No such option")]
)
def test_a_mistake_is_one_message(toy, text_file, flags, message):
    status, out, err = run("perplexity", toy("llama"), text_file, *flags, "--json")
    assert (status, out, message in err, "Traceback" in err) == (2, "", True, False)


def test_a_special_tokens_spelling_is_scored_as_text(model):
    text = "Hello</s> world <unk>"
    plain, parsed = model.encode(text, parse_special_tokens=False), model.encode(text)
    assert not {0, 2} & set(plain)
    assert (
        tokenloom.perplexity(model, text) == tokenloom.perplexity(model, plain) != tokenloom.perplexity(model, parsed)
    )
