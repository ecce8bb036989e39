"""Saved chats. The samples in tests/data stand for users' files: add one for each version, and never change them."""

import contextlib
import errno
import json
import os
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom import TokenloomError
from tokenloom.chat import saved
from tokenloom.chat.history import ChatHistory, Turn
from tokenloom.cli.chat.saved import ChatFiles

DATA = Path(__file__).parents[1] / "data"
SAMPLE = (DATA / "chat-version-1.json").read_bytes()
CHAT = ChatHistory(
    "Be brief.\nAnswer in English.",
    [Turn('What does "café" mean? 😊', "**Coffee**, or:\n\n\t- a place\\shop\r\n\x1b[0m "), Turn("/reset", "")],
    "And 茶?",
)
DOT = "data:image/x-portable-pixmap;base64,UDEKMSAxCjEK"
WITH_PICTURES = ChatHistory(None, [Turn("Are these alike?", "Yes.", (DOT, DOT)), Turn("Why?", "")], "", pictures=(DOT,))
TURNS = st.builds(Turn, pictures=st.sampled_from([(), (DOT,)]))


def test_version_1_opens_whole():
    assert ChatFiles().load(DATA / "chat-version-1.json") == CHAT


def test_version_2_opens_whole():
    assert ChatFiles().load(DATA / "chat-version-2.json") == WITH_PICTURES


@pytest.mark.parametrize(("version", "chat"), [(1, CHAT), (saved.VERSION, WITH_PICTURES)])
def test_what_is_written_is_the_sample(version, chat):
    assert (
        saved.dumps(chat, "HuggingFaceTB/SmolLM2-135M-Instruct") == (DATA / f"chat-version-{version}.json").read_bytes()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor(encoding):
    assert saved.loads(SAMPLE.decode().replace("\n", "\r\n").encode(encoding), Path("a")) == CHAT


@given(st.builds(ChatHistory, st.none() | st.text(), st.lists(TURNS), st.none() | st.text()))
def test_any_chat_comes_back(conversation):
    assert saved.loads(saved.dumps(conversation, "caf\udce9"), Path("a")) == conversation


@given(
    st.integers(0, len(SAMPLE)), st.integers(0, 30), st.binary(max_size=3) | st.sampled_from([b"null,", b"[]", b"}"])
)
def test_a_damaged_file_opens_or_is_refused(start, length, junk):
    with contextlib.suppress(TokenloomError):
        saved.dumps(saved.loads(SAMPLE[:start] + junk + SAMPLE[start + length :], Path("a")), "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": None}, "is not a saved chat"),
        ({"version": 3}, "version 3 .* Upgrade Tokenloom"),
        ({"version": True}, "must be an integer"),
        ({"messages": {}}, "must be a list"),
        ({"messages": ["Hi"]}, "message 1 in a.json must be an object"),
        ({"messages": [{"role": "user"}]}, "content of message 1"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
        ({"messages": [{"role": "user", "content": ""}] * 2}, "role of message 2 in a.json must be 'assistant'"),
    ],
)
def test_a_wrong_field_is_named(changes, message):
    with pytest.raises(TokenloomError, match=message):
        saved.loads(json.dumps(json.loads(SAMPLE) | changes).encode(), Path("a.json"))


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(TokenloomError, match="nested too deeply"):
        saved.loads(b"[" * 10**6, Path("a"))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TokenloomError, match="not a regular file"):
        ChatFiles().load(tmp_path / "pipe")
    monkeypatch.setattr("tokenloom.cli.chat.saved.MAX_BYTES", len(SAMPLE) - 1)
    with pytest.raises(TokenloomError, match="over the limit"):
        ChatFiles().load(DATA / "chat-version-1.json")
    with pytest.raises(TokenloomError, match="over the limit"):
        ChatFiles().save(tmp_path / "a", CHAT, "m" * 100, overwrite=False)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a").write_bytes(SAMPLE)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(TokenloomError, match="No space left"):
        ChatFiles().save(tmp_path / "a", ChatHistory(), "model", overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [SAMPLE]


def test_a_file_that_someone_else_has_changed_is_kept(tmp_path):
    files = ChatFiles()
    files.save(tmp_path / "a", ChatHistory(), "model", overwrite=False)
    files.save(tmp_path / "a", ChatHistory("again"), "model", overwrite=False)
    (tmp_path / "a").write_bytes(SAMPLE)
    with pytest.raises(TokenloomError, match="is not this chat"):
        files.save(tmp_path / "a", ChatHistory(), "model", overwrite=False)
    assert (tmp_path / "a").read_bytes() == SAMPLE


def test_a_new_file_is_private_and_an_old_one_keeps_its_mode_and_links(tmp_path):
    file, link = tmp_path / "a", tmp_path / "link"
    ChatFiles().save(file, ChatHistory(), "model", overwrite=False)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.chmod(0o640)
    link.symlink_to(file)
    ChatFiles().save(link, CHAT, "model", overwrite=True)
    assert (stat.S_IMODE(file.stat().st_mode), link.is_symlink(), ChatFiles().load(file)) == (0o640, True, CHAT)
