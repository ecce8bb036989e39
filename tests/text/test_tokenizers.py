"""Each kind of tokenizer file against the library that owns it, and what happens when one is damaged."""

import contextlib
import copy
import functools
import json
import shutil
import warnings

import pytest
import safetensors
import sentencepiece
import tiktoken
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toys, vocabularies

import tokenloom
from tokenloom import CheckpointError, load_tokenizer
from tokenloom.chat.format import chat_format
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import read_gguf_file
from tokenloom.pipeline.prompts import PromptEncoder
from tokenloom.text.codec import Codec
from tokenloom.text.gguf import parts_from_gguf
from tokenloom.text.pretokenizers import PRETOKENIZERS
from tokenloom.text.reader import read_parts
from tokenloom.tokenizer import Tokenizer, codec_of

HI = [{"role": "user", "content": "Hi"}]
WORDS = sorted({word for line in vocabularies.TEXT for word in line.split()})
ODDITIES = [
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "'S",
    "'ll",
    "1234567",
    "é",
    "e\u0301",
    "😊",
    "中文",
    "aaaaa",
    "...",
]
TEXTS = st.lists(
    st.sampled_from(WORDS) | st.sampled_from(ODDITIES) | st.characters(codec="utf-8", max_codepoint=0x4FF), max_size=25
).map("".join)
LLAMA3_SPLIT = "|".join(
    [
        "(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        *(
            r"[^\r\n\p{L}\p{N}]?\p{L}+",
            r"\p{N}{1,3}",
            r" ?[^\s\p{L}\p{N}]+[\r\n]*",
            r"\s*[\r\n]+",
            r"\s+(?!\S)",
            r"\s+",
        ),
    ]
)


loaded = functools.cache(load_tokenizer)  # for the folders in `files`, which never change


