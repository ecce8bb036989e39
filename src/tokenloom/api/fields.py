"""Reads a request's JSON objects so that every field is honoured or refused."""

import json
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

from tokenloom.api.errors import ApiError
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks

T = TypeVar("T")


def an_object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        checks.refuse(name, value, "a JSON object")
    return value


def a_list(name: str, value: object) -> list[Any]:
    if not isinstance(value, list):
        checks.refuse(name, value, "a list")
    return value


def anything(name: str, value: object) -> Any:
    return value


class Fields:
    """Reads one JSON object, in which a null is an absent field. `finish` refuses unread fields at any depth."""

    def __init__(self, value: object, path: str = "") -> None:
        self._values = {key: item for key, item in an_object(path or "The body", value).items() if item is not None}
        self._prefix = path and path + "."
        self.known: set[str] = set()
        self._inner: list[Fields] = []

    def refuse(self, name: str, problem: str, code: str | None = None) -> NoReturn:
        raise ApiError(400, f"{self._prefix}{name} {problem}", field=self._prefix + name, code=code)

    def get(self, name: str, check: Callable[..., T] = anything, *limits: object) -> T | None:
        self.known.add(name)
        return self.need(name, check, *limits) if name in self._values else None

    def need(self, name: str, check: Callable[..., T] = anything, *limits: object) -> T:
        self.known.add(name)
        if name not in self._values:
            self.refuse(name, "is required", "missing_required_parameter")
        try:
            return check(self._prefix + name, self._values[name], *limits)
        except ArgumentError as error:
            raise ApiError(400, str(error), field=self._prefix + name) from None

    def flag(self, name: str) -> bool:
        return bool(self.get(name, checks.boolean))

    def kind(self, supported: Collection[str], default: str | None = None) -> str:
        """Reads the object's `type` field, which must be one of `supported`."""
        kind = self.get("type", checks.text) or default or self.need("type", checks.text)
        if kind not in supported:
            self.refuse("type", f"{kind!r:.80} is not supported. Use {' or '.join(supported)}", "unsupported_value")
        return kind

    def inner(self, name: str) -> "Fields":
        """Reads a nested object. An absent one reads as empty."""
        self._inner.append(Fields(self.get(name, an_object) or {}, self._prefix + name))
        return self._inner[-1]

    def each(self, name: str) -> list["Fields"]:
        items = [Fields(item, f"{self._prefix}{name}[{i}]") for i, item in enumerate(self.get(name, a_list) or ())]
        self._inner += items
        return items

    def unsupported(self, name: str, *neutral: object, why: str = "") -> None:
        """Refuses the field, unless it has one of the `neutral` values, which ask for nothing."""
        value = self.get(name)
        if value is not None and not any(type(value) is type(each) and value == each for each in neutral):
            way = f"Leave it out, or send {json.dumps(neutral[0])}" if neutral else "Leave it out"
            self.refuse(name, f"is not supported{why and ': '}{why}. {way}", "unsupported_parameter")

    def labels(self, *names: str) -> None:
        """Accepts strings that only name or describe something, and ask for nothing."""
        for name in names:
            self.get(name, checks.text)

    def finish(self) -> None:
        for name in self._values:
            if name not in self.known:
                close = checks.closest(name[:80], self.known)
                hint = f"Did you mean {close}?" if close else "Leave it out"
                self.refuse(name[:80], f"is not a known field. {hint}", "unknown_parameter")
        for fields in self._inner:
            fields.finish()

    def __bool__(self) -> bool:
        return bool(self._values)
