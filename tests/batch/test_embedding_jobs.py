"""`tokenloom embed`, and pictures in batch jobs."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import jobs
from support.commands import run, run_command
from support.native import assert_same_bits
from support.picture_toys import as_url, asking, drawn, saved

import tokenloom

TEXTS = [f"{text} {number}" for number in range(20) for text in jobs.PROMPTS]


@pytest.fixture
def embed(encoder_toy):
    return lambda source, output, *flags: run_command(
        ["embed", encoder_toy("bert"), source, "-o", output, "--threads", 1, *flags]
    )


@pytest.fixture
def lines(tmp_path):
    (path := tmp_path / "texts.txt").write_text("\r\n".join(TEXTS), encoding="utf-8-sig")
    return path


@pytest.fixture
def expected(encoder_toy):
    return tokenloom.load(encoder_toy("bert")).embed(TEXTS, "document", 16)


FLAGS = ("--kind", "document", "--dimensions", 16)


def test_every_output_has_the_librarys_bits(embed, lines, expected, tmp_path):
    assert [embed(lines, tmp_path / name, *FLAGS) for name in ("out.jsonl", "out.npy", "out.parquet")] == [0] * 3
    records = jobs.read(tmp_path / "out.jsonl")
    assert [(each["id"], each["line"]) for each in records] == [(at, at + 1) for at in range(100)]
    assert_same_bits(np.float32([each["embedding"] for each in records]), expected)
    assert_same_bits(np.load(tmp_path / "out.npy"), expected)
    assert_same_bits(np.stack(pq.read_table(tmp_path / "out.parquet")["embedding"].to_numpy()), expected)


def test_tables_and_json_keep_their_ids_and_their_other_fields_are_data(embed, expected, tmp_path):
    (tmp_path / "in.csv").write_text(f'ID,Text,seed\nx,"{TEXTS[0]}",no\n')
    jobs.write_rows(tmp_path / "in.jsonl", [{"id": "x", "text": TEXTS[0], "messages": 1}])
    jobs.write_rows(tmp_path / "body.jsonl", [{"id": "x", "text": "no", "body": TEXTS[0]}])
    for name, *more in (["in.csv"], ["in.jsonl"], ["body.jsonl", "--column", "body"]):
        assert embed(tmp_path / name, tmp_path / f"{name}.out", *FLAGS, *more) == 0
        (record,) = jobs.read(tmp_path / f"{name}.out")
        assert record["id"] == "x"
        assert_same_bits(np.float32(record["embedding"]), expected[0])


def test_a_job_resumes_only_as_it_began(embed, lines, toy, tmp_path, capsys):
    output = tmp_path / "out.jsonl"
    assert embed(lines, output) == 0
    whole = output.read_bytes()
    output.write_bytes(whole[: len(whole) // 2])
    assert embed(lines, output, "--kind", "query") == 2
    assert jobs.batch(toy("llama"), lines, output) == 2
    assert embed(lines, output) == 0
    assert output.read_bytes() == whole
    errors = capsys.readouterr().err
    assert all(each in errors for each in ("--kind was unset", "started with tokenloom embed", "Resuming after"))


def test_a_bad_row_fails_alone(embed, tmp_path, capsys):
    jobs.write_rows(tmp_path / "in.jsonl", [{"text": "a " * 500}, {"text": "Hi"}, {"text": 5}, {"id": 1}])
    assert embed(tmp_path / "in.jsonl", tmp_path / "out.npy") == 1
    assert (
        "line 1: The text has 502 tokens, and the model's limit is 398. Shorten it, or set --truncate"
        in capsys.readouterr().err
    )
    assert np.isnan(np.load(tmp_path / "out.npy")).all(1).tolist() == [True, False, True, True]
    assert embed(tmp_path / "in.jsonl", tmp_path / "cut.npy", "--truncate") == 1
    assert not np.isnan(np.load(tmp_path / "cut.npy")[0]).any()


def test_the_wrong_kind_of_model(encoder_toy, toy, lines, tmp_path, capsys):
    assert run_command(["embed", toy("llama"), lines, "-o", tmp_path / "out"]) == 2
    assert jobs.batch(encoder_toy("bert"), lines, tmp_path / "out") == 2
    errors = capsys.readouterr().err
    assert "cannot embed" in errors
    assert "cannot generate" in errors
    assert not (tmp_path / "out").exists()


@pytest.mark.xdist_group("ray")
def test_on_ray(encoder_toy, lines, expected, tmp_path):
    status, _, errors = run(
        "embed", encoder_toy("bert"), lines, "-o", tmp_path / "out.npy", *FLAGS, "--ray", "local", "--threads", 1
    )
    assert status == 0, errors
    assert_same_bits(np.load(tmp_path / "out.npy"), expected)


def test_pictures_are_found_beside_the_input(picture_toy, tmp_path):
    (tmp_path / "one.png").write_bytes(saved(picture := drawn(50, 40)))
    chats = [asking(picture, "What?") for _ in range(3)]
    for chat, source in zip(chats, ("one.png", as_url(picture), "missing.png"), strict=True):
        chat[0]["content"][0]["image"] = source
    parts = [{"type": "image_url", "image_url": {"url": as_url(picture)}}, {"type": "text", "text": "What?"}]
    request = {
        "custom_id": "r",
        "url": "/v1/chat/completions",
        "body": {"messages": [{"role": "user", "content": parts}]},
    }
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [*({"messages": chat} for chat in chats), request])))
    assert (
        jobs.batch(
            picture_toy("smolvlm"), tmp_path / "in.jsonl", tmp_path / "out", "--temperature", 0, "--max-tokens", 5
        )
        == 1
    )
    by_path, by_url, missing, requested = jobs.read(tmp_path / "out")
    expected = tokenloom.load(picture_toy("smolvlm")).generate(asking(picture, "What?"), temperature=0, max_tokens=5)
    assert by_path["token_ids"] == by_url["token_ids"] == requested["token_ids"] == expected.token_ids
    assert "missing.png': No such file" in missing["error"]
