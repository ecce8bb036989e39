"""Drafting heads compute what transformers' do, have their drafts accepted, and change no result."""

import copy
import functools
import json
import os
import random
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import gguf_families, llama_cpp_converter, toy_heads, toys
from support.commands import run
from support.steps import assert_idle, backend_of, engine_of, fix_costs, limit_steps, spy

import tokenloom
from tokenloom import ArgumentError, CheckpointError, OutOfMemoryError, Request
from tokenloom.engine.scheduler import Scheduler

LLAMA_CPP = os.environ.get("LLAMA_CPP")
PROMPT = [id % toy_heads.WORDS for id in toys.random_ids(29)]
FREE = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "logprobs": 1}
TRAINED = ["qwen3.5", "gemma4"]
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 32, "centroid_intermediate_top_k": 5}
ASSISTANTS = {"clustered": CLUSTERS, "unified": {"kind": "gemma4_unified", "tie_word_embeddings": False}}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A toy and its head, by the toy's name."""

    @functools.cache
    def make(name):
        kind, folder = toy_heads.Mtp if "qwen" in name else toy_heads.Assistant, tmp_path_factory.mktemp(name)
        return (
            kind("gemma4-moe", folder, **ASSISTANTS[name])
            if name in ASSISTANTS
            else kind(name, folder, name in TRAINED)
        )

    return make


def load(pair, **options):
    return tokenloom.load(pair.folder, threads=1, **pair.options | options)


def has_head(model):
    return hasattr(backend_of(model), "head")


def watch_head(model):
    """Makes the head the only drafter, and records each of its rows: the ids, how many it drafted, and the logits."""
    head, rows, speculator = backend_of(model).head, [], engine_of(fix_costs(model)).speculator
    step, speculator.drafters = head.step, speculator.drafters[-1:]

    def watching(batch):
        for work in batch:
            (outcome,) = step([replace(work, raw=True, shortlist=None)])
            rows.append(
                (work.tokens[: work.start + 1].tolist(), work.drafted, np.frombuffer(outcome.logits, np.float32).copy())
            )
        return step(batch)

    head.step = watching
    return rows


def assert_as_reference(pair, rows, count=6, atol=1e-3):
    assert {0, 1} <= {drafted for _, drafted, _ in rows}
    for ids, drafted, logits in [rows[-1], *random.Random(0).sample(rows, count)]:
        np.testing.assert_allclose(np.where(logits < -1e9, np.nan, logits), pair.draft_logits(ids, drafted), atol=atol)


def assert_drafts_as_reference(pair, source, atol=1e-3, **options):
    with tokenloom.load(source, precision="exact", threads=1, **options) as model:
        rows = watch_head(model)
        model.generate(PROMPT, **FREE | {"max_tokens": 12})
    assert_as_reference(pair, rows, 3, atol)


def convert(commands):
    command = [sys.executable, "-B", llama_cpp_converter.__file__, LLAMA_CPP, json.dumps(commands)]
    assert not subprocess.run(command, capture_output=True, text=True, check=True).stdout


def results(completions):
    return [(each.token_ids, each.tokens, each.finish_reason) for each in completions]


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "gemma4", *ASSISTANTS])
def test_a_head_in_a_folder_computes_what_transformers_does(pair, name):
    assert_drafts_as_reference(pair(name), pair(name).folder, **pair(name).options)


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.parametrize("load_options", [{}, {"bits": 4}])
@pytest.mark.parametrize("temperature", [0, 0.7, 50])  # at 50 the token is nearly all noise, which must be shared
def test_a_trained_heads_drafts_are_accepted_and_change_nothing(pair, name, load_options, temperature):
    options = FREE | {"temperature": temperature}
    model = load(pair(name), **load_options)
    plain = tokenloom.load(pair(name).folder, speculate=False, **load_options)
    watch_head(model)
    steps = spy(model)
    assert results([model.generate(PROMPT, **options)]) == results([plain.generate(PROMPT, **options)])
    assert len(steps) < FREE["max_tokens"] / 2
    assert np.array_equal(model.logits(PROMPT[::-1]), plain.logits(PROMPT[::-1]))
    assert_idle(model)