def examples(request, most):
    return settings(max_examples=most if request.config.getoption("full") else most // 2)


def write_json(path, **values):
    path.write_text(json.dumps(values))


def plain(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder for each kind of tokenizer. Do not change them."""
    root = tmp_path_factory.mktemp("tokenizers")
    for name in ("bytes", "pieces", "sentencepiece", "unigram", "tiktoken", "merges", "gguf-bytes", "gguf-pieces"):
        (root / name).mkdir()
    toys.write_tokenizer(root / "bytes", sentencepiece_style=False)
    toys.write_tokenizer(root / "pieces", sentencepiece_style=True)
    vocabularies.write_sentencepiece(root / "sentencepiece/tokenizer.model", 600)
    vocabularies.write_sentencepiece(
        root / "unigram/tokenizer.model", 100, model_type="unigram", byte_fallback=False, normalization_rule_name="nfkc"
    )
    vocabularies.write_tiktoken(root / "tiktoken/tokenizer.model", 800)
    tokenizers.Tokenizer.from_file(str(root / "bytes/tokenizer.json")).model.save(str(root / "merges"))
    write_json(root / "merges/tokenizer_config.json", bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    write = vocabularies.write_gguf_vocabulary
    write(root / "gguf-bytes/v.gguf", vocabularies.add_gguf_tokenizer, root / "bytes")
    write(root / "gguf-pieces/v.gguf", vocabularies.add_gguf_sentencepiece, root / "sentencepiece/tokenizer.model")
    return root


@pytest.fixture
def editable(files, tmp_path):
    return lambda name: shutil.copytree(files / name, tmp_path / name)


@pytest.fixture
def from_metadata(files):
    """A tokenizer from one of the GGUF files, with other values for some of its `tokenizer.ggml` keys."""

    def rebuild(name, **changes):
        stored = read_gguf_file(files / name / "v.gguf").metadata
        changed = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        codec = Codec(parts_from_gguf(Config(stored.path, stored.values | changed)))
        return Tokenizer(PromptEncoder(codec, codec.size))

    return rebuild


@pytest.mark.parametrize("name", ["bytes", "pieces"])
@given(text=TEXTS)
def test_tokenizer_json_agrees_with_tokenizers(files, name, text):
    ours, theirs = loaded(files / name), tokenizers.Tokenizer.from_file(str(files / name / "tokenizer.json"))
    assert ours.encode(text) == theirs.encode(text).ids
    assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("name", ["merges", "gguf-bytes"])
@given(before=TEXTS, token=st.sampled_from(["", "</s>", "<s><s>", "</s", "<<unk>"]), after=TEXTS)
def test_merges_agree_with_tokenizers(files, name, before, token, after):
    ours, theirs = loaded(files / name), tokenizers.Tokenizer.from_file(str(files / "bytes/tokenizer.json"))
    text = before + token + after
    assert ours.encode(text) == theirs.encode(text).ids
    assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("name", ["sentencepiece", "unigram", "gguf-pieces"])
@given(text=TEXTS)
def test_pieces_agree_with_sentencepiece(files, name, text):
    model = files / ("unigram" if name == "unigram" else "sentencepiece") / "tokenizer.model"
    ours, theirs = loaded(files / name), sentencepiece.SentencePieceProcessor(model_file=str(model))
    ids = theirs.encode(text, add_bos=True)
    assert ours.encode(text) == ids
    if theirs.unk_id() not in ids:
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids)


def test_llama_3s_file_agrees_with_tiktoken(tmp_path):
    ranks = vocabularies.write_tiktoken(tmp_path / "tokenizer.model", 800)
    first = len(ranks)
    specials = {"<|begin_of_text|>": first, "<|start_header_id|>": first + 6, "<|eot_id|>": first + 9}
    theirs = tiktoken.Encoding("toy", pat_str=LLAMA3_SPLIT, mergeable_ranks=ranks, special_tokens=specials)
    ours = load_tokenizer(tmp_path)
    assert (codec_of(ours).size, codec_of(ours).end_ids) == (800, {first + 1, first + 8, first + 9})

    @given(before=TEXTS, token=st.sampled_from(["", "<|start_header_id|>", "<|eot_id|>"]), after=TEXTS)
    def check(before, token, after):
        text = before + token + after
        assert ours.encode(text) == [first, *theirs.encode(text, allowed_special="all")]
        assert ours.decode(plain(ours, text)) == text

    check()


def test_gpt2s_vocab_and_merges_agree_with_its_tokenizer_json(gpt2_folder, tmp_path):
    theirs = tokenizers.Tokenizer.from_file(str(gpt2_folder / "tokenizer.json"))
    theirs.model.save(str(tmp_path))
    text = "\n".join(vocabularies.TEXT + ODDITIES) + "<|endoftext|>" + "=" * 50_001 + "ab" * 9_999
    assert load_tokenizer(tmp_path).encode(text) == theirs.encode(text).ids


@pytest.fixture(scope="module")
def smol_from_gguf(smol_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("smol") / "v.gguf"
    return load_tokenizer(vocabularies.write_gguf_vocabulary(path, vocabularies.add_gguf_tokenizer, smol_folder))


def test_smol_rebuilt_from_gguf(smol_from_gguf, smol_folder):
    original = load_tokenizer(smol_folder)
    assert smol_from_gguf.encode("x  1") == [104, 256, 33]
    assert smol_from_gguf.encode(HI) == original.encode(HI)

    @given(text=TEXTS)
    def check(text):
        ids = original.encode(text)
        assert smol_from_gguf.encode(text) == ids
        assert smol_from_gguf.decode(ids) == original.decode(ids)

    check()


def test_smol_rebuilt_from_gguf_on_wikitext(smol_from_gguf, smol_folder, shared):
    text = (shared / "data/wikitext-2-raw.test.txt").read_text(encoding="utf-8")
    ids = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json")).encode(text).ids
    assert len(ids) > 280_000
    assert smol_from_gguf.encode(text) == ids
    assert smol_from_gguf.decode(ids) == text


def test_llama_cpps_vocabularies_give_the_stored_ids(shared):
    paths = sorted((shared / "data/vocabularies").glob("*.gguf"))
    assert paths
    for path in paths:
        texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        stored = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
        tokenizer = load_tokenizer(path)
        assert [plain(tokenizer, text) for text in texts] == stored, path.name


def test_the_reference_checkpoints_give_the_stored_ids(shared):
    root = shared / "checkpoints"
    cases = json.loads((root / "cases.json").read_text())
    assert cases
    for case in cases:
        with safetensors.safe_open(root / case["expected"], "np") as file:
            text, ids = file.metadata()["text"], file.get_tensor("input_ids").tolist()
        tokenizer = load_tokenizer(root / case["model"])
        assert tokenizer.encode(text) == ids, case["name"]
        assert tokenizer.decode(ids, skip_special_tokens=True) == text, case["name"]


def test_an_unknown_or_missing_pre_tokenizer_is_refused(from_metadata):
    with pytest.raises(CheckpointError, match=r"tokenizer\.ggml\.pre is 'novel'.*smollm"):
        from_metadata("gguf-bytes", pre="novel")
    with pytest.raises(CheckpointError, match="does not name its pre-tokenizer"):
        from_metadata("gguf-bytes", pre=None)


def test_no_pre_tokenizer_loses_text(from_metadata):
    text = "".join(vocabularies.TEXT + ODDITIES)
    for name in PRETOKENIZERS:
        tokenizer = from_metadata("gguf-bytes", pre=name)
        assert tokenizer.decode(plain(tokenizer, text)) == text, name


def test_gguf_flags_and_end_tokens(files, from_metadata):
    usual = load_tokenizer(files / "gguf-pieces")
    hello = plain(usual, "Hello")
    assert from_metadata("gguf-pieces", add_bos_token=False, add_eos_token=True).encode("Hello") == hello
    assert from_metadata("gguf-pieces", add_eos_token=True).encode("Hello", add_special_tokens=True) == [1, *hello, 2]
    assert plain(from_metadata("gguf-pieces", add_space_prefix=False), " Hello") == hello
    tokens = [*map(codec_of(usual).id_to_token, range(599)), "<|im_end|>"]
    assert codec_of(from_metadata("gguf-pieces", tokens=tokens, eot_token_id=7)).end_ids == {2, 7, 599}
    for kind in (1, 4):  # Gemma's "</s>" is an HTML tag, whether its file calls that normal or user-defined
        kinds = [2, 3, kind, *[6] * 256, *[1] * 341]
        assert codec_of(from_metadata("gguf-pieces", token_type=kinds, eos_token_id=1)).end_ids == {1}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gguf-bytes", {"model": "rwkv"}, "model is 'rwkv'"),
        ("gguf-bytes", {"tokens": []}, "tokens is"),
        ("gguf-bytes", {"tokens": ["a", "a"]}, "'a' twice"),
        ("gguf-bytes", {"token_type": [1]}, "token_type is"),
        ("gguf-bytes", {"merges": None}, "merges is missing"),
        ("gguf-bytes", {"merges": ["q q"]}, "merge 'q q'"),
        ("gguf-bytes", {"add_bos_token": True, "bos_token_id": 10**6}, "bos_token_id is 1000000"),
        ("gguf-pieces", {"scores": [float("nan")] * 600}, "finite"),
    ],
)
def test_bad_gguf_metadata_is_named(from_metadata, name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        from_metadata(name, **changes)


CLASSES = {"bytes": "GPT2Tokenizer", "merges": "GPT2Tokenizer", "pieces": "LlamaTokenizer"}


def both(folder, **config):
    """Ours and transformers' tokenizer, with this config."""
    kind = CLASSES.get(folder.name, "LlamaTokenizer")
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    write_json(folder / "tokenizer_config.json", tokenizer_class=kind, **named | config)
    return load_tokenizer(folder), getattr(transformers, kind).from_pretrained(folder)


@pytest.mark.parametrize("name", ["bytes", "pieces", "merges", "sentencepiece"])
def test_tokens_that_are_only_named_are_added(editable, name):
    ours, theirs = both(
        editable(name), additional_special_tokens=["<|b|>", "<|a|>", "x"], pad_token="[PAD]", mask_token="[MASK]"
    )
    text = "[MASK]<|a|>[PAD]x<|b|>"
    assert plain(ours, text) == plain(theirs, text)
    assert len(plain(ours, text)) == 5
    assert ours.decode(plain(ours, text)) == text
    assert ours.decode(plain(ours, text), skip_special_tokens=True) == ""


@pytest.mark.parametrize("name", ["bytes", "merges"])
def test_added_tokens_and_their_flags(editable, name):
    folder = editable(name)
    size = Codec(read_parts(folder)).size
    entries = [{"content": "<l>", "lstrip": True}, {"content": "<r>", "rstrip": True}, {"content": "<r>>"}]
    entries += [{"content": "zz", "single_word": True}, {"content": "]^-\\"}]
    ours, theirs = both(folder, added_tokens_decoder=dict(enumerate(entries, size)))
    text = "a <l> b <r> c <r>> d zz azz zza ]^-\\ zz"
    assert plain(ours, text) == plain(theirs, text)
    write_json(folder / "added_tokens.json", **{"<old>": size})
    ours, theirs = both(folder)
    assert plain(ours, "<old>") == plain(theirs, "<old>") == [size]


@pytest.mark.parametrize("name", ["bytes", "merges", "pieces", "sentencepiece"])
@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("add", [False, True])
def test_stated_spacing_is_as_in_transformers(editable, name, add, legacy):
    ours, theirs = both(editable(name), add_prefix_space=add, legacy=legacy)
    for text in ("Hello world", "Hello</s>world<s>the fox"):
        assert plain(ours, text) == plain(theirs, text)
        assert ours.decode(plain(ours, text)) == theirs.decode(plain(theirs, text))


@pytest.mark.parametrize("name", ["pieces", "sentencepiece"])
def test_unstated_spacing_is_the_files_own(editable, name):
    ours, _ = both(editable(name))
    assert plain(ours, "Hello</s>world") == [*plain(ours, "Hello"), 2, *plain(ours, "world")]
    assert plain(ours, " Hello") != plain(ours, "Hello")


@pytest.mark.parametrize("name", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("more", [{}, {"added_tokens_decoder": {}}])
def test_both_files_name_end_tokens(editable, name, more):
    folder = editable(name)
    write_json(folder / "special_tokens_map.json", eos_token={"content": "<s>"})
    ours, theirs = both(folder, chat_template="{{ eos_token }}", **more)
    assert codec_of(ours).end_ids == {1, 2}
    assert ours.decode(ours.encode(HI)) == theirs.eos_token


def test_unnamed_tokens_come_from_the_models_config(gpt2_folder, editable):
    template = "{{ bos_token }}|{{ eos_token }}"
    assert (
        chat_format(Codec(read_parts(gpt2_folder), template)).template.render(HI, {}) == "<|endoftext|>|<|endoftext|>"
    )
    folder = editable("bytes")
    for config, ids, text in [
        ({}, (1, [2, 0]), "<s>|</s>"),
        ({"bos_token": None}, (1, 2), "|</s>"),
        ({}, (70, -1), "|"),
    ]:
        write_json(folder / "tokenizer_config.json", **config)
        write_json(folder / "config.json", bos_token_id=ids[0], eos_token_id=ids[1])
        assert chat_format(Codec(read_parts(folder), template)).template.render(HI, {}) == text


def test_empty_names_give_way_to_the_models_own(editable):
    folder = editable("sentencepiece")
    write_json(folder / "tokenizer_config.json", bos_token="", eos_token="", unk_token="")
    assert (load_tokenizer(folder).encode(""), Codec(read_parts(folder)).end_ids) == ([1], {2})


def test_ids_may_have_gaps(editable):
    path = editable("bytes") / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    model["vocab"] = {token: id + 5 * (id > 9) for token, id in model["vocab"].items()}
    toys.edit_json(path, model=model)
    ours, ids = load_tokenizer(path.parent), sorted(model["vocab"].values())
    assert ours.decode(ids) == tokenizers.Tokenizer.from_file(str(path)).decode(ids, skip_special_tokens=False)


def test_stored_dropout_is_not_applied(files, editable):
    path = editable("bytes") / "tokenizer.json"
    toys.edit_json(path, model=json.loads(path.read_text())["model"] | {"dropout": 1.0})
    assert load_tokenizer(path.parent).encode("Hello world") == load_tokenizer(files / "bytes").encode("Hello world")


@pytest.mark.parametrize("name", ["bytes", "merges", "tiktoken"])
def test_a_bom_crlf_and_blank_lines_change_nothing(files, editable, name):
    folder = editable(name)
    for path in folder.iterdir():
        path.write_text("\n" + path.read_text("utf-8").replace("\n", "\n\n"), "utf-8-sig", newline="\r\n")
    text = " ".join(vocabularies.TEXT)
    assert load_tokenizer(folder).encode(text) == load_tokenizer(files / name).encode(text)


@pytest.mark.parametrize("name", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("tokenizer_config.json", {"eos_token": "\ud800"}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"5": {"content": "\ud800"}}}),
        ("special_tokens_map.json", {"additional_special_tokens": ["a\udfff"]}),
        ("added_tokens.json", {"\ud800": 5}),
    ],
)
def test_a_lone_surrogate_in_a_token_is_refused(editable, name, file, values):
    folder = editable(name)
    write_json(folder / file, **values)
    with pytest.raises(CheckpointError, match=f"{file}.*lone surrogate"):
        load_tokenizer(folder)


