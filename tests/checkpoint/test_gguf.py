"""GGUF against the gguf package."""

import os
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support import gguf_files
from support.format_cases import assert_matches, case, logits_of, source
from support.gguf_files import write_gguf

import tokenloom
from tokenloom import CheckpointError
from tokenloom.checkpoint.gguf_choice import choose_head
from tokenloom.checkpoint.layout import find_layout

needs_llama_quantize = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not on PATH")


@pytest.mark.parametrize(("kind", "message"), [(Type.F32, "overlaps"), (Type.Q8_0, "does not fill its place")])
def test_a_type_that_does_not_match_the_tensors_size(tmp_path, kind, message):
    data = (case("gguf-linear-biases").folder / "toy.gguf").read_bytes()
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    (tmp_path / "x.gguf").write_bytes(data[:at] + struct.pack("<I", kind) + data[at + 4 :])
    with pytest.raises(CheckpointError, match=rf"'token_embd\.weight' {message}"):
        tokenloom.load(tmp_path / "x.gguf")


def test_the_tokenizer_template_and_sampling_defaults_come_from_the_file(tmp_path):
    def edit(writer):
        writer.add_chat_template("{{ messages[0].content }}, world")
        writer.add_int32("general.sampling.top_k", 1)
        writer.add_custom_alignment(256)

    (path,) = write_gguf(source("bloom"), tmp_path / "toy.bin", edit=edit)
    model, original = tokenloom.load(path), tokenloom.load(source("bloom"), precision="exact")
    assert model.encode([{"role": "user", "content": "Hello"}]) == original.encode("Hello, world")
    assert model.generate("Hello", max_tokens=5).text == original.generate("Hello", max_tokens=5, temperature=0).text
    assert model.info.context_length == 2048


def test_a_split_model(tmp_path):
    copy = case("gguf-split").copy(tmp_path)
    first, second, third = sorted(copy.folder.iterdir())
    assert_matches(lambda **options: tokenloom.load(second, **options), copy.expected)
    assert tokenloom.load_tokenizer(third).encode("Hello") == copy.load().encode("Hello")
    with pytest.raises(CheckpointError, match="one of 3 parts, but its name does not"):
        tokenloom.load(shutil.copy(first, tmp_path / "renamed.gguf"))
    os.truncate(third, third.stat().st_size - 100)
    with pytest.raises(CheckpointError, match=f"{third.name} is cut off"):
        copy.load()
    shutil.copy(second, third)
    with pytest.raises(CheckpointError, match=f"{third.name} is not part 3"):
        copy.load()
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        copy.load()


FILES = [
    *("m-F16.gguf", "m-BF16.gguf", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"),
    *("m-IQ4_XS-imatrix.gguf", "m-imatrix.gguf", "mmproj-m-F16.gguf", "x-m-Q4_K_M.gguf"),
    *("Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("choice", "files"),
    [("f16", FILES[:1]), ("Q4_0", FILES[2:3]), ("m-Q4_K_M", FILES[4:5]), ("IQ4_XS", FILES[6:7]), ("Q8_0", FILES[-2:])],
)
def test_choosing_among_files(tmp_path, choice, files):
    assert find_layout(tmp_path, FILES, choice).files == files


@pytest.mark.parametrize("kind", ["IQ4_XS", "MXFP4", "BF16"])
def test_a_model_may_be_named_after_its_importance_matrix(tmp_path, kind):
    assert find_layout(tmp_path, ["m-imatrix.gguf", f"m-{kind}-imatrix.gguf"]).files == [f"m-{kind}-imatrix.gguf"]


def test_an_ambiguous_choice_lists_what_it_matches(tmp_path):
    for name in FILES[:6]:
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=r"several GGUF.*choices are m-Q4_K_M\.gguf, m-UD-Q4_K_M\.gguf$"):
        tokenloom.load(f"{tmp_path}:Q4_K_M")


SIDECARS = [f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "mmproj")]
DOUBTFUL = ["MTP/m-Q8_0.gguf", "m-eagle3-Q8_0.gguf", "m-LoRA-Q8_0.gguf"]


