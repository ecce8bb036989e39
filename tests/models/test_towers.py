"""Every family that reads pictures, from folders and from GGUF, against transformers."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import llama_cpp_converter, picture_toys, toys
from support.picture_toys import TOYS, asking, drawn

import tokenloom
from tokenloom import ArgumentError, CheckpointError

GREEDY = {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "logprobs": 0}
CHATS = [
    asking(drawn(90, 50), " What is this? "),
    [
        *asking("Compare", drawn(21, 140, 1), "with", drawn(300, 300, 2)),
        {"role": "assistant", "content": "Hello world"},
        *asking(drawn(9, 7, 3)),
    ],
]


def logprobs(completion):
    return [token.logprob for token in completion.tokens]


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("name", TOYS)
def test_replies_are_transformers(picture_toy, name):
    model = tokenloom.load(picture_toy(name), precision="exact")
    for chat, completion in zip(CHATS, model.generate_many(CHATS, **GREEDY), strict=True):
        length, ids, expected = picture_toys.oracle(name, picture_toy(name), chat, 5)
        assert (completion.usage.prompt_tokens, completion.token_ids) == (length, ids)
        np.testing.assert_allclose(logprobs(completion), expected, atol=5e-4)


@pytest.mark.parametrize("name", TOYS)
def test_rounded_towers_are_close(picture_toy, name):
    first, second = (tokenloom.load(picture_toy(name), **options) for options in ({"precision": "exact"}, {"bits": 8}))
    rows = [
        np.frombuffer(each._pipeline.prepare(CHATS[0], {}).insets[0].compute(None)[0], np.float32)
        for each in (first, second)
    ]
    assert 0 < np.linalg.norm(rows[0] - rows[1]) < 0.08 * np.linalg.norm(rows[0])


def as_published(name, folder):
    """The converter knows only these names, and an mmproj file does not hold these settings."""
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"max_position_embeddings": 2048}
    if name == "gemma3":
        stored = load_file(folder / "model.safetensors")
        nested = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in stored.items()}
        save_file(nested, folder / "model.safetensors")
        text["layer_types"] = ["sliding_attention"] * 3
    elif name.startswith("qwen"):
        toys.edit_json(folder / "preprocessor_config.json", size={"shortest_edge": 2**16, "longest_edge": 2**24})
    elif name.startswith("gemma4"):
        toys.edit_json(folder / "preprocessor_config.json", max_soft_tokens=280)
    if name == "gemma4-unified":
        toys.edit_json(folder / "config.json", audio_config={"audio_embed_dim": 8})
        text = {key: value for key, value in text.items() if "expert" not in key and "moe" not in key}
    toys.edit_json(folder / "config.json", text_config=text)


@pytest.mark.skipif(not llama_cpp_converter.SOURCE, reason="set LLAMA_CPP to llama.cpp's source")
def test_gguf_files_with_their_mmproj_give_what_their_folders_do(picture_toy, tmp_path):
    commands = []
    for name in TOYS:
        folder = shutil.copytree(picture_toy(name), tmp_path / name)
        as_published(name, folder)
        for file, more in ((f"{name}-F32", ()), (f"mmproj-{name}-F32", ["--mmproj"])):
            commands.append(
                [
                    folder,
                    "--outtype",
                    "f32",
                    "--outfile",
                    tmp_path / f"{file}.gguf",
                    *more,
                    *["--no-mtp"] * (name == "qwen3.5" and not more),
                ]
            )
    llama_cpp_converter.convert(commands)
    for name in TOYS:
        ours, folders = (
            tokenloom.load(source, precision="exact").generate(CHATS[0], **GREEDY)
            for source in (tmp_path / f"{name}-F32.gguf", tmp_path / name)
        )
        assert (ours.usage.prompt_tokens, ours.token_ids) == (folders.usage.prompt_tokens, folders.token_ids), name
        np.testing.assert_allclose(logprobs(ours), logprobs(folders), atol=2e-3, err_msg=name)

    (tmp_path / "mmproj-gemma3-F32.gguf").rename(tmp_path / "mmproj-F16.gguf")
    with pytest.raises(ArgumentError, match="named after it if other models are there too"):
        tokenloom.load(tmp_path / "gemma3-F32.gguf").generate(CHATS[0])
    (alone := tmp_path / "alone").mkdir()
    for name in ("gemma3-F32.gguf", "mmproj-F16.gguf"):
        shutil.copy(tmp_path / name, alone)
    assert tokenloom.load(alone).generate(CHATS[0], **GREEDY).usage.prompt_tokens > 64
    shutil.copy(tmp_path / "mmproj-qwen3.5-F32.gguf", alone / "mmproj-F16.gguf")
    with pytest.raises(CheckpointError, match="of the type 'qwen3vl_merger'"):
        tokenloom.load(alone).generate(CHATS[0])


def test_a_damaged_tower_spoils_only_pictures(picture_toy, tmp_path):
    folder = shutil.copytree(picture_toy("gemma3"), tmp_path / "changed")
    toys.edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True)
    model = tokenloom.load(folder)
    assert len(model.generate("Hello", **GREEDY).token_ids) == 5
    with pytest.raises(CheckpointError, match="do_pan_and_scan"):
        model.generate(CHATS[0])
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no preprocessor_config\.json"):
        model.generate(CHATS[0])
