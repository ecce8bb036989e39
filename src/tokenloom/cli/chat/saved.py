"""The files that /save writes and /load reads."""

import os
import stat
from pathlib import Path

from tokenloom.chat.history import ChatHistory
from tokenloom.chat.saved import dumps, loads
from tokenloom.errors import ArgumentError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system.files import write_whole

MAX_BYTES = 512_000_000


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