@pytest.mark.parametrize("name", TRAINED)
def test_a_head_keeps_its_place_through_batches_chunks_cache_hits_and_preemption(pair, name, monkeypatch):
    limit_steps(monkeypatch, 24)
    model = load(pair(name), precision="exact")
    plain = tokenloom.load(pair(name).folder, precision="exact", speculate=False)
    rows, scheduler, preempted = watch_head(model), engine_of(model).scheduler, []
    plan = scheduler.plan

    def plan_after_preempting(*arguments):
        if len(rows) > 40 * (len(preempted) + 1) and len(scheduler.running) > 1:
            preempted.append(Scheduler.preempt(scheduler, scheduler.running[-1]))
        return plan(*arguments)

    scheduler.plan = plan_after_preempting
    prompts = [PROMPT + PROMPT[: -4 - 9 * i : -1] + [i] for i in range(3)]
    for _ in range(2):
        requests = [Request(each, **FREE, temperature=i / 2, frequency_penalty=i / 4) for i, each in enumerate(prompts)]
        completions = model.generate_many(requests)
        assert results(completions) == results(plain.generate_many(requests))
        prompts = [[*prompt, *each.token_ids, 9] for prompt, each in zip(prompts, completions, strict=True)]
    assert all(each.usage.cached_tokens > len(PROMPT) for each in completions)
    assert len(preempted) > 2
    assert_as_reference(pair(name), rows, 30)
    assert_idle(model)


@pytest.mark.parametrize("name", TRAINED)
def test_a_head_drafts_on_through_tokens_that_a_grammar_forces(pair, name):
    options = {"regex": "([a-z]{2}, the quick brown fox){4}", "seed": 1, "temperature": 50, "logprobs": 1}
    model = load(pair(name), precision="exact")
    plain = tokenloom.load(pair(name).folder, precision="exact", speculate=False)
    rows, steps, plain_steps = watch_head(model), spy(model), spy(plain)
    assert results([model.generate(PROMPT, **options)]) == results([plain.generate(PROMPT, **options)])
    assert len(steps) < len(plain_steps)
    assert_as_reference(pair(name), rows)


@pytest.mark.parametrize(("name", "fused"), [("qwen3.5", False), ("qwen3.5-moe", True)])
def test_a_head_inside_a_gguf_file(pair, name, fused, tmp_path):
    gguf_families.write(pair(name).folder, tmp_path / "toy.gguf", fused=fused, edit=pair(name).add_to_gguf)
    assert_drafts_as_reference(pair(name), tmp_path / "toy.gguf")


@pytest.fixture
def headless_gguf(pair, tmp_path):
    gguf_families.write(pair("qwen3.5").folder, tmp_path / "Toy-2B-F32.gguf")
    return tmp_path / "Toy-2B-F32.gguf"


def test_a_head_in_a_file_beside_its_model(pair, headless_gguf, tmp_path):
    assert not has_head(tokenloom.load(headless_gguf))
    pair("qwen3.5").write_head_file(tmp_path / "mtp-Toy-2B-F32.gguf")
    for other in ("mtp-Toy-2B-Q4_0.gguf", "mtp-Toy-9B-F32.gguf"):
        (tmp_path / other).write_bytes(b"not read")
    for source in (headless_gguf, tmp_path):
        assert_drafts_as_reference(pair("qwen3.5"), source)


@pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source folder")
def test_heads_through_llama_cpps_converter(pair, tmp_path):
    commands, names = [], ["qwen3.5", "qwen3.5-moe"]
    for name in names:
        folder = shutil.copytree(pair(name).folder, tmp_path / name)
        toys.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        (folder / "apart").mkdir()
        gguf_families.write(pair(name).folder, folder / "apart/toy.gguf")
        outputs = {"in.gguf": [], "fused.gguf": ["--fuse-qkv"], "apart": ["--mtp"]}
        commands += [
            [str(folder), "--outtype=f32", f"--outfile={folder / to}", *flags] for to, flags in outputs.items()
        ]
    commands.sort(key=lambda command: "--mtp" in command)  # that flag holds for the rest of the process
    convert(commands)
    for name in names:
        for source in ("in.gguf", "fused.gguf", "apart"):
            assert_drafts_as_reference(pair(name), tmp_path / name / source)


@pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source folder")
def test_an_assistant_through_llama_cpps_converter(pair, tmp_path):
    commands, names = [], ["gemma4", "clustered"]
    for name in names:
        folder = shutil.copytree(pair(name).folder / "assistant", tmp_path / name)
        toys.write_tokenizer(folder, sentencepiece_style=True)
        stored = json.loads((folder / "tokenizer.json").read_text())["model"]  # the converter drops rows that it lacks
        stored["vocab"] |= {f"filler{id}": id for id in range(len(stored["vocab"]), 512)}
        toys.edit_json(folder / "tokenizer.json", model=stored)
        toys.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
        commands.append([str(folder), "--outtype=f32", f"--outfile={folder}.gguf"])
    convert(commands)
    dense = copy.deepcopy(pair("clustered"))
    dense.head.config.use_ordered_embeddings = False  # the converter leaves the centroids out
    for name, reference in zip(names, [pair("gemma4"), dense], strict=True):
        assert_drafts_as_reference(reference, reference.folder, draft_model=tmp_path / f"{name}.gguf")


