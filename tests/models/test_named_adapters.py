"""Adapters that each request chooses, against PEFT and against the same request alone."""

import json

import numpy as np
import pytest
from support import toys
from support.adapters import IDS, logits_of, write_adapter
from support.server import send, serving
from support.steps import spy

import tokenloom
from tokenloom import ArgumentError, CheckpointError, Request
from tokenloom.model import pipeline_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2, "seed": 1}
SECOND = {
    "llama": {"target_modules": ["k_proj", "gate_proj", "lm_head"], "r": 17},
    "phi3": {"target_modules": ["qkv_proj"]},
    "gpt2": {"target_modules": ["c_fc"]},
    "qwen3.5": {"target_modules": ["in_proj_z", "down_proj"]},
    "gemma4": {"target_modules": ["q_proj"]},
}


@pytest.fixture(scope="module")
def named(toy, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in "abc"}
    for seed, folder in enumerate(folders.values()):
        write_adapter(toys.oracle(toy("llama")), folder, seed=seed)
    return folders


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("name", SECOND)
def test_each_request_in_one_step_gets_the_logits_of_its_own_adapter(toy, tmp_path, name):
    base = toys.oracle(toy(name))
    expected = [
        logits_of(base),
        write_adapter(base, tmp_path / "a"),
        write_adapter(base, tmp_path / "b", **SECOND[name]),
    ]
    model = tokenloom.load(toy(name), adapters={each: tmp_path / each for each in "ab"}, precision="exact")
    pipeline, steps = pipeline_of(model), spy(model)
    jobs = [pipeline.prepare_logits(IDS, first) for first in (3, 0, 20)]
    jobs[1].adapter, jobs[2].adapter = 0, 1
    pipeline.run(jobs)
    assert len(steps[0]) == 3
    for job, logits in zip(jobs, expected, strict=True):
        assert np.abs(job.logits - logits[-len(job.logits) :]).max() < 1e-3


@pytest.mark.parametrize("loading", [{}, {"bits": 4}])
def test_a_mixed_batch_has_the_bits_of_each_reply_alone(toy, named, loading):
    model, names = tokenloom.load(toy("llama"), adapters=named, **loading), ["b", None, "a", "c", "a"]
    mixed = model.generate_many([Request(IDS, adapter_name=name, **OPTIONS) for name in names])
    for name, reply in zip(names, mixed, strict=True):
        alone = tokenloom.load(toy("llama"), adapters=name and {name: named[name]}, threads=1, **loading)
        assert reply.tokens == alone.generate(IDS, adapter_name=name, **OPTIONS).tokens
    assert len({tuple(reply.token_ids) for reply in mixed}) == 4
    assert [reply.usage.cached_tokens for reply in mixed] == [0, 0, 0, 0, 16]
    assert (model.info.adapters, model.info.decode_bytes) == (("a", "b", "c"), alone.info.decode_bytes)


def test_a_named_adapter_adds_to_one_for_every_request(toy, named):
    one, other = (
        tokenloom.load(toy("llama"), adapter=named[x], adapters={"n": named[y]}, precision="exact")
        for x, y in ("ab", "ba")
    )
    first, second = (model.generate(IDS, adapter_name="n", **OPTIONS).tokens for model in (one, other))
    assert [each.logprob for each in first] == pytest.approx([each.logprob for each in second], abs=1e-4)
    assert one.generate(IDS, **OPTIONS).tokens != first


def test_a_server_uses_an_adapters_own_template_and_defaults(toy, named, tmp_path):
    write_adapter(toys.oracle(toy("llama")), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:")
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    flags = "--served-name", "base", "--adapter", f"own={tmp_path}", "--adapter", f"b={named['b']}"
    model, chat = tokenloom.load(toy("llama"), adapter=tmp_path), [{"role": "user", "content": "Hi"}]
    with serving(toy("llama"), *flags) as url:
        for choice in {"model": "own"}, {"model": "base", "adapter_name": "own"}:
            reply = send(url, "/v1/chat/completions", {"messages": chat, "seed": 1, "ignore_eos": True} | choice)[2]
            assert reply["choices"][0]["message"]["content"] == model.generate(chat, seed=1, ignore_eos=True).text
            assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (
                len(model.encode(chat)),
                3,
            )
            assert send(url, "/tokenize", {"messages": chat} | choice)[2]["tokens"] == model.encode(chat)
        own, base, other = (send(url, "/tokenize", {"messages": chat, "model": n})[2] for n in ("own", "base", "b"))
        assert model.encode(chat) == own["tokens"] != base["tokens"] == other["tokens"]
        body = {"prompt": IDS, "echo": True, "logprobs": 0, "max_tokens": 0, "model": "own"}
        scored = send(url, "/v1/completions", body)[2]["choices"][0]["logprobs"]["token_logprobs"][1:]
        assert scored == pytest.approx([each.logprob for each in model.score(IDS)], abs=1e-3)


def test_wrong_names_and_adapters_are_refused(toy, named, model):
    with pytest.raises(ArgumentError, match="loaded with none"):
        model.generate(IDS, adapter_name="a")
    for name in ("d", str(named["a"]), ["a"]):
        with pytest.raises(ArgumentError, match="adapter_name must be"):
            tokenloom.load(toy("llama"), adapters=named).generate(IDS, adapter_name=name)
    with pytest.raises(CheckpointError, match="is for another model"):
        tokenloom.load(toy("gpt2"), adapters=named)
    with pytest.raises(ArgumentError, match="takes no adapters"):
        tokenloom.load(toy("llama"), adapters=named, backend="transformers")
