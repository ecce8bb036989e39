"""Prompts to ids, and ids to text."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toys

import tokenloom
from tokenloom.text.codec import Codec
from tokenloom.text.detokenizer import Detokenizer
from tokenloom.text.reader import read_parts

HI = [{"role": "user", "content": "Hi"}]


def forced(model, prompt, ids, **options):
    """The pieces of a stream that is made to choose `ids`."""
    with model.stream(prompt, max_tokens=len(ids), speculate=False, **options) as stream:
        job, pieces = stream._job, []
        for id in ids:
            job.sampling = tokenloom.backends.Sampling(0, temperature=0.0, bias={id: 1e6})
            pieces.append(next(stream))
            if pieces[-1].completion:
                break
    return pieces


def test_a_character_is_shown_only_when_whole(smol):
    pieces = forced(smol, "Hi", [10813, 242, 228], logprobs=0)
    assert [piece.text for piece in pieces] == ["", "", "😊"]
    assert pieces[-1].completion.text == "😊"
    assert b"".join(piece.tokens[0].bytes for piece in pieces) == "😊".encode()


def test_spaces_before_punctuation_are_kept(smol, model):
    ids, text = [104, 6541, 329, 3297, 3247, 637, 100, 357, 9148], "x != y , isn 't it ?"
    assert forced(smol, "Hi", ids)[-1].completion.text == smol.decode(ids) == text
    assert model.decode(model.encode(text), skip_special_tokens=True) == text  # its config asks for tidying


def test_a_sentencepiece_space_is_kept_in_the_first_piece(model):
    bos, hello, world = model.encode("Hello world")
    assert [piece.text for piece in forced(model, "Hello", [world])] == [" world"]
    assert model.decode([hello, world]) == "Hello world"
    assert model.decode([bos, hello]) == "<s> Hello"


def test_byte_fallback_tokens_make_whole_characters(model):
    ids = model.encode("é")[2:]
    assert [piece.text for piece in forced(model, "Hello", ids)] == ["", "é"]
    assert forced(model, "Hello", ids[:1])[-1].completion.text == "\ufffd"


def test_special_tokens_are_skipped_unless_asked_for(model):
    assert forced(model, "Hello", [1])[-1].completion.text == ""
    assert forced(model, "Hello", [1], skip_special_tokens=False)[-1].completion.text == "<s>"
    assert forced(model, "Hello", [1, 5], stop="<s>")[-1].completion.stopped_by == "<s>"


def test_ids_past_the_tokenizer_have_no_text(model):
    assert forced(model, "Hello", [toys.VOCAB_SIZE - 1])[-1].completion.text == ""


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_token_bytes_add_up_to_a_continuation(toy, name):
    codec = Codec(read_parts(toy(name)))

    @given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁<"), max_size=30))
    def check(text):
        assert b"".join(codec.bytes[id] for id in codec.encode_continuation(text, codec.size)) == text.encode()

    check()


@given(text=st.text("ab é😊", max_size=20), stops=st.lists(st.text("ab é😊", min_size=1, max_size=3), max_size=3))
def test_nothing_past_a_stop_string_is_shown(text, stops):
    detokenizer, shown, stop = Detokenizer(stops), "", None
    for byte in text.encode():
        piece, stop = detokenizer.feed(bytes([byte]))
        shown += piece
        if stop:
            break
    end = next((end for end in range(len(text) + 1) if any(s in text[:end] for s in stops)), None)
    if end is None:
        assert (shown + detokenizer.flush(), stop) == (text, None)
    else:
        assert shown == text[: min(text.find(s) for s in stops if s in text[:end])]
        assert text.startswith(shown + stop)


def test_a_stop_string_that_ends_too_early_does_not_count():
    detokenizer = Detokenizer(["ab", "abc!"])
    assert detokenizer.feed(b"xab", may_stop=False) == ("x", None)
    assert detokenizer.feed(b"d") == ("abd", None)


def test_exactly_one_bos(smol, model):
    assert smol.encode("Hello") == [19556]
    assert (len(smol.encode(HI)), smol.encode(HI)[:3]) == (31, [1, 9690, 198])
    for ids in (model.encode(HI), model.encode(HI, add_special_tokens=True), model.encode("<s>Hi"), model.encode("Hi")):
        assert (ids[0], ids.count(1)) == (1, 1)
    assert 1 not in model.encode("Hi", add_special_tokens=False)


def test_content_as_a_list_of_text_parts(smol):
    assert smol.encode([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]) == smol.encode(HI)
    with pytest.raises(tokenloom.ArgumentError, match=r"part of message 0 must be .*audio and video are not read"):
        smol.encode([{"role": "user", "content": [{"type": "input_audio", "input_audio": "x"}]}])


def test_named_templates_object_tokens_and_tokens_listed_only_in_the_config(copy_of):
    folder = copy_of("gpt2")
    size = Codec(read_parts(folder)).size
    toys.edit_json(
        folder / "tokenizer_config.json",
        chat_template=[
            {"name": "tool_use", "template": "no"},
            {"name": "default", "template": "{{ eos_token }}{{ strftime_now('%Y') }}"},
        ],
        eos_token={"content": "<|end|>"},
        added_tokens_decoder={str(size): {"content": "<|end|>", "special": True}},
    )
    tokenizer = tokenloom.load_tokenizer(folder)
    assert tokenizer.encode(HI) == [size, *tokenizer.encode(time.strftime("%Y"))]


def test_a_stored_truncation_is_not_applied(copy_of):
    folder = copy_of("gpt2")
    toys.edit_json(folder / "tokenizer.json", truncation={"max_length": 2, "strategy": "LongestFirst", "stride": 0})
    assert len(tokenloom.load_tokenizer(folder).encode("#" * 50)) == 50