def test_an_assistant_in_gguf_is_given_or_found_beside_its_model(pair, tmp_path):
    toy, own = pair("gemma4"), tmp_path / "own"
    own.mkdir()
    gguf_families.write(shutil.copytree(toy.folder, tmp_path / "copy"), tmp_path / "toy.gguf")
    for path in (own / "toy-assistant-F32.gguf", own / "toy-assistant-F16.gguf", tmp_path / "mtp-toy.gguf"):
        toy.write_head_file(path)
    assert_drafts_as_reference(toy, tmp_path / "toy.gguf")
    assert_drafts_as_reference(toy, toy.folder, draft_model=f"{own}:F32")
    assert has_head(tokenloom.load(toy.folder, draft_model=f"{tmp_path}:mtp-toy.gguf"))


def test_a_head_is_no_model_and_drafts_only_for_its_own(pair, toy, tmp_path):
    pair("qwen3.5").write_head_file(mtp := tmp_path / "mtp.gguf")
    pair("gemma4").write_head_file(in_gguf := tmp_path / "assistant.gguf")
    assistant = pair("gemma4").folder / "assistant"
    assert has_head(tokenloom.load(pair("qwen3.5").folder, draft_model=mtp))
    for head in (mtp, in_gguf, assistant):
        with pytest.raises(CheckpointError, match=r"is a drafting head, not a model.* draft_model"):
            tokenloom.load(head)
    for source, head, message in [
        (toy("llama"), assistant, "for another family"),
        (toy("gemma4"), assistant, "vocabulary size is 512, and this one's is 397"),
        (pair("unified").folder, in_gguf, r"KV heads is \(2, 64\), and this one's is \(1, 64\)"),
        (pair("gemma4").folder, mtp, "general.architecture"),
        (pair("qwen3.5").folder, in_gguf, "general.architecture"),
    ]:
        with pytest.raises((ArgumentError, CheckpointError), match=f"^draft_model: .*{message}"):
            tokenloom.load(source, draft_model=head)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "torch"}, ArgumentError, "native back end"),
        ({"backend": "transformers"}, ArgumentError, "native back end"),
        ({"max_memory": {"cpu": "80MB"}}, OutOfMemoryError, "It needs"),
    ],
)
def test_an_assistant_that_cannot_run_is_refused(pair, options, error, message):
    with pytest.raises(error, match=f"^draft_model: .*{message}"):
        load(pair("gemma4"), **options)


def test_an_ordering_that_misses_a_token_is_refused(pair, tmp_path):
    folder = shutil.copytree(pair("clustered").folder / "assistant", tmp_path / "assistant")
    tensors = load_file(folder / "model.safetensors")
    tensors["masked_embedding.token_ordering"][7] = -1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="does not list each token once"):
        load(pair("clustered"), draft_model=folder)


def assert_answers_as_without_a_head(source, model, **options):
    with warnings.catch_warnings(action="error"):
        plain = tokenloom.load(source, speculate=False, **options)
    assert results([fix_costs(model).generate(PROMPT, **FREE)]) == results([plain.generate(PROMPT, **FREE)])
    assert model.info.usable_context_length == plain.info.usable_context_length


def with_tensors(pair, tmp_path, changes):
    folder = shutil.copytree(pair("qwen3.5").folder, tmp_path / "changed")
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(None, "has no tensor"), (torch.ones(64, 64), "has the shape"), (torch.ones(64, 128, dtype=torch.int8), "int8")],
)
def test_a_damaged_head_is_left_out_with_a_warning(pair, tmp_path, tensor, message):
    folder = with_tensors(pair, tmp_path, {"mtp.fc.weight": tensor})
    with pytest.warns(UserWarning, match=f"drafting head is left out.*{message}"):
        model = tokenloom.load(folder)
    assert_answers_as_without_a_head(folder, model)


