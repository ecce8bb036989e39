"""Prompts that end inside their last message, so that the reply continues it."""

import re
from collections.abc import Callable
from dataclasses import replace

from tokenloom.chat.conversation import CONTINUE, Conversation, Ending, Message
from tokenloom.chat.quoting import ESCAPE
from tokenloom.errors import ArgumentError
from tokenloom.text.control_tokens import THINKING, THINKING_LABELS

_CUT_HERE = f"{ESCAPE}the message goes on here{ESCAPE}"


def _cut(conversation: Conversation, render: Callable[[Conversation], str]) -> str | None:
    """Renders a conversation up to the end of its last message's text. None if the template does not keep that text."""
    *earlier, last = conversation.messages
    marked = replace(conversation, messages=(*earlier, replace(last, content=f"{last.content}{_CUT_HERE} ")))
    before, found, after = render(marked).rpartition(_CUT_HERE)
    if not found or last.content.strip() not in before:
        return None
    # A template that trims would have trimmed it. But a reply would then repeat the line end of a prefill.
    ends_line = conversation.ending is Ending.PREFILL and "\n" in last.content[len(last.content.rstrip()) :]
    return before if after.startswith(" ") or ends_line else before.rstrip()


def render_open(conversation: Conversation, render: Callable[[Conversation], str], source: str) -> str:
    """Renders a prompt that ends inside its last message. `render` closes that message, with the template `source`."""
    if conversation.ending is Ending.CONTINUE:
        if (text := _cut(conversation, render)) is None:
            raise ArgumentError(f"The chat template drops or rewrites the last message, which {CONTINUE} extends")
        return text
    *earlier, last = conversation.messages
    begun = last.content if last.content.strip() else ""
    opener, closer = next((pair for pair in THINKING if pair[1] in source or pair[0] in begun), ("", ""))
    opening = opener + THINKING_LABELS.get(opener, "")
    if opener and last.reasoning and not begun:  # a reply that was cut off while it thought
        begun = f"{opening}\n{last.reasoning}"
    thinks = bool(opener) and begun.lstrip().startswith(opener)
    # A template would close its own thinking before the message's.
    if begun and not (thinks and closer not in begun) and (text := _cut(conversation, render)) is not None:
        return text
    text = render(replace(conversation, messages=tuple(earlier or [Message("user")]), ending=Ending.NEW_TURN))
    if thinks:
        text = re.sub(rf"{re.escape(opening)}\s*({re.escape(closer)}\s*)?\Z", "", text)
    return text + begun
