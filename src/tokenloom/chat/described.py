"""Tools, calls and results as plain text in Hermes's convention, for a template that leaves them out."""

from dataclasses import replace

from tokenloom.chat.conversation import SYSTEM_ROLES, Call, Conversation, Message
from tokenloom.chat.json_text import as_json

_OFFER = """You can call these functions:
<tools>
{}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result will come back in <tool_response> tags. If you need no function, just answer."""


def with_tools_described(conversation: Conversation) -> Conversation:
    offer = _OFFER.format("\n".join(map(as_json, conversation.tools)))
    first, *rest = conversation.messages
    if first.role in SYSTEM_ROLES:
        messages = (replace(first, content=f"{first.content}\n\n{offer}"), *rest)
    else:
        messages = (Message("system", offer), first, *rest)
    return replace(conversation, messages=messages, tools=())


def call_as_text(call: Call) -> str:
    return f'<tool_call>\n{{"name": {as_json(call.name)}, "arguments": {call.text}}}\n</tool_call>'


def result_as_text(result: Message) -> str:
    return f"<tool_response>\n{result.content}\n</tool_response>"
