"""`embed` and `rerank`: their arguments, limits and refusals, and the same bits however texts are run."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import hub, replay
from support.encoder_toys import TEXTS
from support.native import PORTABLE, assert_same_bits
from support.steps import assert_idle, spy, touched_pages

import tokenloom
from tokenloom import ArgumentError
from tokenloom.backends.cpu import backend
from tokenloom.loading import loader

WAYS = [
    ("bert-every-mode", {"bits": 8}),
    ("mpnet", {}),
    ("modernbert", {"precision": "exact"}),
    ("embeddinggemma", {"bits": 4}),
    ("qwen3-embedding", {"bits": 8}),
    ("qwen3-mean", {}),
    ("bert-reranker", {"bits": 8}),
]
each_way = pytest.mark.parametrize(("name", "options"), WAYS, ids=[name for name, _ in WAYS])


def results(model, name, texts):
    return model.rerank("Who wove?", texts, True) if "reranker" in name else model.embed(texts, "query", truncate=True)


@pytest.fixture
def bert(encoder_toy):
    return tokenloom.load(encoder_toy("bert"))


@each_way
def test_the_same_bits_on_every_instruction_set(runtime, encoder_toy, monkeypatch, name, options):
    monkeypatch.setattr(backend, "STEP_TOKENS", 64)  # a replayed step carries its buffers with it
    length = 40 if isinstance(runtime, replay.ReplayRuntime) else 300

    def on(each):
        monkeypatch.setattr(loader, "Runtime", lambda threads, isa: each)
        model = tokenloom.load(encoder_toy(name), context_length=length, cache_bytes=400_000, **options)
        return results(model, name, [*TEXTS[:3], TEXTS[3] * 3])

    assert_same_bits(on(runtime), on(PORTABLE))


@each_way
def test_the_same_bits_in_any_batch(encoder_toy, monkeypatch, name, options):
    texts, single = (
        [each * times for each in TEXTS for times in (1, 4)],
        tokenloom.load(encoder_toy(name), threads=1, **options),
    )
    alone = np.concatenate([results(single, name, [text]) for text in texts])
    for threads, step_tokens in ((2, 512), (3, 37)):
        monkeypatch.setattr(backend, "STEP_TOKENS", step_tokens)
        model = tokenloom.load(encoder_toy(name), threads=threads, **options)
        assert_same_bits(results(model, name, texts[::-1])[::-1], alone)
        with ThreadPoolExecutor(4) as pool:
            parts = list(pool.map(lambda at, model=model: results(model, name, texts[at : at + 3]), range(0, 12, 3)))
        assert_same_bits(np.concatenate(parts), alone)
        assert_idle(model)


def test_texts_are_packed_without_padding_and_leave_nothing_behind(bert):
    steps = spy(bert)
    bert.embed([TEXTS[0]] * 2000)
    tokens = len(bert.encode(TEXTS[0], add_special_tokens=True))
    assert {work for step in steps for work in step} == {(0, tokens)}
    assert max(map(len, steps)) == -(-512 // tokens)
    assert touched_pages(bert) <= 512 // tokens + 1


def test_a_text_past_the_limit(bert):
    length = len(bert.encode("a " * 500, add_special_tokens=True))
    with pytest.raises(ArgumentError, match=f"Text 1 has {length} tokens, and the model's limit is 398.*truncate"):
        bert.embed(["Hi", "a " * 500])
    assert_same_bits(bert.embed(["a " * 500], truncate=True), bert.embed(["a " * 396]))
    # Only the start of a huge text is tokenised, however much of it makes no tokens.
    huge = " " * 100_000 + "a " * 10_000_000
    tracemalloc.start()
    assert_same_bits(bert.embed([huge], truncate=True), bert.embed(["a " * 396]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(huge)
    with pytest.raises(ArgumentError, match="has at least"):
        bert.embed([huge])


def test_a_pair_past_the_limit(encoder_toy):
    with pytest.raises(ArgumentError, match="Document 0 and the query have 404 tokens, and the model's limit is 398"):
        tokenloom.load(encoder_toy("bert-reranker")).rerank("a", ["a " * 400])


def test_a_text_cannot_spell_a_special_token(bert):
    assert_same_bits(bert.embed(["a [SEP] [CLS]"]), bert.embed(["a [ sep ] [ cls ]"]))


def test_dimensions_and_progress(bert):
    whole, seen = bert.embed(TEXTS), []
    short = bert.embed(iter(TEXTS * 30), dimensions=10, progress=lambda *report: seen.append(report))[:6]
    np.testing.assert_allclose(short, whole[:, :10] / np.linalg.norm(whole[:, :10], axis=1)[:, None], atol=1e-6)
    assert (seen[0], seen[-1]) == (("Embedding", 0, 180), ("Embedding", 180, 180))
    assert len(seen) > 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.embed([]), "texts is empty"),
        (lambda model: model.embed("Hi"), "texts must be a list of strings"),
        (lambda model: model.embed(["Hi", None]), "Text 1 must be a string"),
        (lambda model: model.embed(["\ud800"]), "Text 0 is not valid Unicode"),
        (lambda model: model.embed(["Hi"], kind="queries"), "kind must be 'query' or 'document'"),
        (lambda model: model.embed(["Hi"], dimensions=65), "dimensions must be an integer from 1 to 64"),
        (lambda model: model.embed(["Hi"], truncate="no"), "truncate must be True or False"),
        (lambda model: model.rerank("Hi", ["Hi"]), "embeds texts, and cannot rerank"),
        (lambda model: model.generate("Hi"), "embeds texts, and cannot generate"),
        (lambda model: model.stream([{"role": "user", "content": "Hi"}]), "embeds texts, and cannot generate"),
        (lambda model: model.score("Hi"), "embeds texts, and cannot generate"),
        (lambda model: model.logits([5]), "embeds texts, and cannot generate"),
        (lambda model: tokenloom.perplexity(model, "Hello world " * 20), "embeds texts, and cannot generate"),
    ],
)
def test_refusals(bert, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(bert)


def test_a_model_that_generates_does_not_embed(model):
    with pytest.raises(ArgumentError, match="generates text, and cannot embed"):
        model.embed(["Hi"])


def test_the_modules_come_from_the_hub_and_then_load_offline(encoder_toy, tmp_path):
    expected = tokenloom.load(encoder_toy("embeddinggemma")).embed(["Hi"]).tolist()
    with hub.stand_in(encoder_toy("embeddinggemma"), tmp_path) as server:
        for more in ({}, {"HF_HUB_OFFLINE": "1"}):
            result = server.run("print(tokenloom.load('owner/toy').embed(['Hi']).tolist())", **more)
            assert result.stdout == f"{expected}\n", result.stderr


@pytest.mark.parametrize("name", ["bert", "qwen3-embedding", "bert-reranker"])
def test_a_small_cache_never_cuts_a_text(encoder_toy, name):
    model = tokenloom.load(encoder_toy(name), cache_bytes=100_000)
    assert model.info.usable_context_length < model.info.context_length
    with pytest.raises(ArgumentError, match=r"398 tokens, and the cache holds .* Raise cache_bytes"):
        results(model, name, ["a " * 500])


def test_a_long_text_with_few_tokens_is_read_only_so_far(bert):
    text = "Hello world" + " " * 10**7 + "again"
    with pytest.raises(ArgumentError, match="over 256 characters a token"):
        bert.embed([text])
    assert_same_bits(bert.embed([text], truncate=True), bert.embed(["Hello world"]))
