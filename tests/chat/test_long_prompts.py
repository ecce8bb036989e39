"""Long text is tokenised in pieces, and no further than the window."""

import random
import shutil

import pytest
import tokenizers
from support import toys, vocabularies

import tokenloom
from tokenloom import ArgumentError
from tokenloom.text import long_text
from tokenloom.tokenizer import codec_of

WORDS = [*" ".join(vocabularies.TEXT).split(), "</s>", "\n\n", "  ", "中文", "1234567", "e\u0301"]


@pytest.mark.parametrize("sentencepiece_style", [False, True])
def test_pieces_give_the_ids_of_the_whole(tmp_path, monkeypatch, sentencepiece_style):
    toys.write_tokenizer(tmp_path, sentencepiece_style=sentencepiece_style)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    theirs.add_tokens([tokenizers.AddedToken("the lazy", normalized=False)])  # which spans the end of a word
    theirs.save(str(tmp_path / "tokenizer.json"))
    text = " ".join(random.Random(0).choices([*WORDS, *["the lazy"] * 40], k=8000))
    ours = tokenloom.load_tokenizer(tmp_path)
    unparsed = ours.encode(text, parse_special_tokens=False)
    monkeypatch.setattr(long_text, "PIECE", 300)
    assert ours.encode(text) == theirs.encode(text).ids
    assert ours.encode(text, parse_special_tokens=False) == unparsed


@pytest.fixture(scope="module")
def wide(toy, tmp_path_factory):
    folder = shutil.copytree(toy("llama"), tmp_path_factory.mktemp("wide") / "llama")
    toys.edit_json(folder / "config.json", max_position_embeddings=131072)
    with tokenloom.load(folder, context_length=131072, threads=1) as model:
        yield model


@pytest.mark.parametrize("unit", ["many words ", "中文", "</s>"])
@pytest.mark.parametrize("form", ["string", "message", "answer", "continuation"])
def test_a_huge_prompt_is_read_no_further_than_the_window(wide, monkeypatch, unit, form):
    codec, text, read = codec_of(wide), unit * (4_000_000 // len(unit)), []
    tokenize = codec._tokenize
    monkeypatch.setattr(codec, "_tokenize", lambda *args: read.append(args[-1] - args[-2]) or tokenize(*args))
    calls = {
        "string": lambda: wide.generate(text),
        "message": lambda: wide.generate([{"role": "user", "content": text}]),
        "answer": lambda: wide.generate([{"role": "assistant", "content": text}]),
        "continuation": lambda: wide.score("Hi", text),
    }
    with pytest.raises(ArgumentError, match=r"The prompt has at least \d+ tokens and the context window is 131072"):
        calls[form]()
    assert max(read) < 70_000
    assert sum(read) < 700_000


def test_text_too_long_to_tokenise_has_the_code_of_any_long_prompt(model):
    with pytest.raises(ArgumentError, match="characters, far more than") as caught:
        model.generate("a" * 257 * model.info.context_length)
    assert caught.value.code == "context_length_exceeded"


def test_a_huge_chat_is_rendered_no_further_than_the_window(toy):
    counts = "{% for m in messages %}{{ m.content }}</s>{% endfor %}{{ raise_exception('Far') if messages[3000] }}"
    with (
        tokenloom.load(toy("llama"), chat_template=counts) as model,
        pytest.raises(ArgumentError, match="The prompt has at least"),
    ):
        model.generate([{"role": "user", "content": "Hi"}] * 20_000)
