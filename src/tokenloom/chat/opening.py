"""The system message and the messages with which a model starts each of its chats."""

from dataclasses import replace
from itertools import takewhile

from tokenloom.chat.conversation import SYSTEM_ROLES, Conversation, Message
from tokenloom.text.codec import Opening


def with_opening(conversation: Conversation, opening: Opening) -> Conversation:
    """Puts the model's messages after the chat's own system messages, or else after the model's."""
    own = tuple(takewhile(lambda message: message.role in SYSTEM_ROLES, conversation.messages))
    system = own or ((Message("system", opening.system),) if opening.system else ())
    stored = (Message(role, content) for role, content in opening.messages)
    rest = conversation.messages[len(own) :]
    return replace(conversation, messages=(*system, *stored, *rest)) if rest else conversation
