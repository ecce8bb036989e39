"""Published encoders against sentence-transformers, and SmolVLM against transformers."""

import shlex

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import manual
from support.commands import run_command
from support.picture_toys import SMOLVLM, asking, drawn, written

import tokenloom

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
OTHERS = [
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
]
TEXTS = [
    "A loom holds the warp threads under tension, so that the weft can be woven across them. " * 40,
    "The shuttle carries the weft from one side of the cloth to the other.",
    "Le m\u00e9tier \u00e0 tisser est une machine.  "
    "\u7ec7\u5e03\u673a\u662f\u4e00\u79cd\u673a\u5668\u3002\t\ufb01 \u00bd \U0001f600\n",
    " Bread needs flour, water, salt and time. ",
    "",
]


def needs_full(request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")


@pytest.mark.parametrize("name", [MINILM, *OTHERS])
def test_vectors(request, name):
    if name != MINILM:
        needs_full(request)
    expected = SentenceTransformer(name).encode(TEXTS)
    np.testing.assert_allclose(
        tokenloom.load(name, precision="exact").embed(TEXTS, truncate=True), expected, atol=1e-4, rtol=0
    )
    rounded = tokenloom.load(name, bits=8).embed(TEXTS, truncate=True)
    assert min((rounded * expected).sum(1) / np.linalg.norm(rounded, axis=1) / np.linalg.norm(expected, axis=1)) > 0.999


def test_scores():
    query = "What carries the weft?"
    scores = tokenloom.load(RERANKER, precision="exact").rerank(query, TEXTS, truncate=True)
    np.testing.assert_allclose(
        scores[:-1], CrossEncoder(RERANKER).predict([(query, each) for each in TEXTS[:-1]]), atol=1e-3
    )
    assert scores.argmax() == 1


@pytest.mark.parametrize("language", ["sh", "python"])
def test_smolvlm_reads_a_word_as_the_manual_shows(request, language, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    written("WEAVER").save("sign.png")
    command, example = manual.run_by(__file__, "pictures.md")
    if language == "sh":
        needs_full(request)
        assert run_command(shlex.split(command)[1:]) == 0
    else:
        exec(example, {})
    assert "WEAVER" in capfd.readouterr().out.upper()


@pytest.mark.parametrize(
    "picture",
    [written("LOOM", 480, 240), drawn(70, 301), drawn(1500, 200, 2), drawn(40, 37, 3)],
    ids=lambda each: str(each.size),
)
def test_smolvlm_gives_transformers_greedy_text(request, picture):
    needs_full(request)
    chat, processor = asking(picture, "Describe this picture."), transformers.AutoProcessor.from_pretrained(SMOLVLM)
    reply = tokenloom.load(SMOLVLM, precision="exact").generate(chat, temperature=0, max_tokens=24)
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    expected = theirs.generate(**inputs, do_sample=False, max_new_tokens=24)[0, inputs.input_ids.shape[1] :]
    assert (reply.usage.prompt_tokens, reply.token_ids) == (inputs.input_ids.shape[1], expected.tolist())