@pytest.mark.parametrize(
    "file",
    [
        "bytes/tokenizer.json",
        "sentencepiece/tokenizer.model",
        "merges/vocab.json",
        "merges/merges.txt",
        "gguf-bytes/v.gguf",
    ],
)
def test_a_file_that_is_cut_off_is_refused(editable, file):
    kind, name = file.split("/")
    path = editable(kind) / name
    whole = path.read_bytes()
    for size in range(0, len(whole) * 9 // 10, len(whole) // 41):
        path.write_bytes(whole[:size])
        with pytest.raises(CheckpointError, match=name):
            load_tokenizer(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines[:100], "no token for the byte 100"),
        (lambda lines: lines[:300] + lines[301:], "line 301 has the rank 301"),
        (lambda lines: [*lines[:300], b"AA== 300"], "twice"),
        (lambda lines: [*lines[:300], b"AA"], "line 301 is"),
    ],
)
def test_a_bad_tiktoken_line_is_named(editable, change, message):
    path = editable("tiktoken") / "tokenizer.model"
    path.write_bytes(b"\n".join(change(path.read_bytes().splitlines())))
    with pytest.raises(CheckpointError, match=message):
        load_tokenizer(path.parent)


def use(load):
    """Everything that a model asks of a tokenizer. It may be refused, but in no other way."""
    with contextlib.suppress(tokenloom.TokenloomError), warnings.catch_warnings(action="ignore"):
        tokenizer = load()
        ids = list(range(min(codec_of(tokenizer).size, 900)))
        tokenizer.decode(ids)
        for id in ids:
            codec_of(tokenizer).bytes[id]
        tokenizer.decode(tokenizer.encode("<s>Hello  wörld 😊 123\n</s>"))
        codec_of(tokenizer).encode_continuation(" fox", len(ids))
        tokenizer.encode(HI)


