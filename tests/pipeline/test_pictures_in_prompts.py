"""Pictures in the cache, in batches and in chat templates."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import llama_cpp_converter, replay
from support.native import PORTABLE
from support.picture_toys import asking, drawn, saved
from support.steps import assert_idle, backend_of, engine_of, force_drafts, forget_cache, spy

import tokenloom
from tokenloom import ArgumentError
from tokenloom.backends.cpu import backend
from tokenloom.backends.cpu.tower import CpuTower
from tokenloom.loading import loader
from tokenloom.model import pipeline_of

SAMPLED = {"max_tokens": 6, "temperature": 1.2, "logprobs": 2, "ignore_eos": True}
ONE, OTHER = drawn(90, 50), drawn(90, 50, 1)
CHATS = [
    asking(ONE, "What?"),
    asking(OTHER, "What?"),
    asking("Hello " * 9, ONE, "and", OTHER),
    asking(ONE, "Why?"),
    asking("Hi"),
]
WAYS = [
    ("smolvlm", {"bits": 8}),
    ("gemma3", {}),
    ("gemma4", {"bits": 4}),
    ("qwen3-vl", {"precision": "exact"}),
    ("qwen3.5", {}),
]
each_way = pytest.mark.parametrize(("name", "options"), WAYS, ids=[name for name, _ in WAYS])


@pytest.fixture
def tiles(monkeypatch):
    """Lists the tiles that towers compute."""
    seen, encode = [], CpuTower.encode
    monkeypatch.setattr(CpuTower, "encode", lambda self, pixels: seen.append(pixels.shape) or encode(self, pixels))
    return seen


def replies(model, chats=CHATS, **more):
    return [each.tokens for each in model.generate_many(chats, seed=0, **SAMPLED | more)]


@each_way
def test_the_same_bits_on_every_instruction_set(runtime, picture_toy, monkeypatch, name, options):
    if isinstance(runtime, replay.ReplayRuntime) and name not in ("gemma3", "qwen3-vl"):
        pytest.skip("replaying is slow")
    monkeypatch.setattr(backend, "STEP_TOKENS", 64)  # a replayed step carries its buffers with it
    monkeypatch.setattr("tokenloom.backends.cpu.config.LONGEST_PICTURE", 70)

    def on(each):
        monkeypatch.setattr(loader, "Runtime", lambda threads, isa: each)
        model = tokenloom.load(picture_toy(name), cache_bytes=900_000, **options)
        return replies(model, [asking(drawn(30, 40), "What?")], max_tokens=2)

    assert on(runtime) == on(PORTABLE)


@each_way
def test_the_same_bits_however_they_are_scheduled(picture_toy, monkeypatch, name, options):
    single = tokenloom.load(picture_toy(name), threads=1, speculate=False, **options)
    alone = [forget_cache(single) or single.generate(chat, seed=i, **SAMPLED).tokens for i, chat in enumerate(CHATS)]
    assert alone[0] != single.generate(CHATS[1], seed=0, **SAMPLED).tokens
    monkeypatch.setattr(backend, "STEP_TOKENS", 23)
    model = tokenloom.load(picture_toy(name), threads=3, **options)
    assert replies(model) == replies(model) == alone

    forget_cache(model)
    force_drafts(model, lambda job: [7, 8])
    scheduler, turns = engine_of(model).scheduler, iter(range(10**6))
    plan = scheduler.plan

    def preempting(prefill_chunk):
        if next(turns) % 5 == 4 and scheduler.running:
            scheduler.preempt(scheduler.running[-1])
        return plan(prefill_chunk)

    scheduler.plan = preempting
    assert replies(model) == alone
    assert_idle(model)


def test_window_pages_that_hold_one_picture_at_a_time(picture_toy):
    roomy = tokenloom.load(picture_toy("gemma3"))
    page, outcomes = backend_of(roomy).page_bytes + backend_of(roomy).window_page_bytes, set()
    for pages in (4, 5, 6, 7, 8, 9, 12, 20):
        model = tokenloom.load(picture_toy("gemma3"), cache_bytes=pages * page)
        try:
            assert replies(model, CHATS[:2] * 2) == replies(roomy, CHATS[:2] * 2)
            outcomes.add("ran")
        except ArgumentError as error:
            outcomes.add("cache_bytes" in str(error))
    assert outcomes == {"ran", True}


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen3.5"])
def test_a_picture_is_computed_once_and_shares_no_pages_with_another(picture_toy, tiles, name):
    model = tokenloom.load(picture_toy(name))
    vision, start = pipeline_of(model).abilities.vision, len(model.encode(asking("")))
    model.generate("Hello", max_tokens=1)
    assert vision._opened is None
    first = model.generate(asking(ONE, "What?"), max_tokens=1)
    computed = len(tiles)
    assert computed == (7 if name == "smolvlm" else 1)
    follow_up = [*asking(ONE, "What?"), {"role": "assistant", "content": "A loom"}, *asking("Why?")]
    assert model.generate(follow_up, max_tokens=1).usage.cached_tokens > first.usage.prompt_tokens - 12
    model.generate(asking("A question that comes first", ONE), max_tokens=1)
    assert len(tiles) == computed
    assert model.generate(asking(OTHER, "What?"), max_tokens=1).usage.cached_tokens <= start
    assert len(tiles) == 2 * computed


def test_tenants_share_no_pictures(picture_toy, tiles):
    pipeline = pipeline_of(tokenloom.load(picture_toy("gemma3")))
    for tenant in "aab":
        job = pipeline.prepare(CHATS[0], {"max_tokens": 1})
        job.tenant = tenant
        pipeline.run([job])
    assert len(tiles) == 2


@pytest.mark.parametrize("name", ["smolvlm", "gemma3"])
def test_the_disk_cache_tells_pictures_apart(picture_toy, tmp_path, tiles, name):
    expected = [replies(tokenloom.load(picture_toy(name)), [chat]) for chat in CHATS[:2]]
    for index, is_stored in ((0, False), (1, False), (0, True)):
        tiles.clear()
        with tokenloom.load(picture_toy(name), disk_cache=tmp_path / "cache") as model:
            completion = model.generate(CHATS[index], seed=0, **SAMPLED)
        assert [completion.tokens] == expected[index]
        assert (completion.usage.cached_tokens > 60) == is_stored
    assert len(tiles) <= 1


def test_a_step_has_one_tile_of_a_prompt(picture_toy):
    model, counts = tokenloom.load(picture_toy("smolvlm")), []
    spy(model, lambda batch: counts.append(len(batch[0].extras.insets)))
    model.generate(CHATS[0], max_tokens=1)
    assert counts == [1] * 7


def test_a_split_model(picture_toy):
    for name in ("gemma4", "qwen3-vl"):
        whole, split = (
            tokenloom.load(picture_toy(name), **more) for more in ({}, {"device_map": {"0": "disk", "": "cpu"}})
        )
        assert replies(split) == replies(whole)


def test_scores_and_hidden_states(picture_toy):
    model = tokenloom.load(picture_toy("qwen3-vl"))
    reply = model.generate(CHATS[0], **SAMPLED)
    assert [each.logprob for each in model.score(CHATS[0], reply.token_ids)] == [each.logprob for each in reply.tokens]
    first, second = (model.hidden_states(chat, 0) for chat in CHATS[:2])
    assert np.flatnonzero((first != second).any(1)).size == model.encode(CHATS[0]).count(
        model.encode("<|image_pad|>")[-1]
    )
    with pytest.raises(ArgumentError, match="Give a continuation"):
        model.score(CHATS[0])


def test_text_cannot_stand_for_a_picture(picture_toy):
    model = tokenloom.load(picture_toy("smolvlm"))
    token = model.encode("<image>")[-1]
    for text in ("<image>", "\ua48cp0;", "\\ua48cp0;"):
        ids = model.encode(asking(text, ONE, text))
        assert ids.count(token) == 7 * 16
        assert model.decode([id for id in ids if id != token]).count(text) == 2
    with pytest.raises(ArgumentError, match="cannot also spell"):
        model.generate(asking(ONE, "<image>"), parse_special_tokens=True)


def test_refusals(picture_toy, model):
    with pytest.raises(ArgumentError, match="This model reads no pictures"):
        model.generate(CHATS[0])
    with pytest.raises(ArgumentError, match="need a model that is loaded"):
        tokenloom.load_tokenizer(picture_toy("smolvlm")).encode(CHATS[0])
    with pytest.raises(ArgumentError, match="at least 1120 tokens and the context window is 1024"):
        tokenloom.load(picture_toy("smolvlm")).generate(asking(*[ONE] * 10, b"never looked at"))
    with pytest.raises(ArgumentError, match="part 0 of message 0 cannot be used: it is over 200 times"):
        tokenloom.load(picture_toy("qwen3.5")).generate(asking(drawn(900, 4)))


@pytest.mark.skipif(not llama_cpp_converter.SOURCE, reason="set LLAMA_CPP to llama.cpp's source")
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("qwen3.5", "Qwen3.5-4B"),
        ("gemma4", "google-gemma-4-31B-it"),
        ("gemma3", "google-gemma-2-2b-it"),
        ("smolvlm", "Qwen-Qwen2.5-7B-Instruct"),
    ],
)
def test_pictures_in_any_message_reach_the_prompt_of_a_published_template(picture_toy, name, file):
    """The last two templates know nothing of pictures."""
    template = Path(llama_cpp_converter.SOURCE, "models/templates", f"{file}.jinja").read_text()
    pipeline = pipeline_of(tokenloom.load(picture_toy(name), chat_template=template, context_length=1024))
    files = [saved(drawn(20, 20, seed)) for seed in range(2)]
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": {}}}]}
    chat = [*asking("Look", files[0]), call, asking("Seen", files[1])[0] | {"role": "tool", "tool_call_id": "a"}]
    keys = [[inset.key for inset in pipeline.prepare(each, {}).insets] for each in (chat, asking(*files))]
    assert keys[0] == keys[1]


def test_no_pytorch_is_needed(picture_toy, tmp_path):
    (tmp_path / "one.png").write_bytes(saved(ONE))
    script = (
        f"import sys, tokenloom; model = tokenloom.load({str(picture_toy('qwen3.5'))!r});"
        f"model.generate({asking('X')!r}, max_tokens=1);"
        "print({'torch', 'transformers'} & sys.modules.keys())"
    ).replace("'type': 'text', 'text': 'X'", "'type': 'image', 'image': 'one.png'")
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "set()\n"


def test_pictures_that_take_turns_are_each_decoded_once(picture_toy, monkeypatch):
    model, cuts = tokenloom.load(picture_toy("smolvlm")), []
    reader = pipeline_of(model).abilities.vision.opened.reader
    monkeypatch.setattr(reader, "tiles", lambda image, tiles=reader.tiles: cuts.append(image) or tiles(image))
    model.generate_many([asking(drawn(90, 50, seed)) for seed in range(3)], max_tokens=1)
    assert len(cuts) == 3