@pytest.mark.parametrize("choice", [None, "Q8_0"])
@pytest.mark.parametrize("model", ["m-Q8_0.gguf", "Q8_0/m.gguf", "mtp-files/m.Q8_0.gguf"])
def test_the_names_in_a_repository_tell_models_from_what_lies_beside_them(tmp_path, model, choice):
    others = [*SIDECARS, "._m-Q8_0.gguf", *([] if "mtp" in model else DOUBTFUL)]
    assert find_layout(tmp_path, [*others, model], choice).files == [model]


def test_a_drafting_head_is_never_chosen_and_a_model_that_keeps_its_own_is(tmp_path):
    files = [*SIDECARS, "m-MTP-Q4_K_M.gguf"]
    assert find_layout(tmp_path, files).files == files[-1:]
    with pytest.raises(CheckpointError, match=r"no GGUF file for 'Q8_0'.* choices are m-MTP-Q4_K_M\.gguf$"):
        find_layout(tmp_path, files, "Q8_0")


@pytest.mark.parametrize(
    ("model", "others", "head"),
    [
        ("m-4B-UD-Q4_K_XL.gguf", ["mtp-m-4B-BF16.gguf", "mtp-m-9B-Q4_0.gguf"], "mtp-m-4B-Q8_0.gguf"),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", ["mtp-m-Q4_0.gguf", "n-Q8_0.gguf"], "MTP/mtp-m.Q8_0.gguf"),
        ("renamed-Q8_0.gguf", ["renamed-F16.gguf", "mmproj-F16.gguf"], "mtp-m.gguf"),
        ("m-2B-Q8_0.gguf", ["m-9B-Q8_0.gguf", "mtp-m-9B-Q8_0.gguf"], None),
        ("m-Q8_0.gguf", ["m-MTP-Q8_0.gguf", "eagle3-m-Q8_0.gguf"], None),
    ],
)
def test_the_head_that_goes_with_a_model(model, others, head):
    heads = [head] if head else []
    assert choose_head([model, *others, *heads], model) == heads


def test_headers_tell_models_from_what_lies_beside_them_whatever_their_names(tmp_path):
    def without_the_first_layer(writer):
        writer.tensors[0] = {name: each for name, each in writer.tensors[0].items() if not name.startswith("blk.0.")}

    edits = [setting("general.type", "adapter"), setting("general.architecture", "eagle3"), without_the_first_layer]
    for index, edit in enumerate(edits):
        write_gguf(source("bloom"), tmp_path / f"{index}-Q8_0.gguf", edit=edit)
    write_gguf(source("wide"), tmp_path / "m-MTP-Q8_0.gguf", ["Q8_0"])
    assert [tokenloom.load(name).info.family for name in (tmp_path, f"{tmp_path}:Q8_0")] == ["llama", "llama"]
    write_gguf(source("bloom"), tmp_path / "other.gguf")
    with pytest.raises(CheckpointError, match=r"several GGUF.* choices are m-MTP-Q8_0\.gguf, other\.gguf$"):
        tokenloom.load(tmp_path)


def test_a_type_that_only_a_drafting_head_has_is_no_choice(tmp_path):
    write_gguf(source("bloom"), tmp_path / "m-Q8_0-eagle3.gguf", edit=setting("general.architecture", "eagle3"))
    write_gguf(source("bloom"), tmp_path / "m-F32.gguf")
    with pytest.raises(CheckpointError, match=r"no GGUF file for 'Q8_0'.* choices are m-F32\.gguf$"):
        tokenloom.load(f"{tmp_path}:Q8_0")


def drop(name):
    return lambda writer: writer.tensors[0].pop(name)


def setting(key, value):
    kind = gguf.GGUFValueType.get_type(value)
    return lambda writer: writer.kv_data[0].update({key: gguf.GGUFValue(value, kind)})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (drop("blk.1.ffn_up.weight"), r"no tensor 'layers\.1\.mlp\.up_proj\.weight'"),
        (drop("token_embd.weight"), r"no tensor 'token_embd\.weight'"),
        (lambda writer: writer.add_tensor("blk.0.extra.weight", np.ones(8, np.float32)), r"such as 'blk\.0\.extra"),
        (lambda writer: writer.add_tensor("cube", np.ones((2, 2, 2), np.float32)), "'cube' has the shape"),
        (setting("general.architecture", "mamba"), "'mamba'"),
        (setting("llama.feed_forward_length", 2**30), r"has the shape \[96, 144\]"),
        (setting("llama.block_count", 2**30), r"no tensor 'layers\.2\."),
        (setting("llama.attention.head_count", 2**30), "do not divide among its heads"),
        (setting("llama.rope.scaling.type", "dynamic"), "'dynamic'"),
        (setting("llama.rope.dimension_count", 8), "dimension_count is 8"),
        (setting("llama.attention.scale", 0.5), r"llama\.attention\.scale is 0\.5"),
        (setting("general.alignment", 0), "alignment is 0"),
    ],
)
def test_files_that_are_refused(tmp_path, edit, message):
    (path,) = write_gguf(source("nine-heads"), tmp_path / "toy.gguf", edit=edit)
    with pytest.raises(CheckpointError, match=message):
        tokenloom.load(path)


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