@pytest.mark.filterwarnings("ignore:The model's drafting head")
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_a_head_that_gives_nan_fails_nothing(pair, tmp_path, precision):
    folder = with_tensors(pair, tmp_path, {"mtp.fc.weight": torch.full([64, 128], torch.nan)})
    assert_answers_as_without_a_head(folder, tokenloom.load(folder, precision=precision), precision=precision)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda data: data[:-99], "cut off"),
        (lambda data: data.replace(b"qwen35", b"gemma2"), "general.architecture"),
        (lambda data: data.replace(b"blk.2.", b"blk.3."), "no layer to follow"),
    ],
)
def test_an_unfit_file_beside_a_model_is_left_out_with_a_warning(pair, headless_gguf, tmp_path, spoil, fault):
    path = tmp_path / "mtp-Toy-2B-Q8_0.gguf"
    pair("qwen3.5").write_head_file(path, "Q8_0")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.warns(UserWarning, match=f"drafting head is left out.*{fault}"):
        model = tokenloom.load(headless_gguf)
    assert_answers_as_without_a_head(headless_gguf, model)


def test_a_head_of_a_type_that_is_not_read_leaves_its_model_whole(pair, tmp_path):
    def edit(writer):
        pair("qwen3.5").add_to_gguf(writer)
        writer.add_tensor("blk.2.ffn_norm.bias", np.zeros(64, np.int32))

    gguf_families.write(pair("qwen3.5").folder, tmp_path / "toy.gguf", edit=edit)
    with pytest.warns(UserWarning, match="drafting head is left out.*does not read"):
        model = tokenloom.load(tmp_path / "toy.gguf")
    assert_answers_as_without_a_head(tmp_path / "toy.gguf", model)


def test_a_head_takes_only_memory_that_the_model_leaves(pair):
    folder, cache = pair("qwen3.5").folder, {"cache_bytes": 2**21}
    plain, model = tokenloom.load(folder, speculate=False, **cache), tokenloom.load(folder, **cache)
    assert (has_head(plain), has_head(model)) == (False, True)
    assert engine_of(model).limits == engine_of(plain).limits
    assert model.info.weight_bytes > plain.info.weight_bytes
    assert model.info.cache_bytes > plain.info.cache_bytes

    enough = plain.info.weight_bytes + plain.info.cache_bytes + backend_of(plain).working_bytes
    with pytest.warns(UserWarning, match="drafting head is left out.*It needs"):
        tight = tokenloom.load(folder, max_memory={"cpu": enough + 2**20}, **cache)
    assert tight.info == plain.info
    assert_answers_as_without_a_head(folder, tight, **cache)


def test_a_head_is_mapped_from_a_file_with_its_model(pair, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    monkeypatch.setenv("TOKENLOOM_WEIGHTS", "file")
    for _ in range(2):
        assert_drafts_as_reference(pair("qwen3.5"), pair("qwen3.5").folder)
    assert len(list(tmp_path.rglob("*.packed"))) == 2


@pytest.mark.filterwarnings("error:The model's drafting head")
@pytest.mark.parametrize("options", [{"backend": "torch"}, {"device_map": {"0": "disk", "": "cpu"}}])
def test_other_back_ends_leave_a_head_out_in_silence(pair, options, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    assert not has_head(tokenloom.load(pair("qwen3.5").folder, **options))


def test_a_draft_model_takes_the_heads_place(pair):
    assert not has_head(tokenloom.load(pair("qwen3.5").folder, draft_model=pair("qwen3.5").folder))


@pytest.mark.parametrize("command", ["generate", "batch"])
def test_a_command_that_does_not_speculate_reads_no_head(pair, tmp_path, command):
    folder = with_tensors(pair, tmp_path, {"mtp.fc.weight": None})
    (tmp_path / "in.txt").write_text("Hi")
    arguments = ["Hi"] if command == "generate" else [tmp_path / "in.txt", "-o", tmp_path / "out.jsonl", "--force"]
    for flags in ([], ["--no-speculate"]):
        status, _, err = run(command, folder, *arguments, "--max-tokens", 1, *flags)
        assert (status, "drafting head is left out" in err) == (0, not flags)


def test_a_quantised_copy_keeps_its_head(pair, tmp_path):
    tokenloom.quantize(pair("qwen3.5").folder, tmp_path / "copy", method="nearest", group_size=32, threads=1)
    model = tokenloom.load(tmp_path / "copy", threads=1)
    watch_head(model)
    steps = spy(model)
    assert_answers_as_without_a_head(tmp_path / "copy", model)
    assert len(steps) < FREE["max_tokens"] / 2
