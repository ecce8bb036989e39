"""SmolLM2-135M-Instruct and gpt2. The literal ids, texts and probabilities are those of transformers."""

import json
import math
import shutil
from pydoc_data.topics import topics

import numpy as np
import pytest
from support import toys

import tokenloom
from benchmarks.accuracy import log_softmax, mean_kl, write_q4_0_twin

HI = [{"role": "user", "content": "Hi"}]
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module", params=["python-manual", "wikitext"])
def text(request):
    if request.param == "wikitext":
        return (request.getfixturevalue("shared") / "data/wikitext-2-raw.test.txt").read_text()[:8000]
    return " ".join(topics["execmodel"].split())


@pytest.fixture(scope="module")
def original(smol, text):
    """SmolLM2's exact logits for the text's first 1,024 tokens, and so for any fewer."""
    return smol.logits(smol.encode(text)[:1024])


@pytest.fixture
def smol_copy(smol_folder, tmp_path):
    for path in smol_folder.iterdir():
        (tmp_path / path.name).symlink_to(path.resolve())
    return tmp_path


def likeliest(model, count):
    (token,) = model.generate("The capital of France is", max_tokens=1, temperature=0, logprobs=count).tokens
    return token, {t.text: math.exp(t.logprob) for t in token.top}


@pytest.mark.parametrize("name", ["smol", "gpt2"])
def test_exact_log_probabilities_match_transformers(request, name, text):
    model, folder = request.getfixturevalue(name), request.getfixturevalue(f"{name}_folder")
    ids = model.encode(text)[:512]
    assert len(ids) == 512
    expected = log_softmax(toys.oracle_logits(folder, ids))
    assert np.abs(log_softmax(model.logits(ids)) - expected).max() < 0.002
    np.testing.assert_allclose([t.logprob for t in model.score(ids)], expected[np.arange(511), ids[1:]], atol=0.002)


@pytest.mark.parametrize(("bits", "limit"), [(None, 0.001), (4, 0.005)])
def test_fast_stays_close_to_exact(smol, smol_folder, text, original, bits, limit):
    ids = smol.encode(text)[:512]
    exact = tokenloom.load(smol_folder, bits=bits, precision="exact").logits(ids) if bits else original[:512]
    assert 0 < mean_kl(exact, tokenloom.load(smol_folder, bits=bits).logits(ids)) <= limit


def test_fast_survives_the_outlier_channels_at_gpt2s_head(gpt2_folder, gpt2):
    ids = gpt2.encode(" ".join(topics["execmodel"].split()))[:128]
    exact, fast = (tokenloom.load(gpt2_folder, bits=8, precision=each).logits(ids) for each in ("exact", "fast"))
    assert 0 < mean_kl(exact, fast) <= 0.002


def test_an_8_bit_cache_is_smaller_and_stays_close(smol, smol_folder, text, original):
    ids = smol.encode(text)[:300]
    small = tokenloom.load(smol_folder, precision="exact", cache_bits=8, cache_bytes=4_100_000)  # 16 bits need 7 MB
    assert 1e-5 < mean_kl(original[:300], small.logits(ids)) <= 0.01


@pytest.fixture(scope="module")
def q4_0(smol_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("q4_0")
    write_q4_0_twin(smol_folder, folder)
    model = tokenloom.load(folder, precision="exact")
    shutil.rmtree(folder)
    return model


def test_four_bits_lose_no_more_than_q4_0(smol, smol_folder, q4_0, text, original):
    ids = smol.encode(text)[:1024]
    assert mean_kl(original, tokenloom.load(smol_folder, bits=4).logits(ids)) <= mean_kl(original, q4_0.logits(ids))


def test_a_stop_string_across_two_tokens(gpt2):
    pieces = list(gpt2.stream("1, 2, 3, 4,", stop=", 7", temperature=0))
    completion = pieces[-1].completion
    assert "".join(piece.text for piece in pieces) == completion.text == " 5, 6"
    assert (completion.finish_reason, completion.stopped_by, completion.token_ids[-2:]) == ("stop", ", 7", [11, 767])


def test_no_space_is_added(gpt2):
    assert gpt2.generate("The quick brown fox", max_tokens=2, temperature=0).text == "es are"


def test_end_ids_are_the_union_of_every_source(smol_copy):
    toys.edit_json(smol_copy / "generation_config.json", eos_token_id=[2, 17])
    completion = tokenloom.load(smol_copy, precision="exact").generate(HI, temperature=0)
    assert (completion.text, completion.finish_reason, completion.stopped_by) == ("Hello", "stop", 17)


def test_the_limit_and_the_end_token(smol):
    cut, whole = (smol.generate(CAPITAL, max_tokens=limit, temperature=0) for limit in (3, 8))
    assert (cut.text, cut.finish_reason, cut.stopped_by) == ("The capital of", "length", None)
    assert (cut.usage.prompt_tokens, cut.usage.completion_tokens) == (37, 3)
    assert (whole.text, whole.finish_reason, whole.token_ids[7:]) == ("The capital of France is Paris.", "stop", [2])


def test_a_filter_does_not_hide_the_models_own_candidates(smol):
    token, top = likeliest(smol, 5)
    assert len(top) == 5
    assert list(top.items())[:3] == [
        (t, pytest.approx(p, abs=1e-3)) for t, p in ((" Paris", 0.4693), (" the", 0.2658), (" located", 0.0832))
    ]
    assert [(t.text, t.logprob) for t in token.sampled_from] == [(" Paris", 0.0)]


def test_the_rotary_base_inside_rope_parameters(smol_copy):
    toys.edit_json(
        smol_copy / "config.json", rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 100000}
    )
    assert "rope_theta" not in json.loads((smol_copy / "config.json").read_text())
    assert likeliest(tokenloom.load(smol_copy, precision="exact"), 1)[1] == {" Paris": pytest.approx(0.4693, abs=1e-3)}


def test_a_batch_of_unequal_prompts(gpt2):
    completions = gpt2.generate_many(["Hello", "The capital of France is"], max_tokens=5, temperature=0)
    assert [c.text for c in completions] == [", I'm sorry,", " the capital of the French"]


def test_a_dropped_stream_leaves_the_cache_sound(smol):
    for _ in zip(range(3), smol.stream(HI, temperature=0), strict=False):
        pass
    assert smol.generate(HI, temperature=0).text == "Hello! How can I help you today?"


def test_the_edge_of_the_window(gpt2):
    with pytest.raises(tokenloom.ArgumentError, match=r"1100 tokens.* 1024"):
        gpt2.generate([262] * 1100)
    completion = gpt2.generate([262] * 1020, max_tokens=50, temperature=0)
    assert (completion.finish_reason, completion.usage.completion_tokens) == ("length", 4)