NAME = struct.pack("<Q", 1) + b"x"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a GGUF file"),
        (b"tjgg" + bytes(60), "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (header(version=1), "version 1"),
        (header(tensors=2**63), f"claims {2**63} tensors"),
        (header(keys=2**40), f"claims {2**40} metadata keys"),
        (header(keys=1) + struct.pack("<Q", 2**63), "runs past its end"),
        (header(keys=1) + NAME + struct.pack("<IIQ", 9, 4, 2**60), f"claims {2**60} items"),
        (header(keys=1) + NAME + struct.pack("<IIQ", 9, 8, 2**22), "runs past its end"),
        (header(keys=1) + NAME + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000, "nest more than"),
        (header(keys=1) + NAME + struct.pack("<I", 77), "unknown type 77"),
        (header(tensors=1) + NAME + struct.pack("<I", 2**31), f"claims {2**31} dimensions"),
        (header(tensors=2) + (NAME + struct.pack("<IQIQ", 1, 1, 0, 0)) * 2, "lists a tensor twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_headers_that_are_refused(tmp_path, data, message):
    (tmp_path / "x.gguf").write_bytes(data)
    with pytest.raises(CheckpointError, match=rf"x\.gguf.*{message}"):
        tokenloom.load(tmp_path / "x.gguf")


def test_smollm2(smol_folder, tmp_path):
    """Nine query heads and three key heads, so a wrong count of either changes the probabilities."""
    (path,) = write_gguf(smol_folder, tmp_path / "smol.gguf", ["BF16"])
    model = tokenloom.load(path, precision="exact")
    path.unlink()
    (token,) = model.generate("The capital of France is", max_tokens=1, temperature=0, logprobs=3).tokens
    assert [each.text for each in token.top] == [" Paris", " the", " located"]
    np.testing.assert_allclose(np.exp([each.logprob for each in token.top]), [0.4693, 0.2658, 0.0832], atol=1e-3)


@needs_llama_quantize
@pytest.mark.parametrize(
    ("model", "mix", "holds"),
    [
        *(
            ("wide", kind, kind)
            for kind in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q6_K", "IQ4_NL", "IQ4_XS")
        ),
        *(("wide", mix, mix[:4]) for mix in ("Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M")),
        ("even", "Q4_K_M", "Q5_0"),  # widths that are no multiple of 256 fall back
        ("wide-gpt2", "Q4_K_M", "Q4_K"),
        ("wide-bloom", "Q3_K_M", "Q3_K"),
    ],
)
def test_files_from_llama_quantize(tmp_path, model, mix, holds):
    (plain,), path = write_gguf(source(model), tmp_path / "plain.gguf"), tmp_path / "quantised.gguf"
    subprocess.run(["llama-quantize", plain, path, mix, "1"], check=True, capture_output=True)
    reference, kinds = gguf_files.decoded(source(model), [path])
    assert holds in kinds
    assert_matches(lambda **options: tokenloom.load(path, **options), logits_of(reference))


@needs_llama_quantize
@pytest.mark.parametrize("mix", ["Q4_0", "Q4_K_M"])
def test_smollm2_from_llama_quantize(smol_folder, tmp_path, mix):
    (plain,), path = write_gguf(smol_folder, tmp_path / "plain.gguf", ["BF16"]), tmp_path / "quantised.gguf"
    subprocess.run(["llama-quantize", plain, path, mix], check=True, capture_output=True)
    plain.unlink()
    model = tokenloom.load(path, precision="exact")
    ids = model.encode("The shuttle passes between the threads of the warp, and leaves the weft behind it.")
    np.testing.assert_allclose(model.logits(ids), logits_of(gguf_files.decoded(smol_folder, [path])[0], ids), atol=1e-3)
