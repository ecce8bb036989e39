"""Saved chats. Every later release must open what this one writes: docs/chat.md describes the format."""

import json
import os
from dataclasses import replace
from pathlib import Path

from tokenloom.chat.history import ChatHistory, Turn
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.inputs.strict_json import parse_json

FORMAT = "tokenloom-chat"
VERSION = 2  # of a chat with pictures. One without is written as version 1, which earlier releases open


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
    return read_history(stored.get("messages"), str(path), version)


def read_history(messages: object, source: str, version: int = VERSION) -> ChatHistory:
    """Reads the `messages` of a saved chat. `source` says in errors where they came from."""
    if not isinstance(messages, list):
        checks.refuse(f"The messages in {source}", messages, "a list")

    system, said, pictures = None, list[str](), list[tuple[str, ...]]()
    for index, message in enumerate(messages):
        name = f"message {index + 1} in {source}"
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
