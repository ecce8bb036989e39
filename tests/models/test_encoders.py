"""Every family that embeds or reranks, from folders and from GGUF, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import encoder_toys, llama_cpp_converter, toys
from support.encoder_toys import EMBEDDERS, RERANKERS, TEXTS

import tokenloom
from tokenloom import ArgumentError, CheckpointError

QUERY, LONG = "Who wove it?", " ".join(toys.CORPUS) * 12
IN_GGUF = ["bert", "roberta", "xlm-roberta", "nomic", "modernbert", "qwen3-embedding", "embeddinggemma"]
needs_llama_cpp = pytest.mark.skipif(not llama_cpp_converter.SOURCE, reason="set LLAMA_CPP to llama.cpp's source")


def exact(source, **options):
    return tokenloom.load(source, precision="exact", **options)


def assert_close(found, expected, within=1e-4):
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, rtol=0, atol=within)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_are_sentence_transformers(encoder_toy, name):
    model, theirs, texts = exact(encoder_toy(name)), SentenceTransformer(str(encoder_toy(name))), [*TEXTS, LONG]
    for kind in (None, "query", "document"):
        expected = theirs.encode(texts, prompt_name=kind)
        assert_close(model.embed(texts, kind, truncate=True), expected)
    for options in ({}, {"bits": 8}):
        found = tokenloom.load(encoder_toy(name), **options).embed(texts, "document", truncate=True)
        assert min((found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)) > 0.998


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_are_sentence_transformers(encoder_toy, name):
    model, theirs, documents = exact(encoder_toy(name)), CrossEncoder(str(encoder_toy(name))), [*TEXTS[2:], LONG]
    for query in (QUERY, LONG[:700], LONG + "?"):
        expected = theirs.predict([(query, each) for each in documents])
        assert_close(model.rerank(query, documents, truncate=True), expected, 1e-5)


@pytest.mark.parametrize("name", ["bert", "mpnet", "modernbert", "embeddinggemma", "qwen3-embedding"])
def test_an_encoders_hidden_states_are_transformers(encoder_toy, name):
    model, theirs = exact(encoder_toy(name)), transformers.AutoModel.from_pretrained(encoder_toy(name))
    ids = transformers.AutoTokenizer.from_pretrained(encoder_toy(name)).encode(TEXTS[3], return_tensors="pt")
    with torch.no_grad():
        out = theirs(ids, output_hidden_states=True)
    for layer, expected in enumerate([*out.hidden_states[:-1], out.last_hidden_state]):
        assert_close(model.hidden_states(TEXTS[3], layer), expected[0], 2e-4)


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma4", "granite", "qwen3.5"])
def test_a_decoders_hidden_states_are_transformers(toy, name):
    model, ids = exact(toy(name)), toys.random_ids(150 if name != "gpt2" else 60)
    with torch.no_grad():
        states = toys.oracle(toy(name))(torch.tensor([ids]), output_hidden_states=True).hidden_states
    model.generate(ids, max_tokens=1)  # a cached prefix must not spare them any rows
    for layer in (0, 1, -2, -1):
        np.testing.assert_allclose(model.hidden_states(ids, layer), states[layer][0], rtol=1e-3, atol=1e-3)
    with pytest.raises(ArgumentError, match=f"layer must be an integer from -{len(states)} to {len(states) - 1}"):
        model.hidden_states(ids, len(states))


def test_older_and_plainer_folders(encoder_toy, tmp_path):
    """With only vocab.txt, and with none of sentence-transformers' files."""
    folder = shutil.copytree(encoder_toy("bert"), tmp_path / "old")
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("\r\n".join(sorted(ids, key=ids.get)))
    (folder / "tokenizer.json").unlink()
    assert np.array_equal(exact(folder).embed(TEXTS), exact(encoder_toy("bert")).embed(TEXTS))
    for name in ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"):
        (folder / name).unlink()
    assert_close(exact(folder).embed(TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))


def test_nomics_own_config(encoder_toy, tmp_path):
    encoder_toys.with_nomics_own_config(folder := shutil.copytree(encoder_toy("nomic"), tmp_path / "own"))
    assert np.array_equal(exact(folder).embed(TEXTS), exact(encoder_toy("nomic")).embed(TEXTS))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda listed: listed[1].update(type="my_code.Pooling"), "runs no other module"),
        ("modules.json", lambda listed: listed[1].update(path="../elsewhere"), "a folder beside this file"),
        ("modules.json", lambda listed: listed.pop(1), "runs Pooling, then"),
        ("1_Pooling/config.json", lambda own: own.update(pooling_mode="median"), "pooling_mode is 'median'"),
        ("2_Dense/config.json", lambda own: own.update(activation_function="os.system"), "PyTorch's Identity"),
        ("2_Dense/config.json", lambda own: own.update(out_features=7), "has the shape"),
        ("config_sentence_transformers.json", lambda own: own.update(default_prompt_name="x"), "default_prompt_name"),
    ],
)
def test_modules_that_cannot_be_run_are_refused(encoder_toy, tmp_path, file, change, message):
    path = shutil.copytree(encoder_toy("embeddinggemma"), tmp_path / "changed") / file
    change(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))
    with pytest.raises(CheckpointError, match=message):
        tokenloom.load(tmp_path / "changed")