@pytest.mark.parametrize(
    "name", ["pieces", "sentencepiece", "unigram", "tiktoken", "merges", "gguf-bytes", "gguf-pieces"]
)
def test_damaged_bytes_raise_only_our_errors(request, editable, name):
    folder = editable(name)
    originals = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    edit = st.tuples(
        st.sampled_from([0, 1, 1, 1, 8, 500]), st.binary(max_size=2) | st.sampled_from([b"\xff" * 8, b"9"])
    )

    @examples(request, 100)
    @given(path=st.sampled_from(list(originals)), edits=st.lists(edit, min_size=1, max_size=3), seed=st.randoms())
    def check(path, edits, seed):
        data = bytearray(originals[path])
        for length, new in edits:
            at = seed.randrange(len(data) + 1)
            data[at : at + length] = new
        path.write_bytes(data)
        try:
            use(lambda: load_tokenizer(folder))
        finally:
            path.write_bytes(originals[path])

    check()


WRONG = [
    None,
    True,
    -1,
    0,
    7,
    2**22 - 1,
    2**32 - 1,
    2**70,
    1e39,
    "",
    " ",
    "é",
    "\0",
    "\ud800",
    "<s>",
    [],
    {},
    [[]],
    [1],
]


def spoil(value, random):
    """A copy with one wrong value, somewhere inside."""
    if not value or not isinstance(value, dict | list) or random.random() < 0.15:
        return random.choice(WRONG)
    value, key = copy.copy(value), random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = spoil(value[key], random)
    return value


