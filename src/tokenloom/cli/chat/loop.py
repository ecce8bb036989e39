"""Reads entries and acts on them until the user leaves."""

import re

from tokenloom.cli.chat.commands import Quit, handle_entry
from tokenloom.cli.chat.entries import piped_entries
from tokenloom.cli.chat.session import ChatSession
from tokenloom.cli.command import with_flags
from tokenloom.errors import ArgumentError, GenerationError, TokenloomError
from tokenloom.system.terminal import DIM, RED, YELLOW, note


def run(session: ChatSession, encoding: str | None) -> int:
    """Runs a chat. An error never ends it, but with piped input, where it may go unseen, it sets the exit status."""
    if not session.model.info.has_chat_template:
        note("This model has no chat template, so a plain Human/Assistant one is used.", YELLOW)
    if session.interactive:
        from tokenloom.cli.chat.editor import typed_entries

        note(f"Chatting with {session.source}")
        note("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D leaves.", DIM)
        entries = typed_entries()
    else:
        entries = piped_entries(encoding)

    status = 0
    for entry in entries:
        try:
            if re.search(r"[\ud800-\udfff]", entry):
                raise ArgumentError("That entry is not UTF-8 text, so it was left out")
            handle_entry(session, entry)
        except Quit:
            break
        except (TokenloomError, MemoryError) as error:
            note(f"Error: {with_flags(error) or 'out of memory'}", RED)
            status = 1 if isinstance(error, GenerationError | MemoryError) else 2
    return 0 if session.interactive else status