@pytest.fixture(scope="module")
def qwen_reranker(tmp_path_factory):
    encoder_toys.write_qwen_reranker(folder := tmp_path_factory.mktemp("Qwen3-Reranker"))
    return folder


def judged(folder, document):
    """As its model card has it."""
    tokenizer, prompt = (
        transformers.AutoTokenizer.from_pretrained(folder),
        (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
            'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
            "Given a web search query, retrieve relevant passages that answer the query\n"
            f"<Query>: {QUERY}\n<Document>: {document}"
        ),
    )
    end = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    logits = toys.oracle_logits(folder, tokenizer.encode(prompt)[: 600 - len(end)] + end)[-1]
    return float(torch.tensor(logits[tokenizer.convert_tokens_to_ids(["yes", "no"])]).softmax(0)[0])


def test_qwen3_reranker(qwen_reranker, tmp_path):
    model, documents = exact(qwen_reranker), [*TEXTS, LONG]
    assert_close(
        model.rerank(QUERY, documents, truncate=True), [judged(qwen_reranker, each) for each in documents], 1e-5
    )
    assert model.generate("Hello", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    ids = next(model._pipeline.abilities.pooling.encoder.pairs("<|im_end|>", ["<|im_start|>"], False, None)).ids
    assert [ids.count(model.encode(token)[0]) for token in ("<|im_start|>", "<|im_end|>")] == [3, 2]
    with pytest.raises(ArgumentError, match="generates text, and cannot rerank"):
        exact(shutil.copytree(qwen_reranker, tmp_path / "chat")).rerank(QUERY, TEXTS)


def test_a_reranker_with_its_own_template(qwen_reranker, tmp_path):
    folder = shutil.copytree(qwen_reranker, tmp_path / "first")
    toys.edit_json(folder / "tokenizer_config.json", pad_token="<|endoftext|>")
    (folder / "chat_template.jinja").write_text(
        '<|im_start|>Is {{ messages | selectattr("role", "eq", "query") | map(attribute="content") | first }} in '
        '{{ messages | selectattr("role", "eq", "document") | map(attribute="content") | first }}<|im_end|>Answer:'
    )
    CrossEncoder(str(folder)).save(str(tmp_path / "saved"), create_model_card=False)
    expected = CrossEncoder(str(tmp_path / "saved")).predict([(QUERY, each) for each in TEXTS[2:]])
    assert_close(exact(tmp_path / "saved").rerank(QUERY, TEXTS[2:]), expected, 1e-5)


@pytest.fixture
def converted(encoder_toy, qwen_reranker, tmp_path_factory):
    """What llama.cpp's converter makes of each toy."""
    out, folders = tmp_path_factory.mktemp("gguf"), {name: encoder_toy(name) for name in IN_GGUF}
    folders |= {name: encoder_toy(name) for name in RERANKERS if "distil" not in name} | {
        "qwen3-reranker": qwen_reranker
    }
    encoder_toys.with_nomics_own_config(nomic := shutil.copytree(folders["nomic"], out / "nomic"), only=False)
    sources = [
        (name, folder, "--sentence-transformers-dense-modules") for name, folder in (folders | {"nomic": nomic}).items()
    ]
    sources.insert(0, ("no-dense", folders["embeddinggemma"]))  # first, since the converter remembers dense modules
    llama_cpp_converter.convert(
        [[*rest, "--outtype", "f32", "--outfile", out / f"{name}.gguf"] for name, *rest in sources]
    )
    return out, folders


@needs_llama_cpp
def test_gguf_files_give_what_their_folders_do(converted):
    out, folders = converted
    for name in IN_GGUF:
        assert_close(exact(out / f"{name}.gguf").embed(TEXTS), exact(folders[name]).embed(TEXTS), 1e-5)
    for name in ("xlm-roberta-reranker", "modernbert-reranker", "qwen3-reranker"):
        assert_close(exact(out / f"{name}.gguf").rerank(QUERY, TEXTS), exact(folders[name]).rerank(QUERY, TEXTS), 1e-5)
    with pytest.raises(ArgumentError, match="a GGUF file holds none"):
        exact(out / "bert.gguf").embed(TEXTS, "query")
    with pytest.raises(CheckpointError, match="lost its pooler's layer"):
        tokenloom.load(out / "bert-reranker.gguf")
    with pytest.raises(CheckpointError, match="lacks EmbeddingGemma's dense layers"):
        tokenloom.load(out / "no-dense.gguf")


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 16}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer_config.json", {"do_lower_case": False}),
    ],
)
def test_rarer_settings(encoder_toy, tmp_path, file, setting):
    folder, texts = shutil.copytree(encoder_toy("bert"), tmp_path / "bert"), [*TEXTS, LONG, LONG * 40]
    toys.edit_json(folder / file, **setting)
    assert_close(exact(folder).embed(texts, truncate=True), SentenceTransformer(str(folder)).encode(texts))


def test_a_classifier_with_several_labels_is_refused(encoder_toy, tmp_path):
    folder = shutil.copytree(encoder_toy("bert-reranker"), tmp_path / "bert")
    toys.edit_json(folder / "config.json", id2label={"0": "no", "1": "yes"})
    with pytest.raises(CheckpointError, match="classifier with 2 labels"):
        tokenloom.load(folder)
    with pytest.raises(ArgumentError, match="only on the native back end"):
        tokenloom.load(encoder_toy("qwen3-embedding"), backend="transformers")