@pytest.mark.parametrize("name", ["bytes", "pieces", "sentencepiece", "merges"])
def test_wrong_values_in_json_raise_only_our_errors(request, editable, name):
    folder = editable(name)
    token = {"content": "<new>", "special": True, "lstrip": False}
    named = {"bos_token": "<s>", "eos_token": token, "pad_token": "<pad>", "additional_special_tokens": ["<a>"]}
    flags = {"add_bos_token": True, "add_eos_token": False, "add_prefix_space": True, "legacy": False}
    write_json(folder / "special_tokens_map.json", **named)
    write_json(folder / "added_tokens.json", **{"<new>": 700})
    write_json(
        folder / "tokenizer_config.json",
        **named | flags,
        tokenizer_class=CLASSES.get(name),
        added_tokens_decoder={700: token},
        chat_template=[{"name": "default", "template": toys.TEMPLATE}],
    )
    originals = {path: path.read_text("utf-8") for path in sorted(folder.glob("*.json"))}

    @examples(request, 100)
    @given(path=st.sampled_from(list(originals)), random=st.randoms(use_true_random=True))
    def check(path, random):
        path.write_text(json.dumps(spoil(json.loads(originals[path]), random)))
        try:
            use(lambda: load_tokenizer(folder))
        finally:
            path.write_text(originals[path], "utf-8")

    check()


