"""`generate --image`, and pictures in `chat` and in saved chats."""

import json

import pytest
from support.commands import run_command
from support.picture_toys import asking, drawn, saved

import tokenloom

PICTURES, GREEDY = [drawn(50, 40), drawn(30, 60, 1)], ("--temperature", 0, "--max-tokens", 4, "--json")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, picture in zip(("one.png", "an other.png"), PICTURES, strict=True):
        (tmp_path / name).write_bytes(saved(picture))
    (tmp_path / "cut.png").write_bytes(saved(PICTURES[0])[:300])


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_generate(picture_toy, toy, capsys):
    expected = tokenloom.load(picture_toy("qwen3-vl")).generate(asking(*PICTURES, "What?"), temperature=0, max_tokens=4)
    command = ["generate", picture_toy("qwen3-vl"), "What?", *GREEDY, "--image", "one.png"]
    assert run_command([*command, "--image", "an other.png"]) == 0
    assert printed(capsys)[0]["token_ids"] == expected.token_ids
    for more, message in (
        (["--image", "cut.png"], "The picture cut.png is damaged"),
        (["--raw"], "--raw leaves it out"),
    ):
        assert run_command([*command, *more]) == 2
        assert message in capsys.readouterr().err
    assert run_command(["generate", toy("llama"), "What?", "--image", "one.png"]) == 2
    assert "reads no pictures" in capsys.readouterr().err


def test_a_chat_keeps_its_pictures_when_it_is_saved(picture_toy, tmp_path, capsys):
    command = ["chat", picture_toy("gemma3"), *GREEDY]
    assert run_command([*command, "--image", "one.png"], b"/image an\\ other.png\nWhat?\n/save chat.json\nWhy?\n") == 0
    first, second = printed(capsys)
    expected = tokenloom.load(picture_toy("gemma3")).generate(asking(*PICTURES, "What?"), temperature=0, max_tokens=4)
    assert first["token_ids"] == expected.token_ids
    assert second["usage"]["cached_tokens"] > 128

    (tmp_path / "one.png").unlink()
    assert run_command(command, b"/load chat.json\n/retry\nWhy?\n/reset\nHi\n/save plain.json\n") == 0
    assert [each["token_ids"] for each in printed(capsys)[:2]] == [first["token_ids"], second["token_ids"]]
    assert [json.loads((tmp_path / name).read_text())["version"] for name in ("chat.json", "plain.json")] == [2, 1]


def test_a_saved_chat_names_no_file(picture_toy, tmp_path, capsys):
    parts = [{"type": "image_url", "image_url": {"url": "one.png"}}, {"type": "text", "text": "Hi"}]
    stored = {"format": "tokenloom-chat", "version": 2, "messages": [{"role": "user", "content": parts}]}
    (tmp_path / "chat.json").write_text(json.dumps(stored))
    run_command(["chat", picture_toy("gemma3")], b"/load chat.json\n")
    assert "must be pictures as data URLs" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", [["generate", "Hi"], ["chat"], ["bench"], ["quantize", "-o", "out"]], ids=lambda each: each[0]
)
def test_commands_that_need_a_model_that_generates(encoder_toy, capsys, command):
    assert run_command([command[0], encoder_toy("bert"), *command[1:]]) != 0
    assert "embeds" in capsys.readouterr().err
