"""The items of a response's output, and the events that build each."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

from tokenloom.api.reply import new_id

ResponseEvent: TypeAlias = tuple[str, dict[str, Any]]  # its type after "response.", and its fields


class OutputItem(ABC):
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
        return [("output_item.added", {"output_index": self._index, "item": self.as_json()}), *self._opened()]

    def add(self, delta: str, **more: object) -> ResponseEvent:
        self._deltas.append(delta)
        return f"{self.event_name}.delta", {**self._place, "delta": delta, **more}

    def close(self, status: str) -> list[ResponseEvent]:
        self.status = status
        return [*self._closed(), ("output_item.done", {"output_index": self._index, "item": self.as_json()})]

    def as_json(self) -> dict[str, Any]:
        return {"id": self.id, "status": self.status, **self._fields()}

    def _opened(self) -> list[ResponseEvent]:
        return []

    @abstractmethod
    def _closed(self) -> list[ResponseEvent]: ...

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...


class FunctionCallItem(OutputItem):
    id_prefix = "fc_"
    event_name = "function_call_arguments"

    def __init__(self, index: int, call_id: str, name: str) -> None:
        super().__init__(index)
        self._call_id = call_id
        self._name = name

    def _closed(self) -> list[ResponseEvent]:
        return [(f"{self.event_name}.done", {**self._place, "name": self._name, "arguments": self.text})]

    def _fields(self) -> dict[str, Any]:
        return {"type": "function_call", "call_id": self._call_id, "name": self._name, "arguments": self.text}


class _TextItem(OutputItem):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._place["content_index"] = 0

    def _part(self) -> dict[str, Any]:
        return {"type": self.event_name, "text": self.text}

    def _content(self) -> list[dict[str, Any]]:
        return [] if self.status == "in_progress" and not self._deltas else [self._part()]

    def _opened(self) -> list[ResponseEvent]:
        return [("content_part.added", {**self._place, "part": self._part()})]

    def _closed(self) -> list[ResponseEvent]:
        part = self._part()
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        return [(f"{self.event_name}.done", self._place | whole), ("content_part.done", {**self._place, "part": part})]


class ReasoningItem(_TextItem):
    id_prefix = "rs_"
    event_name = "reasoning_text"

    def _fields(self) -> dict[str, Any]:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class MessageItem(_TextItem):
    id_prefix = "msg_"
    event_name = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.logprobs: list[dict[str, Any]] = []

    def _part(self) -> dict[str, Any]:
        return {**super()._part(), "annotations": [], "logprobs": list(self.logprobs)}

    def _fields(self) -> dict[str, Any]:
        return {"type": "message", "role": "assistant", "content": self._content()}
