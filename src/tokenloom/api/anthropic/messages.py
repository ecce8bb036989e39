"""Reads Anthropic's system prompt, messages and content blocks into the typed conversation."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from tokenloom.api.anthropic.signatures import omitted_thinking
from tokenloom.api.fields import Fields
from tokenloom.api.pictures import a_data_url, base64_picture
from tokenloom.api.tool_objects import read_call
from tokenloom.chat.conversation import Message
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import Picture

_TEXTS = ("text", "document", "search_result")
_KINDS = {
    "system": ("text",),
    "user": (*_TEXTS, "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
# Claude Code starts its system prompt with this label. It differs in each request, so no prefix would ever be reused.
_BILLING_LABEL = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;)+\s*")


def read_messages(fields: Fields, listed: Sequence[Fields]) -> list[Message]:
    """Reads `system` and the `listed` messages. Neighbours with the same role are one turn."""
    system = _joined(_BILLING_LABEL.sub("", text) for text in _texts(fields, "system", _KINDS["system"]))
    messages = [Message("system", system)] if system else []
    for role, group in groupby(_shown(listed), lambda message: message.need("role", checks.text)):
        blocks = [block for message in group for block in _blocks(message, "content", _KINDS[role])]
        if role == "assistant":
            messages.append(_assistant_turn(blocks))
            continue
        results = [_tool_result(block) for block in blocks if block.get("type") == "tool_result"]
        said = Message.of(role, _pieces(block for block in blocks if block.get("type") != "tool_result"))
        messages += [*results, said] if said.content or said.pictures or not results else results
    return messages if listed and messages else fields.refuse("messages", "is empty or missing")


def _shown(listed: Sequence[Fields]) -> list[Fields]:
    """Leaves out the system messages that have no content, or that asked to last only until the user's next."""
    shown, user_follows = [], False
    for message in reversed(listed):
        role = message.need("role", checks.one_of, _KINDS)
        message.labels("cache_control")
        content = message.get("content") if role == "system" else message.need("content")
        clears = message.get("clear_at", checks.one_of, ("never", "next_user_message")) == "next_user_message"
        if role != "system" or (content and not (clears and user_follows)):
            shown.append(message)
        user_follows |= role == "user"
    return shown[::-1]


def _blocks(holder: Fields, name: str, kinds: tuple[str, ...]) -> list[Fields]:
    """Reads content that is a string or a list of blocks. Other kinds than `kinds` are refused."""
    if not isinstance(holder.get(name), list):
        return [Fields({"type": "text", "text": holder.get(name, checks.text) or ""})]
    blocks = holder.each(name)
    for block in blocks:
        block.kind(kinds)
        block.labels("cache_control", "citations", "parsed_output", "caller", "toolset_name")
    return blocks


def _texts(holder: Fields, name: str, kinds: tuple[str, ...]) -> list[str]:
    return [_text(block) for block in _blocks(holder, name, kinds)]


def _joined(texts: Iterable[str]) -> str:
    """Joins blocks, with a blank line between two that have no whitespace where they meet."""
    parts: list[str] = []
    for text in filter(None, texts):
        parts += ["\n\n", text] if parts and not (parts[-1][-1].isspace() or text[0].isspace()) else [text]
    return "".join(parts)


def _pieces(blocks: Iterable[Fields]) -> list[str | Picture]:
    pieces: list[str | Picture] = []
    for are_pictures, run in groupby(blocks, lambda block: block.get("type") == "image"):
        alike = list(run)
        pieces += map(_picture, alike) if are_pictures else [_joined(map(_text, alike))]
    return pieces


def _picture(block: Fields) -> Picture:
    source = block.inner("source")
    source.labels("media_type")
    return (
        source.need("data", base64_picture)
        if source.kind(("base64", "url")) == "base64"
        else source.need("url", a_data_url)
    )


def _text(block: Fields) -> str:
    if (kind := block.get("type")) == "text":
        return block.need("text", checks.text)
    if kind == "tool_reference":  # a tool that a search found. All are shown from the start
        return f"The tool {block.need('tool_name', checks.text)} can now be called."
    if kind == "search_result":
        about, body = ("title", "source"), _joined(_texts(block, "content", ("text",)))
    else:
        about, body = ("title", "context"), _document_body(block.inner("source"))
    heads = [f"{name.capitalize()}: {value}" for name in about if (value := block.get(name, checks.text))]
    return "\n".join([f"<{kind}>", *heads, body, f"</{kind}>"])


def _document_body(source: Fields) -> str:
    """Reads a document that is given as text. No PDF is parsed, and no address or file is opened."""
    source.labels("media_type")
    if source.kind(("text", "content")) == "text":
        return source.need("data", checks.text)
    source.need("content")
    return _joined(_texts(source, "content", ("text",)))


def _tool_result(block: Fields) -> Message:
    pieces = _pieces(_blocks(block, "content", (*_TEXTS, "image", "tool_reference")))
    status = block.get("status", checks.one_of, ("completed", "failed"))
    # No chat template has a place for the flag.
    if (block.flag("is_error") or status == "failed") and not Message.of("", pieces).content.lower().startswith(
        "error"
    ):
        pieces.insert(0, "Error: ")
    return Message.of("tool", pieces, call_id=block.need("tool_use_id", checks.text))


def _assistant_turn(blocks: Sequence[Fields]) -> Message:
    """Joins a turn's blocks as the model wrote them, with nothing between."""
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if (kind := block.get("type")) == "text":
            texts.append(_text(block))
        elif kind == "tool_use":
            calls.append(read_call(block, "input", block.need("id", checks.text)))
        elif kind == "thinking":
            signature = block.get("signature", checks.text) or ""
            thoughts.append(block.get("thinking", checks.text) or omitted_thinking(signature))
        else:
            block.labels("data")  # only Anthropic can read redacted thinking
    return Message("assistant", "".join(texts), tuple(calls), reasoning="".join(thoughts) or None)
