"""Takes a conversation's pictures through its chat template, and writes each one's tokens where it is shown."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from tokenloom.chat.conversation import Conversation
from tokenloom.chat.dialect import Dialect
from tokenloom.chat.quoting import PICTURE
from tokenloom.chat.sandbox.errors import RejectedMessagesError
from tokenloom.errors import ArgumentError
from tokenloom.inputs.pictures import Picture


class PictureWriter(Protocol):
    marker: str  # what the model's own template writes for a picture

    def write(self, picture: Picture) -> str:
        """Returns the text that takes the marker's place. It is called in the order of the prompt."""


def render_with_pictures(dialect: Dialect, conversation: Conversation, marker: str) -> str:
    """Renders a quoted conversation. A template that has no place for some picture gets them all inside the text."""
    marks = [found[0] for message in conversation.messages for found in PICTURE.finditer(message.content)]
    with suppress(RejectedMessagesError):
        first, *others = dialect.render(conversation, picture_parts=True).split(marker)
        if len(others) == len(marks):
            return first + "".join(mark + other for mark, other in zip(marks, others, strict=True))
    return dialect.render(conversation)


def written(text: str, pictures: Sequence[Picture], writer: PictureWriter) -> str:
    if lost := set(range(len(pictures))) - {int(index) for index in PICTURE.findall(text)}:
        raise ArgumentError(
            f"{pictures[min(lost)].name} would be left out by the chat template. Put it in a user's message"
        )

    def write(found: re.Match[str]) -> str:
        return writer.write(pictures[int(found[1])])

    return PICTURE.sub(write, text)
