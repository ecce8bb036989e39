"""Embeddings, reranking and pictures through one server, with each API's own client."""

import anthropic
import numpy as np
import ollama
import openai
import pytest
from support.encoder_toys import TEXTS
from support.native import assert_same_bits
from support.picture_toys import as_base64, as_url, asking, drawn, saved
from support.server import metric, send, serving

import tokenloom

PICTURE, LONG = drawn(90, 50), "a " * 500


@pytest.fixture(scope="module")
def folders(encoder_toy, picture_toy, toy):
    named = {"vectors": "bert", "plain": "bert-every-mode", "scores": "bert-reranker"}
    return {name: encoder_toy(each) for name, each in named.items()} | {
        "sees": picture_toy("gemma3"),
        "text": toy("llama"),
    }


@pytest.fixture(scope="module")
def url(folders):
    with serving(*folders.values(), *(each for name in folders for each in ("--served-name", name))) as served:
        yield served


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_embeddings_have_the_librarys_bits(folders, url, client):
    model = tokenloom.load(folders["vectors"])
    for more in ({}, {"encoding_format": "float"}):  # the client asks for base64 unless it is told not to
        reply = client.embeddings.create(model="vectors", input=TEXTS, **more)
        assert_same_bits(np.float32([each.embedding for each in reply.data]), model.embed(TEXTS))
    tokens = sum(len(model.encode(text, add_special_tokens=True)) for text in TEXTS)
    assert (reply.usage.prompt_tokens, [each.index for each in reply.data]) == (tokens, [*range(len(TEXTS))])
    assert metric(url, "tokenloom_prompt_tokens_total") >= 2 * tokens
    more = {"dimensions": 8, "extra_body": {"input_type": "search_query", "truncate": True}}
    (short,) = client.embeddings.create(model="vectors", input=LONG, **more).data
    assert_same_bits(np.float32([short.embedding]), model.embed([LONG], "query", 8, truncate=True))


def test_ollamas_embeddings_are_cut_and_normalised(folders, url):
    client, own = ollama.Client(url), tokenloom.load(folders["plain"]).embed(["Hi", LONG], truncate=True)
    reply = client.embed("plain", ["Hi", LONG])
    np.testing.assert_allclose(reply.embeddings, own / np.linalg.norm(own, axis=1)[:, None], atol=1e-6)
    assert reply.prompt_eval_count > 398
    assert_same_bits(np.float32(client.embeddings("plain", LONG).embedding), own[1])
    assert client.embed("plain", "").embeddings == []
    with pytest.raises(ollama.ResponseError, match="502 tokens, and the model's limit is 398"):
        client.embed("plain", LONG, truncate=False)
    assert [client.show(name).capabilities[:2] for name in ("plain", "sees")] == [
        ["embedding"],
        ["completion", "vision"],
    ]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_reranking(folders, url, path):
    model = tokenloom.load(folders["scores"])
    scores, body = (
        model.rerank("Who?", TEXTS),
        {"model": "scores", "query": "Who?", "top_n": 3, "return_documents": True},
    )
    results = send(url, path, body | {"documents": [{"text": TEXTS[0]}, *TEXTS[1:]]})[2]["results"]
    expected = [(at, scores[at], TEXTS[at]) for at in np.argsort(-scores)[:3]]
    assert [
        (each["index"], np.float32(each["relevance_score"]), each["document"]["text"]) for each in results
    ] == expected
    (cut,) = send(url, path, body | {"documents": [LONG], "max_tokens_per_doc": 5})[2]["results"]
    assert np.float32(cut["relevance_score"]) == model.rerank("Who?", ["a " * 5])[0]


