"""The items of a response's output, and the events that build each."""

import base64
from typing import Any, ClassVar, TypeAlias

from tokenloom.api.interface import new_id
from tokenloom.api.openai.custom_tools import InputDecoder
from tokenloom.api.openai.tools import Callee

ResponseEvent: TypeAlias = tuple[str, dict[str, Any]]  # its type after "response.", and its fields
_PACKED = "tokenloom:"


class OutputItem:
    id_prefix: ClassVar[str]
    event_name: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.id = new_id(self.id_prefix)
        self.status = "in_progress"
        self._index = index
        self._place = {"item_id": self.id, "output_index": index}
        self._deltas: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._deltas)

    def open(self) -> list[ResponseEvent]:
        return [("output_item.added", {"output_index": self._index, "item": self.as_json()})]

    def add(self, delta: str, **more: object) -> ResponseEvent:
        self._deltas.append(delta)
        return f"{self.event_name}.delta", {**self._place, "delta": delta, **more}

    def close(self, status: str) -> list[ResponseEvent]:
        self.status = status
        return [("output_item.done", {"output_index": self._index, "item": self.as_json()})]

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, "status": self.status}


class FunctionCallItem(OutputItem):
    id_prefix = "fc_"
    event_name = "function_call_arguments"
    kind = "function_call"
    text_name = "arguments"

    def __init__(self, index: int, call_id: str, callee: Callee) -> None:
        super().__init__(index)
        self._call = {"call_id": call_id, "name": callee.name}
        if callee.namespace:
            self._call["namespace"] = callee.namespace

    def add_arguments(self, arguments: str) -> list[ResponseEvent]:
        return [self.add(arguments)] if arguments else []

    def close(self, status: str) -> list[ResponseEvent]:
        done = {**self._place, "name": self._call["name"], self.text_name: self.text}
        return [(f"{self.event_name}.done", done), *super().close(status)]

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"type": self.kind, **self._call, self.text_name: self.text}


class CustomCallItem(FunctionCallItem):
    id_prefix = "ctc_"
    event_name = "custom_tool_call_input"
    kind = "custom_tool_call"
    text_name = "input"

    def __init__(self, index: int, call_id: str, callee: Callee) -> None:
        super().__init__(index, call_id, callee)
        self._decoder = InputDecoder()

    def add_arguments(self, arguments: str) -> list[ResponseEvent]:
        return super().add_arguments(self._decoder.feed(arguments))


class _TextItem(OutputItem):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._place["content_index"] = 0

    def _part(self) -> dict[str, Any]:
        return {"type": self.event_name, "text": self.text}

    def _content(self) -> list[dict[str, Any]]:
        return [] if self.status == "in_progress" and not self._deltas else [self._part()]

    def open(self) -> list[ResponseEvent]:
        return [*super().open(), ("content_part.added", {**self._place, "part": self._part()})]

    def close(self, status: str) -> list[ResponseEvent]:
        part = self._part()
        done = self._place | {name: part[name] for name in ("text", "logprobs") if name in part}
        events = [(f"{self.event_name}.done", done), ("content_part.done", {**self._place, "part": part})]
        return events + super().close(status)


class ReasoningItem(_TextItem):
    """If it `packs`, its text is also its `encrypted_content`, which is all that some clients send back.

    That is only encoded, since the item shows the text anyway.
    """

    id_prefix = "rs_"
    event_name = "reasoning_text"

    def __init__(self, index: int, packs: bool) -> None:
        super().__init__(index)
        self._packs = packs

    def as_json(self) -> dict[str, Any]:
        item = super().as_json() | {"type": "reasoning", "summary": [], "content": self._content()}
        if self._packs and self._deltas:
            item["encrypted_content"] = _PACKED + base64.b64encode(self.text.encode()).decode()
        return item


def unpacked_thinking(packed: str) -> str:
    """Reads the `encrypted_content` of a ReasoningItem. Another server's gives no text."""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    except ValueError:
        return ""


class MessageItem(_TextItem):
    id_prefix = "msg_"
    event_name = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.logprobs: list[dict[str, Any]] = []

    def _part(self) -> dict[str, Any]:
        return {**super()._part(), "annotations": [], "logprobs": list(self.logprobs)}

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"type": "message", "role": "assistant", "content": self._content()}
