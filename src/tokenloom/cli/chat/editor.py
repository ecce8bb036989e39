"""Reading entries from a terminal, with line editing and history."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.output.plain_text import PlainTextOutput

from tokenloom.cli.chat.entries import is_open
from tokenloom.system.terminal import DIM, YELLOW, note, takes_escapes


class _InputHistory(FileHistory):
    """What the user has typed, in a private file. If that cannot be written, it lasts for this chat."""

    def __init__(self) -> None:
        state = os.environ.get("XDG_STATE_HOME", "")
        path = Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "tokenloom/chat_history")
        super().__init__(path)
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        except OSError as error:
            note(f"What you type will not be remembered: cannot write {path} ({error.strerror}).", YELLOW)

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:
            return []

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            super().store_string(string)


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=has_focus(DEFAULT_BUFFER))
    def send(event: KeyPressEvent) -> None:
        if is_open(event.current_buffer.text):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    keys.add("escape", "enter", filter=has_focus(DEFAULT_BUFFER))(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("tab", filter=has_focus(DEFAULT_BUFFER))(lambda event: event.current_buffer.insert_text("\t"))
    return keys


def typed_entries() -> Iterator[str]:
    """Yields what the user types, until Ctrl-D. Ctrl-C discards what has been typed, and never ends the chat."""
    screen = sys.stdout if sys.stdout.isatty() else sys.stderr
    with create_app_session(output=create_output(screen) if takes_escapes(screen) else PlainTextOutput(screen)):
        yield from _edit()


def _edit() -> Iterator[str]:
    editor: PromptSession[str] = PromptSession(
        [("bold", ">>> ")],
        multiline=True,
        prompt_continuation=lambda width, line, wrapped: " " * width if wrapped else "... ",
        key_bindings=_keys(),
        history=_InputHistory(),
        enable_suspend=True,
    )
    # The editor reads Ctrl-C as a key, and a reply has its own handler. One that lands between them is dropped.
    signal.signal(signal.SIGINT, lambda *_: None)
    while True:
        note("")
        try:
            entry = editor.prompt(handle_sigint=False)
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                note("To leave, press Ctrl-D or type /quit.", DIM)
        except EOFError:
            return
        else:
            yield entry
