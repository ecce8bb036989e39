"""Saved chats. Every later release must open what this one writes: docs/chat.md describes the format."""

import json
import os
import stat
from dataclasses import replace
from pathlib import Path

from tokenloom.cli.chat.history import ChatHistory, Turn
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import format_bytes
from tokenloom.inputs.strict_json import parse_json
from tokenloom.system.files import write_whole

FORMAT = "tokenloom-chat"
VERSION = 2  # of a chat with pictures. One without is written as version 1, which earlier releases open
MAX_BYTES = 512_000_000


def dumps(history: ChatHistory, model: str) -> bytes:
    model = os.fsencode(model).decode(errors="replace")
    version = VERSION if history.pictures or any(turn.pictures for turn in history.turns) else 1
    stored = {"format": FORMAT, "version": version, "model": model, "messages": history.messages()}
    return (json.dumps(stored, ensure_ascii=False, indent=2) + "\n").encode()


def _with_pictures(name: str, content: object) -> tuple[str, tuple[str, ...]]:
    match content:
        case [*parts, {"type": "text", "text": text}]:
            return checks.text(name, text), tuple(_picture(name, part) for part in parts)
    return checks.text(name, content), ()


def _picture(name: str, part: object) -> str:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:"):
            return url
    checks.refuse(name, part, "pictures as data URLs, and then a text")


def loads(data: bytes, path: Path) -> ChatHistory:
    if not isinstance(stored := parse_json(data, str(path), lenient=True), dict):
        raise ArgumentError(f"{path} must hold a JSON object")
    if stored.get("format") != FORMAT:
        raise ArgumentError(f'{path} is not a saved chat: its "format" is not "{FORMAT}"')
    version = checks.integer(f"The version in {path}", stored.get("version"), 1)
    if version > VERSION:
        raise ArgumentError(
            f"{path} is version {version} of the format, and this release reads up to {VERSION}. Upgrade Tokenloom"
        )
    messages = stored.get("messages")
    if not isinstance(messages, list):
        checks.refuse(f"The messages in {path}", messages, "a list")

    system, said, pictures = None, list[str](), list[tuple[str, ...]]()
    for index, message in enumerate(messages):
        name = f"message {index + 1} in {path}"
        if not isinstance(message, dict):
            checks.refuse(name, message, "an object with a role and content")
        content = message.get("content")
        if version > 1 and message.get("role") == "user":
            content, own = _with_pictures(f"The content of {name}", content)
        else:
            content, own = checks.text(f"The content of {name}", content), ()
        if index == 0 and message.get("role") == "system":
            system = content
        else:
            checks.one_of(f"The role of {name}", message.get("role"), ["assistant" if len(said) % 2 else "user"])
            said.append(content)
            pictures.append(own)
    history = ChatHistory(system, list(map(Turn, said[::2], said[1::2], pictures[::2])))
    return replace(history, unanswered=said[-1], pictures=pictures[-1]) if len(said) % 2 else history


class ChatFiles:
    """Saves and loads one chat. It replaces a file unasked only if that still holds what it last read or wrote."""

    def __init__(self) -> None:
        self._known: dict[Path, bytes] = {}
        self.latest: Path | None = None

    def load(self, path: Path) -> ChatHistory:
        try:
            data = _read(path)
        except OSError as error:
            raise ArgumentError(f"Cannot read {path}: {error.strerror}") from None
        if len(data) > MAX_BYTES:
            raise ArgumentError(f"{path} is over the limit of {format_bytes(MAX_BYTES)} for a saved chat")
        history = loads(data, path)
        self._known, self.latest = {Path(os.path.realpath(path)): data}, path
        return history

    def save(self, path: Path, history: ChatHistory, model: str, *, overwrite: bool) -> None:
        data = dumps(history, model)
        if len(data) > MAX_BYTES:
            raise ArgumentError(f"This chat is over the limit of {format_bytes(MAX_BYTES)} for a saved chat")
        target = Path(os.path.realpath(path))  # a link stays a link
        try:
            if os.path.lexists(target) and _read(path) != self._known.get(target) and not overwrite:
                raise ArgumentError(f"{path} exists and is not this chat. Pick another name, or replace it with /save!")
            # A new file is private to the user, and an old one keeps its permissions.
            write_whole(target, [data], stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o600)
        except OSError as error:
            raise ArgumentError(f"Cannot write {path}: {error.strerror}") from None
        self._known[target], self.latest = data, path


def _read(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):
        raise ArgumentError(f"{path} is not a regular file")
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)