def test_every_api_gives_the_librarys_reply_about_a_picture(folders, url, client):
    expected = tokenloom.load(folders["sees"]).generate(asking(PICTURE, "What?"), temperature=0, max_tokens=8)
    length, shared, text = (
        expected.usage.prompt_tokens,
        {"model": "sees", "temperature": 0},
        {"type": "text", "text": "What?"},
    )

    parts = [{"type": "image_url", "image_url": {"url": as_url(PICTURE), "detail": "high"}}, text]
    chat = client.chat.completions.create(messages=[{"role": "user", "content": parts}], max_tokens=8, **shared)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (expected.text, length)
    assert (
        send(url, "/tokenize", {"model": "sees", "messages": [{"role": "user", "content": parts}]})[2]["count"]
        == length
    )

    parts = [{"type": "input_image", "image_url": as_url(PICTURE), "detail": "auto"}, text | {"type": "input_text"}]
    response = client.responses.create(input=[{"role": "user", "content": parts}], max_output_tokens=8, **shared)
    assert (response.output_text, response.usage.input_tokens) == (expected.text, length)
    later = client.responses.create(input="Why?", previous_response_id=response.id, max_output_tokens=1, **shared)
    assert later.usage.input_tokens_details.cached_tokens > 64

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": as_base64(PICTURE)}}
    claude, messages = anthropic.Anthropic(base_url=url, api_key="none"), [{"role": "user", "content": [block, text]}]
    message = claude.messages.create(model="sees", messages=messages, max_tokens=8, extra_body={"temperature": 0})
    assert message.content[0].text == expected.text
    assert claude.messages.count_tokens(model="sees", messages=messages).input_tokens == length
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]}
    assert claude.messages.count_tokens(model="sees", messages=[*messages, call, result]).input_tokens > length + 64

    llama, options = ollama.Client(url), {"temperature": 0, "num_predict": 8}
    said = llama.chat("sees", [{"role": "user", "content": "What?", "images": [saved(PICTURE)]}], options=options)
    generated = llama.generate("sees", "What?", images=[saved(PICTURE)], options=options)
    assert (said.message.content, generated.response, generated.context) == (expected.text, expected.text, None)


def test_a_phones_photo_fits_in_a_body(client):
    noise = drawn(8, 8).resize((1400, 1400))
    noise.frombytes(np.random.default_rng(0).bytes(1400 * 1400 * 3))
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": as_url(noise)}}]}]
    assert client.chat.completions.create(model="sees", messages=messages, max_tokens=1).usage.prompt_tokens > 64


def test_the_server_opens_no_path_and_fetches_no_url(url, tmp_path):
    (path := tmp_path / "private.png").write_bytes(saved(PICTURE))
    for place in (str(path), path.as_uri(), f"{url}/health"):
        bodies = {
            "/v1/chat/completions": {"type": "image_url", "image_url": {"url": place}},
            "/tokenize": {"type": "image_url", "image_url": place},
            "/v1/messages": {"type": "image", "source": {"type": "url", "url": place}},
        }
        for route, part in bodies.items():
            status, _, body = send(
                url, route, {"model": "sees", "max_tokens": 1, "messages": [{"role": "user", "content": [part]}]}
            )
            assert (status, "opens no path" in body["error"]["message"]) == (400, True)
        assert send(url, "/api/generate", {"model": "sees", "prompt": "Hi", "images": [place]})[0] == 400


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"model": "vectors", "input": []}, "input has 0 texts"),
        ("/v1/embeddings", {"model": "vectors", "input": ["a"] * 2049}, "from 1 to 2048"),
        ("/v1/embeddings", {"model": "vectors", "input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        (
            "/v1/embeddings",
            {"model": "vectors", "input": ["a", LONG]},
            "Text 1 has 502 tokens, and the model's limit is 398",
        ),
        ("/v1/embeddings", {"model": "vectors", "input": "a", "dimensions": 65}, "from 1 to 64"),
        ("/v1/embeddings", {"model": "vectors", "input": "a", "dimension": 8}, "Did you mean dimensions"),
        ("/v1/embeddings", {"model": "text", "input": "a"}, "generates text, and cannot embed"),
        ("/api/embed", {"model": "vectors", "input": ["a"] * 2049}, "from 1 to 2048"),
        ("/v1/rerank", {"model": "scores", "query": "a", "documents": []}, "documents has 0 texts"),
        ("/v1/rerank", {"model": "vectors", "query": "a", "documents": ["a"]}, "embeds texts, and cannot rerank"),
        ("/v1/completions", {"model": "vectors", "prompt": "a"}, "embeds texts, and cannot generate"),
        (
            "/v1/chat/completions",
            {"model": "scores", "messages": [{"role": "user", "content": "a"}]},
            "reranks documents",
        ),
        ("/api/generate", {"model": "text", "prompt": "a", "images": [as_base64(PICTURE)]}, "reads no pictures"),
        (
            "/api/generate",
            {"model": "sees", "prompt": "a", "images": [as_base64(PICTURE)[:400]]},
            "images[0] is damaged",
        ),
        ("/api/generate", {"model": "sees", "prompt": "a", "raw": True, "images": [as_base64(PICTURE)]}, "with raw"),
    ],
    ids=range(15),
)
def test_refusals(url, path, body, message):
    status, _, reply = send(url, path, body)
    assert status == 400
    assert message in str(reply["error"])