@pytest.mark.parametrize("name", ["gguf-bytes", "gguf-pieces"])
def test_wrong_values_in_gguf_metadata_raise_only_our_errors(request, files, from_metadata, name):
    stored = read_gguf_file(files / name / "v.gguf").metadata
    keys = ["model", "pre", "tokens", "scores", "token_type", "merges", "bos_token_id", "eot_token_id", "add_bos_token"]

    @examples(request, 150)
    @given(key=st.sampled_from(keys), random=st.randoms(use_true_random=True))
    def check(key, random):
        value = spoil(stored.get(f"tokenizer.ggml.{key}"), random)
        # The container's reader writes bytes that are not UTF-8 as low surrogates.
        value = json.loads(json.dumps(value).replace("\\ud800", "\\udc80"))
        use(lambda: from_metadata(name, **{key: value}))

    check()


def test_a_prompt_gets_no_end_token(copy_of):
    folder = copy_of("llama")
    expected = tokenloom.load(folder).generate("Hello", max_tokens=5, temperature=0)
    inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    named = [(token, inner.token_to_id(token)) for token in ("<s>", "</s>")]
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=named)
    inner.save(str(folder / "tokenizer.json"))
    model = tokenloom.load(folder)
    assert model.encode("Hello", add_special_tokens=True) == inner.encode("Hello").ids
    assert model.encode("Hello") == inner.encode("Hello").ids[:-1]
    for add in (None, True):
        assert (
            model.generate("Hello", max_tokens=5, temperature=0, add_special_tokens=add).token_ids == expected.token_ids
        )
